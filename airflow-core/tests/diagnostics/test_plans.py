import pytest
from sqlalchemy import text

from airflow_webhooks.core.diagnostics.feed import list_deliveries
from webhooks_devel.records import FILTERS, insert_week

ROWS = 40_000

# What this transaction has read from the table by sequential scans, and from its indexes.
READ = text("""
SELECT pg_stat_get_xact_tuples_returned(indrelid), sum(pg_stat_get_xact_tuples_returned(indexrelid))
FROM pg_index WHERE indrelid = 'inbound_delivery'::regclass GROUP BY indrelid
""")


@pytest.mark.postgres
def test_every_filter_reads_a_few_pages_worth_of_an_index(session):
    # The rows that earlier tests deleted are still in the indexes, and would count as read.
    session.execute(text("TRUNCATE inbound_delivery"))
    insert_week(ROWS, session=session)
    for name, filters in FILTERS.items():
        given = {key: value for key, value in filters.items() if key != "webhook"}
        for webhooks in [[filters["webhook"]]] if "webhook" in filters else [None, ["github", "retired"]]:
            # From some repeat on, the driver prepares a statement and PostgreSQL may plan it without values.
            for _ in range(12):
                before = session.execute(READ).one()
                page = list_deliveries(webhooks=webhooks, limit=5, session=session, **given)
                scanned, indexed = (a - b for a, b in zip(session.execute(READ).one(), before, strict=True))
                assert scanned == 0, (name, webhooks)
                assert len(page.deliveries) <= indexed < ROWS / 100, (name, webhooks)
            assert page.deliveries or webhooks == ["github", "retired"] or "never" in name, name

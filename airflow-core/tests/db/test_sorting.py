"""Rows with JSON are never sorted on MySQL. ``conftest.py`` holds every test's queries to that."""

import pytest
from airflow.models import DagRun
from sqlalchemy import bindparam, select
from sqlalchemy.orm import joinedload

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_cancel_request
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.sorting import wide_sorts

row = inbound_delivery.c


@pytest.mark.parametrize(
    ("query", "columns"),
    [
        (select(row.id, row.actions).order_by(row.id), ["inbound_delivery.actions"]),
        (select(row.terms).group_by(row.terms), ["inbound_delivery.terms"]),
        (select(select(row.actions).order_by(row.id).limit(1).subquery()), ["inbound_delivery.actions"]),
        (select(DagRun.conf).order_by(DagRun.id), ["dag_run.conf"]),
        (select(row.id).order_by(row.received_at), []),
        (select(webhook_cancel_request), []),
    ],
)
def test_a_wide_sort_is_recognized(query, columns):
    assert wide_sorts(query) == columns


def test_rows_and_objects_come_sorted_and_limited(sync_dags, stage, scheduler, session):
    sync_dags(preview())
    for number in (2, 4, 1, 3):
        stage.send(pull_request("labeled", number, label="preview"))
    scheduler.step()

    query = select(row.key_number, row.description).where(row.key_number.in_(bindparam("numbers")))
    query = query.order_by(row.key_number.desc()).limit(2)
    rows = execute_sorted(query, row.id, parameters={"numbers": [1, 2, 3]}, session=session).all()
    assert [(number, about["attributes"]["number"]) for number, about in rows] == [(3, "3"), (2, "2")]
    assert rows[0]._fields == ("key_number", "description")

    runs = select(DagRun).options(joinedload(DagRun.dag_run_note)).order_by(DagRun.id.desc())
    locked = execute_sorted(runs.with_for_update(of=DagRun), DagRun.id, session=session)
    assert locked.scalars().all() == stage.runs()[::-1]
    assert execute_sorted(runs.where(DagRun.id < 0), DagRun.id, session=session).scalar() is None

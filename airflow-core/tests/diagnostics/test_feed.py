from __future__ import annotations

import itertools
import random
from datetime import UTC, datetime, timedelta

import pytest

from airflow_webhooks.core.deliveries.records import recorded_webhooks
from airflow_webhooks.core.diagnostics.feed import Cursor, list_deliveries
from webhooks_devel.records import insert_deliveries

START = datetime(2026, 3, 1, tzinfo=UTC)


@pytest.fixture
def rows(session):
    pick = random.Random(7).choice
    made = [
        {
            "id": number,
            "webhook": pick(["github", "jira", "retired"]),
            "outcome": pick(["accepted", "early", "expired"]),
            "delivery_id": pick(["a", "A", None]),
            "correlation_key": pick(["My-Org/web#1", "my-org/web#1", "my-org/web#2", None]),
            # Few distinct times, in no order, so that pages break inside ties.
            "received_at": START + timedelta(microseconds=pick(range(6))),
        }
        for number in range(1, 61)
    ]
    insert_deliveries(made, session=session)
    return made


def every_page(session, **filters):
    page = list_deliveries(limit=7, session=session, **filters)
    yield from page.deliveries
    while page.next_cursor:
        page = list_deliveries(
            limit=7, cursor=Cursor.parse(str(page.next_cursor)), session=session, **filters
        )
        assert page.deliveries
        yield from page.deliveries


def test_pages_hold_each_match_once_and_newest_first(rows, session):
    since, until = START + timedelta(microseconds=2), START + timedelta(microseconds=4)
    filters = [
        ({"webhooks": ["github", "jira"]}, lambda row: row["webhook"] != "retired"),
        ({"outcome": "early"}, lambda row: row["outcome"] == "early"),
        ({"delivery_id": "a"}, lambda row: row["delivery_id"] == "a"),
        ({"correlation_key": "MY-ORG/WEB#1"}, lambda row: (row["correlation_key"] or "").endswith("#1")),
        ({"search": "my-org/web#1"}, lambda row: (row["correlation_key"] or "").endswith("#1")),
        ({"since": since}, lambda row: row["received_at"] >= since),
        ({"until": until}, lambda row: row["received_at"] < until),
    ]
    rows.sort(key=lambda row: (row["received_at"], row["id"]), reverse=True)
    for chosen in (c for count in range(4) for c in itertools.combinations(filters, count)):
        given = {name: value for argument, _ in chosen for name, value in argument.items()}
        expected = [row["id"] for row in rows if all(keeps(row) for _, keeps in chosen)]
        assert [delivery.id for delivery in every_page(session, **given)] == expected, given


@pytest.mark.parametrize("filters", [{}, {"outcome": "early"}, {"search": "a"}])
def test_newer_leads_back_through_the_same_pages(rows, session, filters):
    cursors = [None]
    while True:
        page = list_deliveries(
            limit=3, cursor=cursors[-1], with_newer_cursor=True, session=session, **filters
        )
        assert page.newer_cursor == [None, *cursors][-2]
        if not page.next_cursor:
            break
        cursors.append(page.next_cursor)
    assert len(cursors) > 3


@pytest.mark.parametrize("filters", [{}, {"delivery_id": "a"}])
def test_no_webhooks_means_no_deliveries(rows, session, filters):
    assert list_deliveries(webhooks=[], session=session, **filters).deliveries == []


def test_webhooks_that_are_no_longer_served_are_found(rows, session):
    assert recorded_webhooks(session=session) == ["github", "jira", "retired"]


def test_no_payload_is_read_and_nothing_is_counted(rows, session, statements):
    with statements() as sql:
        assert len(list_deliveries(session=session).deliveries) == 50
    sent = " ".join(sql).lower()
    assert "payload_form" in sent
    assert "payload" not in sent.replace("payload_form", "")
    assert "count(" not in sent


@pytest.mark.parametrize("text", ["", "12", "1-2-3", "-1-2", "9" * 30 + "-1", "1-" + "9" * 30])
def test_a_mangled_cursor_is_refused(text):
    with pytest.raises(ValueError, match="not a cursor"):
        Cursor.parse(text)

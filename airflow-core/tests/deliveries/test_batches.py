"""The events of one request share their lookups, and end as they would have one by one."""

import json
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from airflow.models.asset import AssetEvent

from airflow_webhooks.core import dispatch
from airflow_webhooks.core.db import tables
from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch, WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.senders import read_all, s3_record

TABLES = (
    *(tables.inbound_delivery, tables.inbound_delivery_key, tables.inbound_event, tables.inbound_event_key),
    *(tables.inbound_event_queue, tables.webhook_cancel_request, AssetEvent.__table__),
)
IDS = ("id", "inbound_delivery_id", "asset_event_id", "asset_id")


def dags():
    by_key = preview("by_key", schedule=WebhookTopic("hmac_json/*/start"), cancel_on=[stop()])
    by_status = WebhookTopic("hmac_json/*/start", match={"tag": "a"}, key="status")
    by_status = preview("by_status", schedule=by_status, cancel_on=[stop(key="status")])
    WaitForWebhookOperator(task_id="gate", until=stop(key="status"), timeout=60, dag=by_status)
    return by_key, by_status, preview("load", schedule=WebhookTopic("s3/*/ObjectCreated"), cancel_on=None)


def stop(**key):
    return WebhookMatch("hmac_json", events=["stop"], **key)


def job(chance, now):
    time = now - timedelta(seconds=chance.randrange(20))
    about = {"id": chance.randrange(15), "status": chance.choice("xyz"), "tags": [chance.choice("ab")]}
    kind = chance.choice(["start", "stop", "other"])
    return {"kind": kind, "id": chance.random(), "service": "eu", "job": about} | (
        {"at": time.isoformat()} if chance.random() < 0.5 else {}
    )


def file(chance, now):
    time = now - timedelta(seconds=chance.randrange(3))
    return s3_record(str(chance.randrange(15)), sequencer=f"{chance.randrange(99):X}", time=time.isoformat())


def stored(stage):
    """Without what differs from one database to the next: ids' first values, and the times of writing."""
    found = {}
    for table in TABLES:
        rows = [row._asdict() for row in stage.rows(table)]
        ranks = {name: sorted({row[name] for row in rows}) for name in IDS if name in table.c}
        for row in rows:
            row |= {name: ids.index(row[name]) for name, ids in ranks.items()}
            row |= dict.fromkeys(("created_at", "timestamp"))
            row.get("extra", {}).pop("inbound_delivery_id", None)
            for entry in row.get("actions", {}).get("asset_events", ()):
                del entry["asset_id"]
        found[table.name] = rows
    return found


@pytest.mark.parametrize(("source", "make"), [("hmac_json", job), ("s3", file)])
def test_together_is_as_one_by_one(source, make, stage, sync_dags, reset_database):
    chance, now = random.Random(1), datetime.now(UTC)
    events = [make(chance, now) for _ in range(70)]
    bodies = [events[:30], chance.choices(events, k=60)]
    requests = [
        read_all(source, json.dumps({"Records": one} if source == "s3" else one).encode()) for one in bodies
    ]
    ends = []
    for process in (dispatch.process_deliveries, lambda request: map(dispatch.process_delivery, request)):
        reset_database()
        sync_dags(*dags())
        outcomes = [receipt.outcome for request in requests for receipt in process(request)]
        ends.append(stored(stage) | {"outcomes": outcomes})
    assert {"accepted", "duplicate"} <= set(outcomes)
    assert source == "s3" or all(ends[0].values())
    for name, together in ends[0].items():
        for one, other in zip(together, ends[1][name], strict=True):
            assert one == other, name


@pytest.mark.postgres
def test_more_events_take_no_more_reads_of_what_dags_declare(stage, sync_dags, statements):
    sync_dags(*dags())

    def count(first, last):
        request = read_all("s3", {"Records": [s3_record(f"in/{n}") for n in range(first, last)]})
        with statements() as sql:
            new, again = dispatch.process_deliveries(request), dispatch.process_deliveries(request)
        assert [replace(one, outcome="accepted") for one in again] == new
        return len(sql.matching("dag_topic|inbound_match_|dag_schedule_asset"))

    count(0, 5)  # The first meets a new shape.
    assert count(10, 15) == count(20, 80)

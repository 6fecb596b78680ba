"""The asset events that a delivery records, on topics and through asset routes."""

import json
from unittest import mock

import pytest
from airflow.listeners import hookimpl
from airflow.listeners.listener import get_listener_manager
from airflow.models import DagModel
from airflow.models.asset import AssetEvent
from airflow.sdk import DAG, Asset, PartitionedAssetTimetable
from sqlalchemy import select, text

from airflow_webhooks.core import dispatch
from airflow_webhooks.core.db import transactions
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_cancel_request
from airflow_webhooks.core.db.transactions import NotRecordedError
from airflow_webhooks.core.deliveries.payloads import PAYLOAD_COLUMNS, payload_of
from airflow_webhooks.core.starts.subscribers import subscribers_of_topics
from webhooks_devel.dags import LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

PREVIEWS = Asset("previews", "file:///previews")
PAYLOAD = pull_request("labeled", 7, label="preview")


def events(session):
    return session.scalars(select(AssetEvent).order_by(AssetEvent.id)).all()


def route(asset="previews", **fields):
    return [{"topic": LABELED.name, "asset": asset, **fields}]


def test_an_event_carries_the_delivery(sync_dags, stage, session):
    sync_dags(preview())
    receipt = stage.send(PAYLOAD, delivery_id="d-1")
    (event,) = events(session)
    assert (
        event.extra.pop("attributes").items()
        >= {"action": "labeled", "label": "preview", "number": "7"}.items()
    )
    assert len(event.extra.pop("order")) == 3
    assert event.extra == {
        "from_webhook": True,
        "webhook": "github",
        "source": "github",
        "source_type": "github",
        "event": "pull_request",
        "path": "my-org/web",
        "delivery_id": "d-1",
        "inbound_delivery_id": receipt.inbound_delivery_id,
        "correlation_key": "my-org/web#7",
        "payload": PAYLOAD,
        "payload_truncated": False,
    }
    (entry,) = stage.audit_log("webhook_delivery")
    assert (entry.owner, json.loads(entry.extra)["asset_events"]) == ("webhook:github", [LABELED.name])


@pytest.mark.parametrize(
    ("store_payload", "limit", "in_record", "in_event", "truncated"),
    [
        ("full", 100, "payload", "summary", True),
        ("summary", 10**6, "summary", "summary", False),
        ("none", 10**6, None, None, False),
        ("none", 100, None, None, False),
    ],
)
def test_how_much_of_the_payload_is_kept(
    store_payload, limit, in_record, in_event, truncated, sync_dags, stage, session, settings
):
    settings(max_event_payload_bytes=limit)
    sync_dags(preview())
    delivery = github_delivery(PAYLOAD, store_payload=store_payload)
    stage.send(delivery)
    forms = {"payload": PAYLOAD, "summary": delivery.summary, None: None}
    extra = events(session)[0].extra
    assert delivery.summary != PAYLOAD
    assert payload_of(session.execute(select(*PAYLOAD_COLUMNS)).one()) == forms[in_record]
    assert (extra["payload"], extra["payload_truncated"]) == (forms[in_event], truncated)


def test_asset_listeners_hear_of_the_event(sync_dags, stage):
    heard = []

    class Listener:
        @hookimpl
        def on_asset_changed(self, asset):
            heard.append(asset.name)

        @hookimpl
        def on_asset_event_emitted(self, asset_event):
            heard.append(asset_event.extra["correlation_key"])

    sync_dags(preview())
    get_listener_manager().add_listener(listener := Listener())
    try:
        stage.send(PAYLOAD)
    finally:
        get_listener_manager().pm.unregister(listener)
    assert heard == [LABELED.name, "my-org/web#7"]


def test_a_repeat_gives_a_dag_that_gained_cancel_on_its_request_and_no_other_a_second(sync_dags, stage):
    closed = pull_request("closed", 7)
    sync_dags(preview())
    stage.send(closed)
    sync_dags(preview("later"))
    for _ in range(2):
        assert stage.send(closed).outcome == "cancel_requested"
    (record,) = stage.rows(inbound_delivery)
    requests = stage.rows(webhook_cancel_request)
    assert [(r.dag_id, r.received_at) for r in requests] == [
        (d, record.received_at) for d in ("preview", "later")
    ]
    audited = [json.loads(entry.extra)["cancel_requests"] for entry in stage.audit_log("webhook_delivery")]
    assert audited == [["preview"], ["later"]]


@pytest.mark.parametrize("asset", [PREVIEWS.name, PREVIEWS.uri])
def test_a_route_starts_a_data_assets_dag_once_per_delivery_and_cancellably(
    asset, sync_dags, stage, scheduler
):
    sync_dags(preview(schedule=PREVIEWS))
    for number in (7, 8):
        assert (
            stage.send(pull_request("labeled", number), asset_routes=route(asset) + route()).outcome
            == "accepted"
        )
    scheduler.step()
    stage.send(pull_request("closed", 7))
    scheduler.step()
    assert [(run.state, len(run.consumed_asset_events)) for run in stage.runs()] == [
        ("failed", 1),
        ("running", 1),
    ]


@pytest.mark.parametrize(
    ("reason", "routes", "schedule"),
    [
        ("asset_not_active", route("orders"), PREVIEWS),
        ("asset_is_topic", route(SYNCHRONIZED.name), SYNCHRONIZED),
        ("no_subscribers", route(), None),
        ("no_subscribers", route(partition_key_field="number"), PREVIEWS),
        ("dag_paused", route(), PREVIEWS),
        ("not_in_audience", route(), PREVIEWS),
        ("partition_key_missing", route(), PartitionedAssetTimetable(assets=PREVIEWS)),
        (
            "partition_key_missing",
            route(partition_key_field="no.such"),
            PartitionedAssetTimetable(assets=PREVIEWS),
        ),
        (
            "partition_key_invalid",
            route(partition_key_field="sender"),
            PartitionedAssetTimetable(assets=PREVIEWS),
        ),
    ],
)
def test_the_record_says_why_a_route_did_nothing(
    reason, routes, schedule, sync_dags, stage, session, give_to_team
):
    with DAG("producer") as producer:
        Work(task_id="t", outlets=[PREVIEWS])
    sync_dags(producer, preview(schedule=schedule))
    session.get(DagModel, "preview").is_paused = reason == "dag_paused"
    if reason == "not_in_audience":
        give_to_team()
    stage.send(PAYLOAD, asset_routes=routes)
    assert [entry["reason"] for entry in stage.rows(inbound_delivery)[0].actions["skipped_asset_routes"]] == [
        reason
    ]
    assert events(session) == []


@pytest.mark.postgres
def test_a_delivery_gives_up_on_a_lock(session, monkeypatch):
    monkeypatch.setattr(transactions, "TRIES", 1)
    session.execute(text("LOCK TABLE inbound_delivery IN SHARE MODE"))
    with pytest.raises(NotRecordedError, match="lock timeout"):
        dispatch.process_delivery(github_delivery(PAYLOAD))


@pytest.mark.parametrize("name", ['a"b', "a\\", "a,b", "{a}", "NULL", " a "])
def test_a_topic_is_looked_up_as_it_is_spelled(name, sync_dags, session):
    sync_dags(*(DAG(f"dag_{n}", schedule=Asset(its, f"x://{n}")) for n, its in enumerate([name, "a", "b"])))
    assert [one.dag_id for one in subscribers_of_topics([name, "other"], session=session)] == ["dag_0"]


@pytest.mark.parametrize("step", ["look_again", "enforce_cap"])
@pytest.mark.parametrize("error", [NotRecordedError("The database failed"), KeyError("secret")])
def test_a_recorded_delivery_is_acknowledged_whatever_fails_after_its_commit(step, error, stage, monkeypatch):
    monkeypatch.setattr(dispatch, "are_worth_a_look", lambda *_: [True])
    with mock.patch.object(dispatch, step, side_effect=error) as failing:
        assert stage.send(pull_request("closed", 7)).outcome == "early"
    assert failing.called

"""At each stated limit everything still works. ``test_limits`` is about what lies past them."""

import json
from urllib.parse import urlencode

import pytest

from airflow_webhooks.core.connections.loading import build_webhook
from airflow_webhooks.core.sources import payloads
from airflow_webhooks.core.sources.calls import parse_call
from airflow_webhooks.core.steering.person import Person
from airflow_webhooks.core.steering.replaying import Replay, Selection
from airflow_webhooks.core.steering.results import Result
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from airflow_webhooks.shared.limits import OFFERED_TOPIC_LENGTH, TEXT_LENGTH, TOPIC_LENGTH
from webhooks_devel import github, largest, senders
from webhooks_devel.commands import airflow
from webhooks_devel.dags import preview
from webhooks_devel.waits import Try

YEAR = 365 * 86400


@pytest.fixture
def send(stage, settings, monkeypatch):
    settings(names=largest.WEBHOOK)
    connection = {"conn_type": "inbound_webhook", "password": github.SECRET, "extra": largest.EXTRA}
    monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{largest.WEBHOOK.upper()}", json.dumps(connection))
    webhook = build_webhook(largest.WEBHOOK, github.SECRET, largest.EXTRA)
    return lambda status, **fields: stage.send(senders.read(webhook, largest.payload(status) | fields))


@pytest.fixture
def tasks(sync_dags, stage, scheduler, send):
    """The tasks of a run that the largest delivery has started, running."""
    assert (len(largest.TOPIC), len(largest.PATH)) == (TOPIC_LENGTH, TEXT_LENGTH)
    sync_dags(preview(**largest.dag_arguments()))
    assert send("started").outcome == "accepted"
    scheduler.step(2, timers=True)
    [run] = stage.runs()
    stage.put(run, {"deploy": "running", "e2e": "running"})
    tries = [Try(ti.id) for ti in stage.task_instances(run)]
    stage.session.commit()
    return tries


def test_a_run_waits_and_is_cancelled(tasks, send, stage, scheduler, sync_dags):
    pattern = WebhookMatch(largest.WEBHOOK, match=largest.match("done")).serialized.pattern
    waiting = tasks[0].register(webhook=largest.WEBHOOK, timeout=YEAR, **pattern.to_json()).park()
    assert send("done").outcome == "resumed_wait"
    assert waiting.event["payload"]["tags"] == largest.TAGS
    stopped = send("stopped").inbound_delivery_id
    scheduler.step(2)
    assert stage.run_states() == ["failed"]
    [entry] = stage.audit_log("webhook_cancel")
    assert json.loads(entry.extra)["truncated"]
    stage.session.commit()
    assert "run_cancelled" in airflow("webhooks", "explain", f"record:{stopped}", "-o", "json").out

    sync_dags(preview("late", **largest.dag_arguments()))
    replay = Replay("late", Selection(key=largest.CORRELATION_KEY), person=Person("ada"))
    results = [one.result for batch in replay.batches() for one in batch.replayed]
    assert results == [Result.CANCELLED, Result.CANCEL_REQUESTED]


def test_a_run_is_found_and_cancelled_by_hand(tasks, stage, scheduler):
    key = largest.CORRELATION_KEY
    assert len(airflow("webhooks", "deliveries", "--search", key, "-o", "json").json()) == 1
    assert not airflow("webhooks", "cancel", largest.WEBHOOK, "--key", key, "--yes").failure
    scheduler.step(2)
    assert stage.run_states() == ["failed"]


def test_a_gate_counts_its_thousand_values(tasks, send, stage):
    values = [largest.text(100, n) for n in range(1000)]
    until = WebhookMatch(largest.WEBHOOK, match={"status": "passed"}, key=largest.KEY_NAMES)
    gate = tasks[0].register_gate(YEAR, until=until, for_each={"tags": values}).park()
    for start in range(0, 1000, 100):
        assert gate.state == "awaiting_input"
        send("passed", id=start, tags=values[start : start + 100])
    assert gate.state == "scheduled"


def test_the_last_of_a_thousand_files_starts_a_dag(sync_dags, stage):
    files = [largest.text(102, n) for n in range(1000)]
    sync_dags(preview(schedule=WebhookTopic("github/*/push", match={"files": files[-1]})))
    pushed = senders.read("github", github.push("main") | {"commits": [{"added": files}]}, "push")
    assert set(pushed.description.attributes["files"]) == set(files)
    assert stage.send(pushed).outcome == "accepted"


def test_a_form_of_a_thousand_fields_is_read_whole():
    fields = {f"field{n}": str(n) for n in range(payloads.MAX_FORM_FIELDS)}
    assert payloads.parse_form(urlencode(fields).encode()) == fields


@pytest.mark.parametrize("text", ["", "{[", '"{', "\\", '\\"{"[', "x" * 20 + "{"])
def test_only_brackets_outside_of_texts_count_towards_the_limit(text, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_CONTAINERS", 5)
    monkeypatch.setattr(payloads, "_SLICE_BYTES", 7)
    most = {text: [text, {text: text}, [], text, {}]}
    assert payloads.parse_json(json.dumps(most).encode()) == most
    with pytest.raises(payloads.TooLargeError):
        payloads.parse_json(json.dumps(most | {"more": []}).encode())


def test_an_envelopes_json_is_refused_past_the_limit_but_a_calls_log_is_text(monkeypatch):
    monkeypatch.setattr(payloads, "MAX_CONTAINERS", 5)
    assert payloads.parse_inner(b"[{}, {}, {}]") == [{}] * 3
    with pytest.raises(payloads.TooLargeError):
        payloads.parse_inner(b"[{}, {}, {}, {}]")
    assert parse_call(b"[info] " * 9, "text/plain") == "[info] " * 9


def test_a_route_takes_the_longest_topic_that_a_delivery_offers():
    topic = "github/*/push/".ljust(OFFERED_TOPIC_LENGTH, "x")
    webhook = build_webhook("github", github.SECRET, {"asset_routes": [{"topic": topic, "asset": "pushes"}]})
    assert [route.topic for route in webhook.asset_routes] == [topic]

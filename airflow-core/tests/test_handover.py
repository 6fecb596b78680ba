"""Dag code pays only for the payloads that it reads, and never sees part of its batch in silence."""

import copy
import json
import pickle
import uuid
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow._shared.timezones import timezone
from airflow.executors import base_executor as executors
from airflow.listeners import hookimpl
from airflow.listeners.listener import get_listener_manager
from airflow.models.asset import AssetEvent
from airflow.sdk import DAG, task
from airflow.sdk.execution_time.context import TriggeringAssetEventsAccessor
from fastapi import HTTPException
from sqlalchemy import event, select, update

from airflow_webhooks.core.children import keys
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.retention import clean_in_batches
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.handover import pages
from airflow_webhooks.core.handover.sending import start_task
from airflow_webhooks.core.per_key import sets
from airflow_webhooks.sdk import (
    PerKey,
    WebhookMatch,
    WebhookTopic,
    get_webhook_cancel,
    get_webhook_deliveries,
    get_webhook_delivery,
)
from airflow_webhooks.sdk.batch import Batch, batch_of
from airflow_webhooks.sdk.batch_events import replace_placeholder
from airflow_webhooks.sdk.cancel import in_callback_for
from airflow_webhooks.sdk.delivery import in_callback_of
from airflow_webhooks.shared.batches import MARK
from airflow_webhooks.testing import make_delivery, run_dag
from webhooks_devel.components import beside
from webhooks_devel.dags import LABELED, SYNCHRONIZED, Work, ignore, preview
from webhooks_devel.github import pull_request

ANY = WebhookTopic("github/*/pull_request")


def title(payload):
    return payload and payload["pull_request"]["title"]


def batching(size, dag_id="preview", schedule=SYNCHRONIZED, **arguments):
    per_key = PerKey(debounce=timedelta(days=1), max_deliveries=size)
    return preview(dag_id, schedule=schedule, webhook_runs=per_key, **arguments)


@pytest.fixture
def push(stage, scheduler):
    """Sends pushes whose titles are their places in the order, and returns the newest run."""

    def push(*titles):
        start = timezone.utcnow() - timedelta(hours=1)
        for n in titles:
            stage.send(pull_request("synchronize", 7, title=str(n), updated_at=start + timedelta(seconds=n)))
        scheduler.step()
        return next(reversed(stage.runs("preview")), None)

    return push


@pytest.fixture
def fetched(session, monkeypatch):
    """Stands in for the way from Dag code to the routes, and lists the ids of each page of payloads."""
    payloads = []

    def fetch(batch, part, *, after=0, ids=(), **options):
        run = pages.find_run(uuid.UUID(batch._task_instance_id), session=session)
        if part == "payloads":
            payloads.append(ids)
            return json.loads(pages.payloads_page(run.id, ids, session=session))
        if part == "cancel":
            return json.loads(pages.cancel_page(run.id, **options, session=session))
        if part == "events":
            return json.loads(pages.events_page(run, after, session=session))
        return json.loads(pages.deliveries_page(run.id, after, **options, session=session))

    monkeypatch.setattr(Batch, "_fetch", fetch)
    return payloads


@pytest.fixture
def context_of(stage, session, fetched):
    """Returns the part of a task's context that is about its run."""
    from airflow.api_fastapi.execution_api.datamodels.taskinstance import DagRun as RunData

    def context_of(run):
        task_instance_id = stage.task_instances(run)[0].id
        assert run.consumed_asset_events
        sent = SimpleNamespace(dag_run=RunData.model_validate(run, from_attributes=True))
        context = {"dag_run": start_task(task_instance_id, lambda: sent, session=session).dag_run}
        replace_placeholder(context)
        return context

    return context_of


def titles(context):
    with in_callback_of(context["dag_run"]):
        return [title(delivery.payload) for delivery in get_webhook_deliveries()]


def test_a_task_reads_its_batch_in_every_way():
    with DAG("batch", schedule=SYNCHRONIZED, webhook_runs=PerKey(debounce=timedelta(minutes=1))) as dag:

        @task
        def read(newest, triggering_asset_events=None, dag_run=None, ti=None):
            [sent] = ti._ti_context_from_server.dag_run.consumed_asset_events
            assert MARK in sent.extra
            events = triggering_asset_events[SYNCHRONIZED]
            assert ["payload" in event.extra for event in events] == [False, False, True]
            assert len(dag_run.consumed_asset_events) == 3
            in_events = [title(event.extra["payload"]) for event in events]
            return newest, in_events, [title(delivery.payload) for delivery in get_webhook_deliveries()]

        read("{{ webhook_delivery.payload.pull_request.title }}")

    pushes = [
        make_delivery("github", pull_request("synchronize", title=t), event="pull_request") for t in "abc"
    ]
    run = run_dag(dag, pushes)
    assert (run.errors, list(run.returned["read"])) == ({}, ["c", [*"abc"], [*"abc"]])


def test_a_payload_is_stored_once_unless_another_dag_needs_it_in_its_event(sync_dags, push, session):
    def events_with_payload():
        return ["payload" in extra for extra in session.scalars(select(AssetEvent.extra))]

    sync_dags(batching(5, schedule=SYNCHRONIZED | ANY))
    push(1)
    assert events_with_payload() == [False, False]
    sync_dags(preview("plain", schedule=ANY))
    push(2)
    assert sorted(events_with_payload()) == [False, False, False, True]


@pytest.mark.parametrize("is_in_events", [False, True], ids=["in records", "in events, as released"])
def test_only_what_is_read_is_fetched(is_in_events, sync_dags, push, context_of, fetched, monkeypatch):
    monkeypatch.setattr(pages, "DELIVERIES_PER_PAGE", 3)
    monkeypatch.setattr(pages, "_CANDIDATES", 1)
    sync_dags(batching(7), *([preview("plain", schedule=SYNCHRONIZED)] if is_in_events else []))
    context = context_of(push(0, 6, 1, 3, 2, 5, 4))
    with in_callback_of(context["dag_run"]):
        assert title(get_webhook_delivery().payload) == "6"
        deliveries = get_webhook_deliveries()
    assert ([one.attributes["number"] for one in deliveries], len(fetched)) == (["7"] * 7, 1)
    assert [title(one.payload) for one in reversed(deliveries)] == [*"6543210"]
    assert [len(ids) for ids in fetched] == [1, 2, 4]
    assert pickle.loads(pickle.dumps(deliveries)) == copy.deepcopy(deliveries) == deliveries


def test_a_page_ends_at_its_size_and_the_next_goes_on(sync_dags, push, context_of, monkeypatch):
    for name in ("PAGE_BYTES", "_WIDE_ROWS", "_NARROW_ROWS"):
        monkeypatch.setattr(pages, name, 1)
    sync_dags(batching(4))
    context = context_of(push(0, 1, 2, 3))
    assert titles(context) == [*"0123"]
    events = pickle.loads(pickle.dumps(context["triggering_asset_events"]))
    assert isinstance(events, TriggeringAssetEventsAccessor)
    assert [title(event.extra["payload"]) for event in events[SYNCHRONIZED]] == [*"0123"]


def test_too_many_for_the_events_raise_when_read(sync_dags, push, context_of, monkeypatch):
    monkeypatch.setattr(pages, "MOST_EVENTS", 2)
    sync_dags(batching(3))
    context = context_of(push(0, 1, 2))
    for each in (context, pickle.loads(pickle.dumps(context))):
        for events in (each["triggering_asset_events"], each["dag_run"].consumed_asset_events):
            with pytest.raises(RuntimeError, match=r"get_webhook_deliveries\(\)"):
                list(events)
        assert titles(each) == [*"012"]


def test_a_run_that_is_no_batch_is_sent_its_payloads(sync_dags, push, context_of, fetched):
    sync_dags(batching(2))
    push(0)
    sync_dags(preview(schedule=SYNCHRONIZED))
    [event] = context_of(push())["dag_run"].consumed_asset_events
    assert (title(event.extra["payload"]), fetched) == ("0", [])


def test_a_large_run_without_per_key_has_all_its_events_whole(
    sync_dags, push, stage, context_of, monkeypatch
):
    monkeypatch.setattr(pages, "MOST_EVENTS", 2)
    sync_dags(preview(schedule=SYNCHRONIZED & LABELED))
    for n in range(10):
        stage.send(pull_request("labeled", 7, label="preview", title=str(n)))
    push(10)
    events = context_of(push())["triggering_asset_events"]
    found = [
        title(dict(event.extra)["payload"]) for topic in (LABELED, SYNCHRONIZED) for event in events[topic]
    ]
    assert found == list(map(str, range(11)))


def test_a_task_gets_no_payload_of_another_run(sync_dags, push, session):
    sync_dags(batching(2))
    first, second = push(0, 1), push(2, 3)
    own, other = (run.consumed_asset_events[0].id for run in (first, second))
    assert list(json.loads(pages.payloads_page(first.id, [other, own], session=session))) == [str(own)]
    no_cancel = second.consumed_asset_events[0].extra["inbound_delivery_id"]
    assert json.loads(pages.cancel_page(first.id, no_cancel, session=session)) == {"payload": None}


def test_a_placeholders_extra_on_another_asset_is_no_placeholder(sync_dags, push, context_of):
    sync_dags(batching(2))
    run = context_of(push(0, 1))["dag_run"]
    [real, _] = run.consumed_asset_events
    forged = real.model_copy(update={"extra": {MARK: {"task_instance_id": str(uuid.uuid4())}}})
    assert batch_of(run.model_copy(update={"consumed_asset_events": [forged]})) is None


def test_a_payload_that_was_not_sent_raises_when_read(sync_dags, push):
    sync_dags(batching(1))
    with in_callback_of(push(0)):  # The run as it is stored, which is what ``airflow tasks render`` has.
        delivery = get_webhook_delivery()
    assert delivery.number("number") == 7
    with pytest.raises(RuntimeError, match="was not sent here"):
        title(delivery.payload)


def test_a_set_that_came_in_parts_reaches_a_child_with_its_key(
    sync_dags, push, stage, scheduler, trigger, context_of, monkeypatch
):
    monkeypatch.setattr(sets, "MOVED_PER_POLL", 2)
    monkeypatch.setattr(keys, "MOST_RECORDS", 0)
    topic = WebhookTopic(
        "github/*/pull_request", match={"action": ["synchronize", "labeled"]}, key="head_sha"
    )
    by_commit = WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key="head_sha")
    per_key = PerKey(overlap="queue", until={"action": "labeled"})
    sync_dags(
        preview(schedule=topic, webhook_runs=per_key, cancel_on=None),
        preview("child", schedule=None, cancel_on=by_commit),
    )
    assert push(0, 1, 2, 3, 4) is None
    stage.send(pull_request("labeled", 7, label="preview", title="5"))
    for _ in range(4):
        scheduler.step()
    child = trigger(push())
    assert titles(context_of(child)) == [*"012345"]
    stage.send(pull_request("closed", 7))
    push()
    assert child.state == "failed"


def test_a_child_fetches_its_parents_batch(sync_dags, push, trigger, context_of):
    sync_dags(batching(3), preview("child", schedule=None))
    context = context_of(trigger(push(0, 1, 2)))
    assert (titles(context), "triggering_asset_events" in context) == ([*"012"], True)


def test_a_child_whose_keys_would_take_too_long_to_read_is_refused(
    sync_dags, push, trigger, stage, monkeypatch
):
    monkeypatch.setattr(keys, "MOST_RECORDS", 1)
    by_commit = WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key="head_sha")
    child = preview("child", schedule=None, cancel_on=by_commit)
    sync_dags(batching(2), child)
    with pytest.raises(HTTPException, match="key='head_sha'"):
        trigger(push(0, 1))
    assert stage.runs("child") == []
    sync_dags(batching(2, cancel_on=by_commit), child)
    run = trigger(push(2, 3))
    stage.send(pull_request("closed", 7))
    push()
    assert run.state == "failed"


@pytest.mark.parametrize("size", [1, 3])
def test_a_callback_brings_one_event_and_reads_all(size, sync_dags, push, stage, scheduler, fetched):
    with batching(size) as dag:
        Work(task_id="sensor", on_skipped_callback=ignore, on_failure_callback=ignore)
    sync_dags(dag)
    stage.put(push(*range(size)), {"sensor": "up_for_reschedule"})
    stage.send(pull_request("closed", 7))
    scheduler.step()
    requests = [*stage.task_callbacks(), *stage.dag_callbacks()]
    assert len(requests) == 2
    for request in requests:
        run = request.context_from_server.dag_run
        assert (len(run.consumed_asset_events), titles({"dag_run": run})) == (1, [*"012"][:size])
        assert "Add a search box" not in request.to_json()
        with in_callback_for(request):
            assert title(get_webhook_cancel().delivery.payload) == "Add a search box"


def test_a_scheduler_loads_no_batch_as_tasks_end(sync_dags, push, stage, scheduler):
    sync_dags(batching(2), preview("plain", schedule=ANY))
    push(0, 1)
    scheduler.step()
    loaded = []

    def note(asset_event, _):
        loaded.append(asset_event.extra.get("payload"))

    for run in stage.runs():
        stage.put(run, {"deploy": "success"})
        [ti] = stage.task_instances(run, "deploy")
        key = ti.key if AIRFLOW_3_3 else executors.TaskInstanceUuid(ti.id)
        scheduler.executor.event_buffer[key] = "success", None
    event.listen(AssetEvent, "load", note)
    try:
        scheduler.step()
    finally:
        event.remove(AssetEvent, "load", note)
    assert sorted(map(title, loaded)) == ["0", "1"]  # The events of the plain Dag's runs.


@pytest.mark.parametrize("end", ["success", "cancel"])
def test_a_schedulers_listener_reads_a_batchs_events(end, sync_dags, push, stage, scheduler, session):
    heard = []

    class Listener:
        @hookimpl
        def on_dag_run_running(self, dag_run):
            heard.append(len(dag_run.consumed_asset_events))

        on_dag_run_success = on_dag_run_failed = on_dag_run_running

    sync_dags(batching(2, on_success_callback=ignore))
    get_listener_manager().add_listener(listener := Listener())
    try:
        run = push(0, 1)
        scheduler.step()
        if end == "cancel":
            stage.send(pull_request("closed", 7))
        else:
            stage.put(run, {ti.task_id: "success" for ti in stage.task_instances(run)})
        scheduler.step()
    finally:
        get_listener_manager().pm.unregister(listener)
    assert heard == [2, 2]
    session.expire_all()
    assert len(run.consumed_asset_events) == 2


def test_an_active_run_keeps_its_deliveries(sync_dags, push, stage, session, context_of):
    def clean():
        session.execute(update(inbound_delivery).values(retain_until=timezone.utcnow() - timedelta(days=1)))
        with beside(session):
            list(clean_in_batches(lambda *_, **__: set()))

    sync_dags(batching(2))
    run = push(0, 1)
    clean()
    assert titles(context_of(run)) == ["0", "1"]
    run.state = "success"
    clean()
    assert titles(context_of(run)) == [None, None]

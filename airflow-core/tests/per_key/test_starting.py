"""``PerKey`` from the Dag file to the run. The model test has the rules in every order."""

from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.assets.manager import asset_manager
from airflow.models.asset import AssetModel
from airflow.models.dagwarning import DagWarning
from airflow.sdk import Asset
from sqlalchemy import select

from airflow_webhooks.core.cancels.details import details_of_run
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.per_key import reading, writing
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic, get_webhook_deliveries
from airflow_webhooks.sdk.delivery import in_callback_of
from webhooks_devel.dags import LABELED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

MINUTE = timedelta(minutes=1)


@pytest.fixture
def declare(sync_dags):
    def declare(schedule=SYNCHRONIZED, dag=None, **per_key):
        sync_dags(preview(schedule=schedule, webhook_runs=PerKey(**per_key), **(dag or {})))

    return declare


@pytest.fixture
def send(stage, clock):
    def send(number=7, action="synchronize", ago=0, **fields):
        clock.shift(1)
        at = timezone.utcnow() - timedelta(seconds=ago)
        return stage.send(pull_request(action, number, updated_at=at, **fields)).inbound_delivery_id

    return send


def runs(stage):
    found = []
    for run in stage.runs():
        with in_callback_of(run):
            found.append([delivery.inbound_delivery_id for delivery in get_webhook_deliveries()])
    return found


def finish(stage, scheduler):
    for run in stage.runs():
        if run.state == "running":
            stage.put(run, {"deploy": "success", "e2e": "success"})
    scheduler.step(2)


def test_a_burst_is_one_run_in_the_senders_order(declare, send, stage, scheduler, clock, reasons, session):
    declare(debounce=MINUTE)
    newer, older = send(), send(ago=30)
    scheduler.step()
    assert (runs(stage), reasons(newer)) == ([], ["debouncing"])
    dry = explain_dry_run(github_delivery(pull_request("synchronize", 8)), session=session)
    assert dry.findings[0].reason == "debouncing"
    clock.shift(MINUTE)
    scheduler.step()
    assert runs(stage) == [[older, newer]]
    assert (reasons(older), reasons(newer)) == (["started", "folded"], ["started"])


def test_replace_needs_no_cancel_on_and_no_free_slot(declare, send, stage, scheduler, reasons, session):
    declare(overlap="replace", dag={"cancel_on": None, "max_active_runs": 1})
    first = send()
    scheduler.step()
    second = send()
    scheduler.step(3)
    late = send(ago=60)
    scheduler.step(2)
    assert (runs(stage), stage.run_states()) == ([[first], [second]], ["failed", "running"])
    assert details_of_run(stage.runs()[0], session=session)["cause"] == "replaced"
    assert (reasons(late), reasons(second, "cancel")[0]) == (["superseded"], "run_cancelled")


def test_a_cancel_drops_the_older_and_a_late_one_spares_the_run(
    declare, send, stage, scheduler, clock, reasons
):
    declare(debounce=MINUTE)
    dropped, closed, first = send(), send(action="closed"), send()
    clock.shift(10)
    last = send()
    scheduler.step()
    assert (reasons(dropped), reasons(closed, "cancel")[0]) == (["dropped_by_cancel"], "delivery_dropped")
    clock.shift(MINUTE)
    scheduler.step()
    send(action="closed", ago=65)
    scheduler.step()
    assert (runs(stage), stage.run_states()) == ([[first, last]], ["running"])


@pytest.mark.ci_only
def test_a_condition_with_a_key_goes_by_the_last_delivery(declare, send, stage, scheduler):
    declare(
        overlap="latest",
        dag={"cancel_on": WebhookMatch("github", match={"action": "edited"}, key="head_sha")},
    )
    send(sha="a" * 40), send(sha="b" * 40)
    for sha, state in (("a", "running"), ("b", "failed")):
        scheduler.step()
        send(action="edited", sha=sha * 40)
        scheduler.step()
        assert stage.run_states() == [state]


def test_and_joins_per_key_and_gives_up_on_the_rest(
    declare, send, stage, scheduler, clock, reasons, settings
):
    settings(delivery_retention=3600)
    declare(LABELED & SYNCHRONIZED, max_deliveries=2)
    a, spare, lonely = (send(number, "labeled", label="x") for number in (92, 92, 93))
    b = send(92)
    scheduler.step()
    assert (runs(stage), reasons(lonely)) == ([[a, spare, b]], ["awaiting_other_assets"])
    assert f"on {SYNCHRONIZED.name!r}" in explain_stored(lonely, session=stage.session)[0].message
    clock.shift(3600)
    scheduler.step()
    assert reasons(lonely) == ["never_joined"]
    assert stage.rows(inbound_event_queue) == []
    assert any("dropped after" in result.message for result in check_installation(session=stage.session))


@pytest.mark.parametrize("overlap", ["queue", "latest"])
def test_and_takes_all_that_waits_however_little_is_read(overlap, declare, send, stage, poll, monkeypatch):
    monkeypatch.setattr(reading, "LOOK_AHEAD", 2)
    monkeypatch.setattr(writing, "DELIVERIES_PER_POLL", 3)
    declare(LABELED & SYNCHRONIZED, overlap=overlap, max_deliveries=2)
    ids = [send(action="labeled", label="x"), *(send() for _ in range(7))]
    poll(3)
    assert (runs(stage), stage.rows(inbound_event_queue)) == ([ids], [])


def test_a_new_delivery_reads_few_of_those_that_wait_for_a_partner(declare, send, poll, monkeypatch):
    declare(LABELED & SYNCHRONIZED)
    ids = [send() for _ in range(8)]
    poll()
    read, deliveries = set(), reading.KeyReader.deliveries
    monkeypatch.setattr(
        reading.KeyReader, "deliveries", lambda self, i, **more: read.update(i) or deliveries(self, i, **more)
    )
    new = send()
    poll()
    assert read == {ids[0], *ids[-2:], new}


@pytest.mark.ci_only
def test_a_wide_key_batches_however_little_is_read_at_once(
    declare, send, stage, scheduler, clock, monkeypatch
):
    monkeypatch.setattr(reading, "LOOK_AHEAD", 1)
    monkeypatch.setattr(writing, "DELIVERIES_PER_POLL", 5)
    declare(WebhookTopic(SYNCHRONIZED.name, key="repository"), debounce=MINUTE, max_deliveries=3)
    ids = [send(number) for number in range(7)]
    scheduler.step(2)
    assert runs(stage) == [ids[:3], ids[3:6]]
    clock.shift(MINUTE)
    scheduler.step()
    assert runs(stage)[2:] == [ids[6:]]


def test_deliveries_without_the_key_are_each_their_own(declare, send, stage, scheduler):
    declare(WebhookTopic(SYNCHRONIZED.name, key="$.missing"), overlap="skip")
    ids = [send(), send()]
    scheduler.step()
    assert (runs(stage), stage.rows(inbound_key_queue)) == ([ids[:1], ids[1:]], [])


def test_a_key_survives_a_rename_and_not_a_new_repository(declare, send, stage, scheduler, reasons):
    declare(overlap="skip")
    first = send(repository_id=1)
    scheduler.step()
    renamed, other = send(repository="my-org/site", repository_id=1), send(repository_id=2)
    scheduler.step()
    assert (runs(stage), reasons(renamed)) == ([[first], [other]], ["skipped"])


def test_keys_take_turns(declare, send, stage, scheduler, reasons):
    declare(dag={"max_active_runs": 1})
    a1, a2, a3, b1, c1 = (send(number) for number in (1, 1, 1, 2, 3))
    scheduler.step()
    assert (reasons(b1), reasons(a3)) == (["max_active_runs"], ["awaiting_turn"])
    for _ in range(4):
        finish(stage, scheduler)
    assert runs(stage) == [[a1], [b1], [c1], [a2], [a3]]


@pytest.mark.ci_only
@pytest.mark.parametrize("change", ["removed", "shortened", "another key", "another topic"])
def test_a_change_strands_nothing(change, declare, sync_dags, send, stage, scheduler, clock, reasons):
    declare(debounce=timedelta(days=7), max_deliveries=2)
    first, second = send(1), send(2)
    scheduler.step()
    if change == "removed":
        sync_dags(preview(schedule=SYNCHRONIZED))
    elif change == "shortened":
        declare(debounce=MINUTE)
    else:
        topic = WebhookTopic(SYNCHRONIZED.name, key="repository") if change == "another key" else LABELED
        declare(topic, debounce=timedelta(days=7), max_deliveries=2)
    clock.shift(MINUTE)
    scheduler.step()
    expected = {"another key": [[first, second]], "another topic": []}.get(change, [[first], [second]])
    assert (runs(stage), stage.rows(inbound_event_queue)) == (expected, [])
    gone = [
        row.inbound_delivery_id
        for row in stage.rows(inbound_start_outcome)
        if row.outcome == StartOutcome.TOPIC_GONE
    ]
    assert sorted(gone) == ([] if expected else [first, second])


@pytest.mark.ci_only
def test_adding_it_counts_earlier_runs_and_waiting_deliveries(
    declare, sync_dags, send, stage, scheduler, reasons
):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    ran = [send(1, "labeled", label="x"), send(1)]
    scheduler.step(2)
    half = send(2, "labeled", label="x")
    scheduler.step(2)
    declare(LABELED & SYNCHRONIZED, overlap="latest")
    other_half, late = send(2), send(1, ago=60)
    scheduler.step(2)
    assert (runs(stage), reasons(late)) == ([ran, [half, other_half]], ["superseded"])


def test_catchup_takes_no_delivery_that_waits_or_was_dropped(declare, send, stage, scheduler, clock, session):
    catchup = {"catchup": True, "start_date": timezone.datetime(2020, 1, 1)}
    declare(SYNCHRONIZED | Asset("orders"), dag=catchup, debounce=MINUTE)
    _dropped, _closed, waiting = send(), send(action="closed"), send(8)
    scheduler.step()
    orders = session.scalars(select(AssetModel).filter_by(name="orders")).one()
    asset_manager.register_asset_change(asset=orders, session=session)
    session.commit()
    scheduler.step(3)
    assert runs(stage) == [[]]
    clock.shift(MINUTE)
    scheduler.step()
    assert runs(stage) == [[], [waiting]]


def test_skip_waits_for_a_teardown_without_polling(sync_dags, send, stage, scheduler):
    dag = preview(schedule=SYNCHRONIZED, webhook_runs=PerKey(overlap="skip"))
    dag.get_task("e2e").as_teardown(setups=dag.get_task("deploy"))
    sync_dags(dag)
    first = send()
    scheduler.step()
    stage.put(stage.runs()[0], {"deploy": "success", "e2e": "running"})
    _closed, second = send(action="closed"), send()
    scheduler.step(3)
    assert [(key.awaiting, key.due_at) for key in stage.rows(inbound_key_queue)] == [
        ("awaiting_active_run", None)
    ]
    finish(stage, scheduler)
    assert runs(stage) == [[first], [second]]


def test_waiting_keys_cost_the_scheduler_no_statement(declare, send, scheduler, statements):
    declare(debounce=MINUTE)
    send()
    scheduler.step()
    with statements() as sql:
        scheduler.step()
    assert sum("inbound_" in str(statement) for statement in sql) == 1


@pytest.mark.parametrize(
    ("schedule", "warning"),
    [
        (Asset("orders"), "does nothing"),
        (SYNCHRONIZED & Asset("orders"), "none reaches 'orders'"),
        (SYNCHRONIZED & WebhookTopic("gitlab/*/push"), "never have the same key"),
        (SYNCHRONIZED & WebhookTopic(LABELED.name, key="head_sha"), "never have the same key"),
        (
            WebhookTopic(SYNCHRONIZED.name, key=["repository", "number"])
            & WebhookTopic(LABELED.name, key="number"),
            "never have the same key",
        ),
    ],
)
def test_a_schedule_that_deliveries_cannot_meet_is_a_warning(schedule, warning, declare, session):
    declare(schedule, dag={"cancel_on": None})
    assert warning in session.scalar(select(DagWarning.message))
    assert any(warning in result.message for result in check_installation(session=session))


@pytest.mark.parametrize(
    "schedule",
    [
        SYNCHRONIZED & LABELED,
        SYNCHRONIZED | WebhookTopic(LABELED.name, key="head_sha"),
        WebhookTopic(SYNCHRONIZED.name, key="head_sha") & WebhookTopic(LABELED.name, key="$.after"),
    ],
)
def test_keys_that_can_meet_are_no_warning(schedule, declare, session):
    declare(schedule, dag={"cancel_on": None})
    assert session.scalar(select(DagWarning.message)) is None

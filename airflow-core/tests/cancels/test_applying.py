"""What applying a request does besides changing states, and what happens when it cannot."""

import json
from datetime import timedelta
from unittest import mock

import pytest
from airflow._shared.timezones import timezone
from airflow.listeners import hookimpl
from airflow.listeners.listener import get_listener_manager
from airflow.models import DagModel, DagRun
from airflow.sdk import DAG
from airflow.utils.session import create_session
from sqlalchemy import select, update
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels import applying
from airflow_webhooks.core.cancels.details import details_of_run
from airflow_webhooks.core.connections.switches import set_switch
from airflow_webhooks.core.db.notifications import Listener
from airflow_webhooks.core.db.tables import webhook_cancel_request
from airflow_webhooks.core.scheduler import SchedulerHooks
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, Work, preview
from webhooks_devel.github import pull_request


def request_states(stage):
    return [request.state for request in stage.rows(webhook_cancel_request)]


def test_a_cancelled_run_gets_a_note_a_callback_an_audit_entry_and_a_result(start, stage, scheduler, session):
    run = start(preview())
    stage.put(run, {"deploy": "running"})
    receipt = stage.send(pull_request("closed", 7), delivery_id="d-1")
    scheduler.step(3)
    assert run.note == "Cancelled by webhook github delivery d-1, from `octocat`. It matched a cancel_on."
    (callback,) = stage.dag_callbacks()
    assert (callback.msg, callback.is_failure_callback) == ("cancelled", True)
    assert callback.context_from_server.last_ti.task_id == "deploy"
    (entry,) = stage.audit_log("webhook_cancel")
    assert (entry.owner, entry.dag_id, entry.run_id, entry.task_id) == (
        "webhook:github",
        "preview",
        run.run_id,
        None,
    )
    extra = json.loads(entry.extra)
    assert (extra["inbound_delivery_id"], extra["cause"], extra["person"]) == (
        receipt.inbound_delivery_id,
        "webhook",
        "octocat",
    )
    assert details_of_run(run, session=session)["person"] == "octocat"
    task = {"run_id": run.run_id, "map_index": -1}
    assert stage.result_of(stage.rows(webhook_cancel_request)[0]) == {
        "dag_runs": [run.run_id],
        "task_instances": [
            task | {"task_id": "deploy", "previous_state": "running", "state": "failed"},
            task | {"task_id": "e2e", "previous_state": None, "state": "skipped"},
        ],
        "skipped_runs": [],
    }


def test_a_persons_note_stays(start, cancel):
    run = start(preview())
    run.note = "Mine"
    cancel()
    assert (run.state, run.note) == ("failed", "Mine")


def test_an_all_done_task_never_starts_in_a_cancelled_run(start, cancel, scheduler):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        Work(task_id="a") >> Work(task_id="b", trigger_rule="all_done")
    run = start(dag)
    cancel()
    scheduler.step(2)
    assert (run.state, scheduler.executor.task_ids) == ("failed", ["a"])


def test_under_a_tasks_cancel_on_the_run_goes_on_by_its_trigger_rules(start, cancel, stage):
    with DAG("d", schedule=LABELED) as dag:
        tests = Work.partial(task_id="a", cancel_on=PUSHED, cancel_state="skipped").expand(item=[0, 1])
        tests >> Work(task_id="b", trigger_rule="none_failed")
    run = start(dag)
    cancel("synchronize")
    assert (run.state, run.note, stage.task_states(run)["b"]) == ("running", None, "queued")
    assert sorted((e.task_id, e.map_index) for e in stage.audit_log("webhook_cancel")) == [("a", 0), ("a", 1)]


def test_the_slot_is_free_as_the_run_fails(start, cancel, stage, session):
    start(preview(max_active_runs=1), 7)
    start(number=8)
    session.get(DagModel, "preview").exceeds_max_non_backfill = True
    cancel()
    assert stage.run_states() == ["failed", "running"]
    assert not session.get(DagModel, "preview").exceeds_max_non_backfill


@pytest.mark.parametrize(
    ("history", "paused"),
    [
        (["cancelled", "cancelled", "failed"], False),
        (["failed", "success", "cancelled", "failed"], False),
        (["failed", "cancelled", "failed"], True),
        (["success", "failed", "failed"], True),
    ],
)
def test_cancelled_runs_do_not_count_as_consecutive_failures(
    history, paused, sync_dags, start, cancel, stage, scheduler, session
):
    sync_dags(preview(max_consecutive_failed_dag_runs=2))
    for number, end in enumerate(history):
        run = start(number=number + 1)
        if end == "cancelled":
            cancel(number=number + 1)
        else:
            stage.put(run, {"deploy": "success", "e2e": end})
            scheduler.step()
    assert session.get(DagModel, "preview").is_paused == paused


@pytest.mark.parametrize(("cancel_state", "paused"), [("failed", False), ("skipped", True)])
def test_runs_that_a_cancelled_task_fails_do_not_count_either(
    cancel_state, paused, sync_dags, start, cancel, stage, scheduler, session
):
    with DAG("d", schedule=LABELED, max_consecutive_failed_dag_runs=2) as dag:
        Work(task_id="e2e", cancel_on=PUSHED, cancel_state=cancel_state)
        Work(task_id="lint")
    sync_dags(dag)
    for number in (1, 2):
        run = start(number=number)
        stage.put(run, {"lint": "success" if cancel_state == "failed" else "failed"})
        cancel("synchronize", number)
        scheduler.step()
    assert (stage.run_states(), session.get(DagModel, "d").is_paused) == (["failed"] * 2, paused)


@pytest.fixture
def heard():
    """What listeners are told, with the run's state as another session sees it at that moment."""
    calls = []

    def note(*what):
        with create_session(scoped=False) as other:
            calls.append((*what, other.scalar(select(DagRun.state))))

    class Listener:
        @hookimpl
        def on_dag_run_failed(self, dag_run, msg):
            note("run", msg)

        @hookimpl
        def on_task_instance_failed(self, previous_state, task_instance, error):
            note(task_instance.task_id, "failed")
            raise RuntimeError("A listener's own fault")

        @hookimpl
        def on_task_instance_skipped(self, previous_state, task_instance):
            note(task_instance.task_id, "skipped")

    listener = Listener()
    get_listener_manager().add_listener(listener)
    yield calls
    get_listener_manager().pm.unregister(listener)


def test_listeners_are_told_once_after_the_commit(start, cancel, stage, scheduler, heard):
    run = start(preview())
    stage.put(run, {"deploy": "deferred"})
    cancel()
    scheduler.step()
    assert sorted(heard) == [
        ("deploy", "failed", "failed"),
        ("e2e", "skipped", "failed"),
        ("run", "cancelled", "failed"),
    ]


def test_cancels_are_counted_by_webhook_and_scope(start, cancel):
    start(preview(deploy={"cancel_on": PUSHED}), 7)
    start(number=8)
    with mock.patch.object(telemetry, "stats") as stats:
        cancel("closed", 7)
        cancel("synchronize", 8)
    rest = {"dag_id": "preview", "cause": "webhook"}
    assert [call for call in stats.incr.call_args_list if call.args == ("webhooks.cancels",)] == [
        mock.call("webhooks.cancels", tags={"webhook": "github", "scope": scope} | rest)
        for scope in ("run", "task")
    ]
    assert [call.args[0] for call in stats.timing.call_args_list] == ["webhooks.cancel_lag"] * 2
    stats.gauge.assert_any_call("webhooks.pending_cancels", 1)


def test_applying_twice_changes_and_records_nothing_more(start, cancel, stage, scheduler, session):
    with DAG("d", schedule=LABELED) as dag:
        Work(task_id="a", cancel_on=PUSHED)
        Work(task_id="b")
    run = start(dag)
    cancel("synchronize")
    stage.clear(run, "a")
    session.execute(update(webhook_cancel_request).values(state="pending"))
    scheduler.step()
    assert (request_states(stage), stage.task_states(run)["a"]) == (["applied"], "queued")
    assert len(stage.audit_log("webhook_cancel")) == 1


def test_a_backlog_drains_oldest_first_a_few_in_each_loop(sync_dags, start, stage, scheduler, settings):
    settings(cancel_requests_per_loop=2)
    sync_dags(preview())
    for number in range(1, 6):
        start(number=number)
    for number in range(1, 6):
        stage.send(pull_request("closed", number))
    scheduler.step()
    assert request_states(stage) == ["applied"] * 2 + ["pending"] * 3
    scheduler.runner.num_runs = 2  # Two loops in a row, far less than the timer's second apart.
    with mock.patch("airflow_webhooks.core.pace.POLL_SECONDS", 3600):
        scheduler.step()
    assert request_states(stage) == ["applied"] * 5


def test_an_idle_scheduler_looks_once_a_second_with_one_query(scheduler, statements):
    scheduler.runner.num_runs = 3
    with mock.patch("airflow_webhooks.core.pace.POLL_SECONDS", 3600), statements() as sql:
        scheduler.step()
    assert len(sql.matching("webhook_cancel")) == 1


@pytest.mark.parametrize(
    ("error", "recorded"), [(KeyError("secret"), "KeyError"), (OperationalError("", {}, Exception()), None)]
)
def test_a_run_that_raises_is_tried_again_and_holds_up_no_other(
    error, recorded, start, stage, scheduler, heard
):
    _, troubled, *_ = start(preview()), start(title="Again"), start(title="Once more"), start(number=8)
    for number in (7, 8):
        stage.send(pull_request("closed", number))
    record_effects = applying.record_effects

    def fail_last(judged, **kwargs):
        if any(one.run.run_id == troubled_id for one in judged):
            raise error
        record_effects(judged, **kwargs)

    troubled_id = troubled.run_id
    with mock.patch.object(applying, "record_effects", fail_last):
        scheduler.step()
    assert [(r.state, r.error) for r in stage.rows(webhook_cancel_request)] == [
        ("pending", recorded),
        ("applied", None),
    ]
    assert stage.run_states() == ["failed", "running", "failed", "failed"]
    assert stage.task_states(troubled)["deploy"] == "queued"
    assert len(stage.dag_callbacks()) == len([call for call in heard if call[0] == "run"]) == 3
    scheduler.step()
    assert (troubled.state, len(stage.dag_callbacks())) == ("failed", 4)
    assert {(r.state, r.error) for r in stage.rows(webhook_cancel_request)} == {("applied", None)}


@pytest.mark.parametrize("late", [False, True], ids=["pending", "for a run that came later"])
def test_a_request_that_keeps_raising_is_not_tried_in_every_round(late, sync_dags, stage, scheduler):
    sync_dags(preview())
    now = timezone.utcnow()
    sent = [pull_request("labeled", 7, updated_at=now - timedelta(seconds=9)), pull_request("closed", 7)]
    stage.send(sent.pop(late))
    scheduler.step()
    stage.send(sent.pop())
    scheduler.runner.num_runs = 4
    with (
        mock.patch("airflow_webhooks.core.pace.POLL_SECONDS", 0),
        mock.patch("airflow_webhooks.core.cancels.backlog.time", monotonic=lambda: 1.0),
        mock.patch.object(applying, "record_effects", side_effect=KeyError) as tries,
    ):
        scheduler.step()
    assert (tries.call_count, stage.run_states()) == (1, ["queued" if late else "running"])
    scheduler.step()
    assert stage.run_states() == ["failed"]


@pytest.mark.parametrize(("names", "longest"), [("", 30), ("github", 1)])
def test_an_idle_scheduler_sleeps_its_full_time_unless_a_webhook_is_served(
    names, longest, scheduler, settings, session
):
    settings(names=names)
    hooks = SchedulerHooks(scheduler.runner)
    with mock.patch("time.sleep") as sleep, mock.patch.object(Listener, "wait", return_value=[]) as wait:
        hooks.before_scheduling(session=session)
        hooks.sleep(30)
    assert longest - 1 <= (wait if names else sleep).call_args.args[0] <= longest


def test_a_running_scheduler_starts_to_listen_once_a_webhook_is_added(scheduler, settings, session):
    settings(names="")
    hooks = SchedulerHooks(scheduler.runner)
    set_switch("github", is_enabled=True, session=session)
    with mock.patch.object(Listener, "wait", return_value=[]) as wait:
        hooks.before_scheduling(session=session)
        hooks.sleep(1)
    assert wait.called


def test_a_run_whose_dag_is_gone_is_skipped(start, stage, scheduler, session):
    run = start(preview())
    stage.send(pull_request("closed", 7))
    with mock.patch.object(scheduler.runner.scheduler_dag_bag, "get_dag_for_run", return_value=None):
        scheduler.step()
    result = stage.result_of(stage.rows(webhook_cancel_request)[0])
    assert result["skipped_runs"] == [{"run_id": run.run_id, "reason": "dag_not_found"}]

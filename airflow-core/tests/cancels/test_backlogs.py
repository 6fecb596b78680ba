"""A backlog costs in proportion to its length, and holds up no other Dag."""

from unittest import mock

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, chain
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_webhooks.core.cancels import applying, queued_runs, tasks
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.notifications import Listener
from airflow_webhooks.core.db.tables import webhook_cancel_request, webhook_cancelled_run
from airflow_webhooks.core.starts import runs
from airflow_webhooks.sdk import WebhookMatch
from webhooks_devel.dags import CLOSED, PUSHED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request


def newest_wins(**arguments):
    return preview("newest", schedule=SYNCHRONIZED, cancel_on=PUSHED, on_failure_callback=None, **arguments)


def push(stage, count):
    for n in range(count):
        stage.send(pull_request("synchronize", 1, title=str(n)))


def test_each_push_of_a_backlog_is_applied_at_most_twice(sync_dags, stage, scheduler, monkeypatch):
    monkeypatch.setattr(queued_runs, "_FIRST_REQUESTS", 3)
    sync_dags(newest_wins(max_active_runs=4))
    push(stage, 12)
    with mock.patch.object(applying, "apply_requests", wraps=applying.apply_requests) as applied:
        scheduler.step(5)
    assert stage.run_states() == ["failed"] * 11 + ["running"]
    assert applied.call_count <= 2 * 12


def test_a_new_run_reads_no_older_request(sync_dags, start, cancel, stage):
    sync_dags(preview())
    for n in range(3):
        cancel(title=str(n))
    with mock.patch.object(Request, "from_row", wraps=Request.from_row) as read:
        assert start().state == "running"
    assert read.call_count == 0


def test_another_dags_cancel_passes_a_backlog(sync_dags, start, stage, scheduler, settings):
    settings(cancel_requests_per_loop=2)
    sync_dags(preview(), preview("busy", schedule=SYNCHRONIZED, cancel_on=PUSHED))
    start()
    push(stage, 1)
    scheduler.step()
    for n in range(6):
        stage.send(pull_request("synchronize", 1, title=f"Again {n}"))
    stage.send(pull_request("closed", 7))
    scheduler.step()
    assert stage.run_states("preview") == ["failed"]
    assert "pending" in {request.state for request in stage.rows(webhook_cancel_request)}


def test_another_dags_run_passes_a_backlog(sync_dags, stage, scheduler, monkeypatch):
    monkeypatch.setattr(DagRun, "DEFAULT_DAGRUNS_TO_EXAMINE", 4)
    sync_dags(preview(), preview("busy", schedule=SYNCHRONIZED, cancel_on=None))
    push(stage, 9)
    scheduler.step()
    stage.send(pull_request("labeled", 7))
    scheduler.step()
    assert stage.run_states("preview") == ["running"]
    assert len(stage.runs("busy")) < 9


def test_requests_that_share_a_transaction_each_reach_their_own_run_and_tasks(start, stage, scheduler):
    locked = WebhookMatch("github", events=["pull_request"], match={"action": "locked"})
    dag = preview(cancel_on=CLOSED, deploy={"cancel_on": locked})
    closed, spared, locked_run, both = (start(dag, number) for number in (1, 2, 3, 4))
    for action, number in (("closed", 1), ("locked", 3), ("locked", 4), ("closed", 4)):
        stage.send(pull_request(action, number), delivery_id=f"{action}-{number}")
    with mock.patch.object(applying, "apply_requests", wraps=applying.apply_requests) as applied:
        scheduler.step()
    assert [len(call.args[0]) for call in applied.call_args_list] == [3, 1]
    ids = [request.id for request in stage.rows(webhook_cancel_request)]
    assert {(row.request_id, row.run_id, row.effect) for row in stage.rows(webhook_cancelled_run)} == {
        (ids[0], closed.run_id, "failed"),
        (ids[1], locked_run.run_id, "tasks"),
        (ids[2], both.run_id, "tasks"),
        (ids[3], both.run_id, "failed"),
    }
    assert (spared.state, stage.task_states(spared)["deploy"], spared.note) == ("running", "queued", None)
    assert "closed-1" in closed.note
    assert "closed-4" in both.note


def test_a_cancel_that_comes_while_runs_are_created_waits_for_one_step(sync_dags, start, stage, scheduler):
    sync_dags(preview(), preview("busy", schedule=SYNCHRONIZED, cancel_on=None))
    start()
    push(stage, 7)
    stage.send(pull_request("closed", 7))
    [request] = stage.rows(webhook_cancel_request)
    hidden = webhook_cancel_request.update().values(state="applied")
    stage.session.execute(hidden)
    payloads, start_run = [], runs.start_run

    def start_and_get_the_request(*args, session, **kwargs):
        session.execute(
            hidden.values(state=request.state).where(webhook_cancel_request.c.finished_at.is_(None))
        )
        payloads[:] = [""]
        return start_run(*args, session=session, **kwargs)

    with (
        mock.patch.object(runs, "start_run", start_and_get_the_request),
        mock.patch.object(Listener, "wait", side_effect=lambda _: [payloads.pop()] if payloads else []),
    ):
        scheduler.step()
    [cancelled], busy = stage.runs("preview"), stage.runs("busy")
    assert busy[0].queued_at < cancelled.end_date < busy[-1].queued_at


def test_a_task_that_is_cancelled_halfway_through_a_round_is_not_scheduled(sync_dags, stage, scheduler):
    sync_dags(preview(cancel_on=None, deploy={"cancel_on": CLOSED}))
    stage.send(pull_request("labeled", 7, label="preview"))
    start_queued_runs, payloads, held, seen, told = scheduler.runner._start_queued_dagruns, [], [], [], []

    def start_and_get_a_request(session):
        start_queued_runs(session)
        held.extend(session.scalars(select(TaskInstance).filter_by(task_id="deploy")))  # As a listener may.
        payloads.append("")

    def wait(_):
        if payloads:
            stage.send(pull_request("closed", 7))
        return [payloads.pop()] if payloads else []

    def examine(run, *args, **kwargs):
        seen.extend(ti.state for ti in held)
        return update_state(run, *args, **kwargs)

    def listen(ti, _):
        with create_session() as session:
            task_id = session.scalar(select(TaskInstance.task_id).filter_by(id=ti.id))
        told.append(task_id)

    update_state = DagRun.update_state
    with (
        mock.patch.object(scheduler.runner, "_start_queued_dagruns", start_and_get_a_request),
        mock.patch.object(Listener, "wait", side_effect=wait),
        mock.patch.object(DagRun, "update_state", examine),
        mock.patch.object(tasks, "tell_listeners", listen),
    ):
        scheduler.step()
    assert seen == [stage.task_states(stage.runs()[0])["deploy"]] == ["failed"]
    assert (scheduler.executor.task_ids, told) == ([], ["deploy"])


def test_other_runs_get_their_turn_while_a_backlog_fills_the_rounds(
    sync_dags, stage, scheduler, trigger_run, monkeypatch
):
    monkeypatch.setattr(DagRun, "DEFAULT_DAGRUNS_TO_EXAMINE", 4)
    with DAG("plain") as plain:
        chain(*(EmptyOperator(task_id=f"t{n}") for n in range(4)))
    sync_dags(plain, *(preview(f"busy_{n}", schedule=SYNCHRONIZED, cancel_on=None) for n in range(4)))
    push(stage, 8)
    run = trigger_run("plain")
    scheduler.runner.num_runs = 7
    with mock.patch("airflow_webhooks.core.pace.POLL_SECONDS", 0):
        scheduler.step()
    assert run.state == "success"

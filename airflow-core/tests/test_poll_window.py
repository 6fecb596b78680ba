"""Which tasks count as polling, and an answer that meets the task's park."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow._shared.timezones import timezone
from airflow.api_fastapi.core_api.datamodels.hitl import UpdateHITLDetailPayload
from airflow.api_fastapi.core_api.routes.public import hitl as routes
from airflow.api_fastapi.execution_api.datamodels.taskinstance import TIAwaitingInputStatePayload
from airflow.api_fastapi.execution_api.routes.task_instances import ti_update_state
from airflow.models.dagbag import DBDagBag
from airflow.models.hitl import HITLDetail
from airflow.models.xcom import XComModel
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG
from airflow.utils.state import TaskInstanceState
from fastapi import HTTPException
from sqlalchemy.orm import object_session

from airflow_webhooks.core.poll_window import polling_request
from airflow_webhooks.shared.features import POLL_WINDOW_XCOM_KEY
from webhooks_devel.environment import LINE
from webhooks_devel.races import ROUNDS, before_commit

USER = SimpleNamespace(get_id=lambda: "ana", get_name=lambda: "ana", get_display_name=lambda: "ana")


@pytest.fixture
def ask(sync_dags, trigger_run, stage, session):
    """Returns a running task instance, as its worker leaves it on writing the request."""
    with DAG("asking") as dag:
        ApprovalOperator(task_id="ask", subject="Go on?")
    sync_dags(dag)

    def ask(*, window=True):
        run = trigger_run("asking")
        stage.put(run, {"ask": "running"})
        [ti] = stage.task_instances(run)
        if window:
            XComModel.set(
                POLL_WINDOW_XCOM_KEY, 30, dag_id="asking", task_id="ask", run_id=run.run_id, session=session
            )
        session.add(HITLDetail(ti_id=ti.id, subject="Go on?", options=["Approve", "Reject"]))
        session.commit()
        session.expire_all()
        return ti

    return ask


def request_of(ti):
    return object_session(ti).get(HITLDetail, ti.id)


def answer(ti):
    arguments = {"dag_id": ti.dag_id, "dag_run_id": ti.run_id, "task_id": ti.task_id, "map_index": -1}
    if LINE != "3.3":
        arguments["dag_bag"] = DBDagBag()
    payload = UpdateHITLDetailPayload(chosen_options=["Approve"])
    return lambda session: routes.update_hitl_detail(
        update_hitl_detail_payload=payload, user=USER, session=session, **arguments
    )


def park(ti):
    ti_id, payload = (
        ti.id,
        TIAwaitingInputStatePayload(state="awaiting_input", next_method="execute_complete"),
    )
    return lambda session: ti_update_state(ti_id, payload, session, DBDagBag())


def time_out(ti):
    """Leave the task as it is while it runs once more, to fail."""
    ti.trigger_timeout = timezone.utcnow() + timedelta(seconds=1)
    ti.next_method, ti.next_kwargs = "execute_complete", {"event": {"error": "", "error_type": "timeout"}}


NOT_POLLING = {
    "parked": lambda ti: setattr(ti, "state", "awaiting_input"),
    "cancelled": lambda ti: setattr(ti, "state", "failed"),
    "answered": lambda ti: setattr(request_of(ti), "responded_at", timezone.utcnow()),
    "timed out": time_out,
}


def test_a_task_is_polling_only_if_it_has_opened_a_window(ask, session):
    assert polling_request(ask(), session=session).subject == "Go on?"
    assert polling_request(ask(window=False), session=session) is None


@pytest.mark.parametrize("change", NOT_POLLING)
def test_a_task_that_has_moved_on_is_not_polling(ask, session, change):
    ti = ask()
    NOT_POLLING[change](ti)
    session.flush()
    assert polling_request(ti, session=session) is None


@pytest.mark.airflow("3.4")
def test_a_task_that_asks_again_after_a_timeout_is_polling(ask, session):
    ti = ask()
    time_out(ti)
    request_of(ti).created_at = ti.trigger_timeout + timedelta(seconds=1)
    session.flush()
    assert polling_request(ti, session=session)


def test_an_answer_is_recorded_and_leaves_the_task_running(ask, session):
    ti = ask()
    answer(ti)(session)
    session.commit()
    session.expire_all()
    assert request_of(ti).chosen_options == ["Approve"]
    assert (ti.state, ti.next_method, ti.next_kwargs, ti.scheduled_dttm) == ("running", None, None, None)


@pytest.mark.airflow("3.4")
@pytest.mark.parametrize("case", ["no window", "cancelled", "timed out"])
def test_an_answer_that_no_task_would_read_is_still_refused(ask, session, case):
    ti = ask(window=case != "no window")
    NOT_POLLING.get(case, id)(ti)
    session.commit()
    with pytest.raises(HTTPException, match=r"409.*no longer waiting"):
        answer(ti)(session)


@pytest.mark.parametrize(("first", "second"), [(answer, park), (park, answer)])
def test_an_answer_that_meets_the_park_resumes_the_task(ask, race, session, first, second):
    for _ in range(ROUNDS):
        ti = ask()
        ahead = race.hold(first(ti), before_commit("UPDATE (task_instance|hitl_detail)"))
        behind = race.start(second(ti)).wait_blocked()
        ahead.result()
        behind.result()
        session.expire_all()
        assert (ti.state, ti.next_method) == ("scheduled", "execute_complete")
        assert ti.next_kwargs["event"]["chosen_options"] == ["Approve"]


def test_of_two_answers_at_once_the_first_counts(ask, race):
    ti = ask()
    first = race.hold(answer(ti), before_commit("UPDATE hitl_detail"))
    second = race.start(answer(ti)).wait_blocked()
    first.result()
    with pytest.raises(HTTPException, match=r"409.*already been updated"):
        second.result()


@pytest.mark.parametrize(
    ("state", "exit_state", "after"),
    [("queued", "success", "queued"), ("running", "success", "running"), ("queued", "failed", "failed")],
)
@pytest.mark.parametrize("window", [True, False])
def test_the_exit_of_the_process_that_parked_does_not_fail_the_resumed_task(
    ask, scheduler, session, window, state, exit_state, after
):
    ti = ask(window=window)
    ti.state, ti.next_method, ti.queued_by_job_id = state, "execute_complete", scheduler.runner.job.id
    if LINE != "3.3":
        scheduler.executor._register_task(ti)
    scheduler.executor.change_state(ti.key, TaskInstanceState(exit_state))
    scheduler.step()
    assert ti.state == after

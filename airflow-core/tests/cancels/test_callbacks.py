"""The callbacks that the Dag processor calls for a cancel."""

from types import SimpleNamespace

import pytest
import structlog
from airflow.dag_processing import processor
from airflow.sdk import get_webhook_cancel, get_webhook_delivery

from airflow_webhooks.core.compat import produce_dag_callback
from airflow_webhooks.shared.cancel_notice import DETAILS_KEY
from webhooks_devel.dags import CLOSED, preview


@pytest.mark.parametrize("state", ["awaiting_input", "deferred"])
@pytest.mark.parametrize("cancel_state", [None, "skipped"])
def test_they_get_the_reason_the_runs_delivery_and_the_cancel(start, cancel, stage, state, cancel_state):
    seen = []

    def note(context):
        cancel = get_webhook_cancel()
        actions = [delivery.attributes["action"] for delivery in (get_webhook_delivery(), cancel.delivery)]
        seen.append([context["reason"], *actions, cancel.cause, cancel.scope, context["dag_run"].conf])

    deploy = {"on_failure_callback": note}
    if cancel_state:
        deploy = {"on_skipped_callback": note, "cancel_on": CLOSED, "cancel_state": cancel_state}
    dag = preview(deploy=deploy, on_failure_callback=note, cancel_on=None if cancel_state else CLOSED)
    stage.put(start(dag), {"deploy": state})
    cancel()
    bag, log = SimpleNamespace(dags={dag.dag_id: dag}), structlog.get_logger()
    for request in stage.task_callbacks():
        processor._execute_task_callbacks(bag, request, log)
    for request in stage.dag_callbacks():
        processor._execute_dag_callbacks(bag, request, log)
    expected = ["cancelled", "labeled", "closed", "webhook", "task" if cancel_state else "run", {}]
    assert seen == [expected] * (1 if cancel_state else 2)


def test_a_runs_conf_cannot_make_a_failure_look_like_a_cancel(sync_dags, trigger_run, stage, scheduler):
    seen = []
    dag = preview(on_failure_callback=lambda context: seen.append(get_webhook_cancel()))
    sync_dags(dag)
    trigger_run(dag.dag_id, conf={DETAILS_KEY: {"cause": "webhook", "scope": "run", "delivery": None}})
    scheduler.step()
    [run] = stage.runs()
    request = produce_dag_callback(run, dag=dag, success=False, reason="task_failure", session=stage.session)
    processor._execute_dag_callbacks(SimpleNamespace(dags={dag.dag_id: dag}), request, structlog.get_logger())
    assert seen == [None]

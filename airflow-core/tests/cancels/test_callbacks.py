"""The callbacks that the Dag processor calls for a cancel."""

from types import SimpleNamespace

import pytest
import structlog
from airflow.dag_processing import processor
from airflow.sdk import get_webhook_delivery

from webhooks_devel.dags import CLOSED, preview


@pytest.mark.parametrize("state", ["awaiting_input", "deferred"])
@pytest.mark.parametrize("cancel_state", [None, "skipped"])
def test_they_get_the_runs_delivery(start, cancel, stage, state, cancel_state):
    actions = []

    def note(context):
        actions.append(get_webhook_delivery().attributes["action"])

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
    assert actions == ["labeled"] * (1 if cancel_state else 2)

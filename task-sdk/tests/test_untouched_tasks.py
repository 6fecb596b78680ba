"""A task that nothing can cancel keeps Airflow's signal handler and Python's thread pools."""

import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
from airflow.sdk import DAG, BaseOperator

from airflow_webhooks.sdk import PerKey
from airflow_webhooks.sdk.stopping.task_runner import CancelHandler
from webhooks_devel.dags import CLOSED, LABELED


def changes(*, dag=None, task=None, other_task=None, is_teardown=False, extra=None, **run):
    """Return whether the task runs with another SIGTERM handler, and with other thread pools."""
    with DAG("d", **dag or {}):
        work = BaseOperator(task_id="work", **task or {})
        BaseOperator(task_id="other", **other_task or {})
    if is_teardown:
        work.as_teardown()
    events = [] if extra is None else [SimpleNamespace(extra=extra)]
    run = SimpleNamespace(**{"run_type": "manual", "clear_number": 0, "consumed_asset_events": events} | run)
    ti = SimpleNamespace(id=1, task=work, _ti_context_from_server=SimpleNamespace(dag_run=run))
    handler = CancelHandler(ti, mock.Mock())
    airflows_handler, pythons_exit = signal.getsignal(signal.SIGTERM), ThreadPoolExecutor.__exit__

    def airflow_runs():
        handler.handle_sigterm()
        found = signal.signal(signal.SIGTERM, airflows_handler)
        return "success", (found != airflows_handler, ThreadPoolExecutor.__exit__ != pythons_exit), None

    return handler.run({}, airflow_runs)[1]


OUT_OF_REACH = {
    "a run by hand": {},
    "a scheduled run": {"run_type": "scheduled"},
    "the run of another asset": {"run_type": "asset_triggered", "extra": {"rows": 3}},
    "a teardown": {"dag": {"cancel_on": CLOSED}, "extra": {"from_webhook": True}, "is_teardown": True},
}
WITHIN_REACH = {
    "the Dag's conditions": {"dag": {"cancel_on": CLOSED}},
    "its own conditions": {"task": {"cancel_on": CLOSED}},
    "by hand, through another task's conditions": {"other_task": {"cancel_on": CLOSED}},
    "by hand, through its delivery": {"run_type": "asset_triggered", "extra": {"from_webhook": True}},
    "a newer run": {"dag": {"schedule": LABELED, "webhook_runs": PerKey(overlap="replace")}},
    "the parent that triggered it": {"run_type": "operator_triggered"},
    "a parent that may have reset it": {"run_type": "scheduled", "clear_number": 1},
}


@pytest.mark.parametrize("case", OUT_OF_REACH)
def test_nothing_is_replaced_if_nothing_can_cancel_the_task(case):
    assert changes(**OUT_OF_REACH[case]) == (False, False)


@pytest.mark.parametrize("case", WITHIN_REACH)
def test_whatever_can_cancel_the_task_can_interrupt_it(case):
    assert changes(**WITHIN_REACH[case]) == (True, True)

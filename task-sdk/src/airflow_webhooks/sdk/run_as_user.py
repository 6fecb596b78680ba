"""
Getting a run's deliveries to a task that starts again under ``sudo``.

Airflow passes the start-up message in one environment variable, which Linux limits to 128 KiB. So the task
leaves the run's asset events with its supervisor, and takes them back on the other side.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow.sdk.configuration import conf
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import GetXCom, SetXCom, XComResult

from airflow_webhooks.shared.features import KEPT_EVENTS_KEY, RUN_AS_USER
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk.execution_time.comms import StartupDetails
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

# By the supervisor's id(), since its slots leave no room.
_kept: dict[int, Any] = {}


def parse_across_sudo(
    message: StartupDetails, parse: Callable[[], RuntimeTaskInstance]
) -> RuntimeTaskInstance:
    """Runs on both sides. Only the parsed task tells whether there will be a second."""
    run = message.ti_context.dag_run
    if not any(
        event.extra.get("from_webhook") or KEPT_EVENTS_KEY in event.extra
        for event in run.consumed_asset_events
    ):
        return parse()
    first, comms = run.consumed_asset_events[0], task_runner.SUPERVISOR_COMMS
    address: Any = {
        "key": KEPT_EVENTS_KEY,
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "task_id": message.ti.task_id,
    }
    if KEPT_EVENTS_KEY in first.extra:
        kept: Any = comms.send(GetXCom(**address))
        run.consumed_asset_events = list(map(first.model_validate, kept.value))
        return parse()
    ti = parse()
    if getattr(ti.task, "run_as_user", None) or conf.get("core", "default_impersonation", fallback=None):
        require(RUN_AS_USER)
        comms.send(SetXCom(value=[e.model_dump(mode="json") for e in run.consumed_asset_events], **address))
        # On copies: a task that already is that user goes on with what it has.
        marked = run.model_copy(
            update={"consumed_asset_events": [first.model_copy(update={"extra": {KEPT_EVENTS_KEY: True}})]}
        )
        message.ti_context = message.ti_context.model_copy(update={"dag_run": marked})
    return ti


def keep_or_return_events(supervisor: object, request: GetXCom | SetXCom) -> XComResult | None:
    if isinstance(request, GetXCom):
        return XComResult(key=KEPT_EVENTS_KEY, value=_kept.pop(id(supervisor)))
    _kept[id(supervisor)] = request.value
    weakref.finalize(supervisor, _kept.pop, id(supervisor), None)
    return None

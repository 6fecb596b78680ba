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

from airflow_webhooks.sdk.messages import KeepWebhookEvents, TakeWebhookEvents, send
from airflow_webhooks.shared.features import RUN_AS_USER
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk.execution_time.comms import StartupDetails
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

# In the extra of the one event that crosses ``sudo``: says that the supervisor has the real events.
_MARK = "airflow_webhooks.events_kept_by_supervisor"

# Keyed by the supervisor's id(), because a supervisor has slots and takes no new attributes.
_kept: dict[int, Any] = {}


def parse_across_sudo(
    message: StartupDetails, parse: Callable[[], RuntimeTaskInstance]
) -> RuntimeTaskInstance:
    """
    Parse the task. This runs before ``sudo``, and again after it.

    We learn whether the task will start again under ``sudo`` only once it is parsed.
    """
    run = message.ti_context.dag_run
    if not any(
        event.extra.get("from_webhook") or _MARK in event.extra for event in run.consumed_asset_events
    ):
        return parse()
    first = run.consumed_asset_events[0]
    if _MARK in first.extra:
        run.consumed_asset_events = list(map(first.model_validate, send(TakeWebhookEvents())))
        return parse()
    ti = parse()
    if getattr(ti.task, "run_as_user", None) or conf.get("core", "default_impersonation", fallback=None):
        require(RUN_AS_USER)
        send(KeepWebhookEvents(events=[e.model_dump(mode="json") for e in run.consumed_asset_events]))
        # Change only copies. If the process already runs as that user, it goes on with the real events.
        marked = run.model_copy(
            update={"consumed_asset_events": [first.model_copy(update={"extra": {_MARK: True}})]}
        )
        message.ti_context = message.ti_context.model_copy(update={"dag_run": marked})
    return ti


def keep_events(supervisor: object, events: list[dict[str, Any]]) -> None:
    _kept[id(supervisor)] = events
    weakref.finalize(supervisor, _kept.pop, id(supervisor), None)


def take_events(supervisor: object) -> list[dict[str, Any]]:
    return _kept.pop(id(supervisor))

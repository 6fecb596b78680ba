"""Seams into the triggerer, for a deferred task that is cancelled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON
from airflow_webhooks.shared.seams import wrap

_TRIGGER = "airflow.models.trigger:Trigger"


@wrap(f"{_TRIGGER}.submit_event", feature=CANCEL_ON, reason="Keeps a trigger's event from undoing a cancel.")
@wrap(
    f"{_TRIGGER}.submit_failure", feature=CANCEL_ON, reason="Keeps a trigger's error from undoing a cancel."
)
def trigger_ends(
    original: Callable[..., None], cls: type, trigger_id: int, *args: Any, **kwargs: Any
) -> None:
    from airflow_webhooks.core.cancels.accounted import accounted_for
    from airflow_webhooks.core.cancels.guards import deferred_tasks_locked

    # A task that its own trigger ends leaves nothing behind.
    with deferred_tasks_locked(trigger_id, kwargs.pop("session", None)) as session, accounted_for():
        original(cls, trigger_id, *args, session=session, **kwargs)


@wrap(
    "airflow.jobs.triggerer_job_runner:TriggerRunnerSupervisor._handle_request",
    feature=CANCEL_ON,
    reason="Lets teardowns start as soon as a cancelled trigger's on_kill has run.",
)
def finished_triggers(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    if self.cancelling_triggers and (finished := getattr(msg, "finished", None)):
        from airflow_webhooks.core.cancels.stopping import triggers_have_gone

        triggers_have_gone(self, finished)
    original(self, msg, log, req_id)

"""Seams into ``TaskInstance``, for whichever component marks, clears or times out a task."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, TOPICS, WAITS
from airflow_webhooks.shared.seams import extend, wrap

_TASK_INSTANCE = "airflow.models.taskinstance:TaskInstance"
_FEATURES = (CANCEL_ON, TOPICS, WAITS)
_CLEARED = "Notes the trigger or the on_cancel call that a cleared task leaves behind."


@extend(
    f"{_TASK_INSTANCE}.state",
    feature=_FEATURES,
    reason="Notes the work that goes on when a task is marked, or its run times out.",
)
def new_state(attribute: Any) -> None:
    from airflow.utils.state import State, TaskInstanceState
    from sqlalchemy import event

    begun, ended = State.unfinished - {None}, State.finished - {TaskInstanceState.REMOVED}

    @event.listens_for(attribute, "set")
    def before_change(ti: Any, state: Any, previous: Any, _: Any) -> None:
        if state in ended and previous in begun:
            from airflow_webhooks.core.cancels.other_stops import state_is_ending

            state_is_ending(ti)


@wrap(f"{_TASK_INSTANCE}.prepare_db_for_next_try", feature=_FEATURES, reason=_CLEARED, lines=("3.3",))
@wrap(f"{_TASK_INSTANCE}.archive", feature=_FEATURES, reason=_CLEARED, lines=("3.4",))
def new_try(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.core.cancels.accounted import accounted_for
    from airflow_webhooks.core.cancels.other_stops import try_is_ending

    try_is_ending(self)
    with accounted_for(self):
        return original(self, *args, **kwargs)


@wrap(
    f"{_TASK_INSTANCE}.handle_failure",
    feature=_FEATURES,
    reason="Tells a task that crashed from one that was marked.",
)
def crash(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.core.cancels.accounted import accounted_for

    with accounted_for(self):
        return original(self, *args, **kwargs)

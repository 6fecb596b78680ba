"""What a task and the API server say to each other about a wait."""

from __future__ import annotations

from datetime import timedelta

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.matching import Pattern
from airflow_webhooks.shared.paths import is_path
from airflow_webhooks.shared.predicates import MatchError

FEATURE = "waiting for a webhook"

SERIALIZED_KEY = "webhook_waits"
"""
Lists a Dag's waiting operators as its file gives them, only to be shown. Each has a ``task_id``, ``webhook``,
``events`` and ``timeout``, its ``match`` and ``for_each`` as names with text, and ``is_decorated``.
Where they apply, it also has ``about`` and ``is_callback``.
"""

ROUTE = "task-instances/{task_instance_id}/webhook-waits"
EVENT_ROUTE = ROUTE + "/{wait_id}/event"
GATE_ROUTE = "task-instances/{task_instance_id}/webhook-gates"
CALLBACK_ROUTE = "task-instances/{task_instance_id}/webhook-callbacks"
ON_CANCEL_ROUTE = ROUTE + "/{wait_id}/on-cancel"
REFUSED = "webhook_wait_refused"
"""The ``reason`` of an answer whose ``message`` says why a wait was not registered."""
NO_KEY = "webhook_gate_has_no_key"
"""The ``reason`` in place of ``REFUSED`` when a gate has no key, so that no retry could help."""
NOT_RUNNING = "the task is no longer running. It was cleared, marked or cancelled."

RESUME_METHOD = "_resume_from_webhook_wait"
"""The ``next_method`` of a task that parks for a wait. Its ``next_kwargs`` hold the ``wait_id``."""

ON_CANCEL_METHOD = "_cancel_webhook_wait"
"""The ``next_method`` of a callback that stands for a parked task's ``on_cancel``."""

MAX_TIMEOUT = timedelta(days=365)

CALLBACK_TOKEN_BYTES = 32
MASKED_TOKEN = "***"


def callback_digest(token: str) -> str:
    """The task makes up a callback's token, and registers only this digest with the API server."""
    return digest("callback", token)


def check_callback_match(pattern: Pattern) -> Pattern:
    for name, _ in pattern.match:
        if not is_path(name):
            raise MatchError(
                f"match tests {name!r}, and a call has no attributes. For a field of its body, write "
                f"'$.{name}'."
            )
    return pattern


def check_timeout(timeout: object) -> float | None:
    """Return a timeout in seconds."""
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError(f"timeout must be a timedelta or a number of seconds, not {timeout!r}.")
    if not 0 < seconds <= MAX_TIMEOUT.total_seconds():
        raise ValueError(
            f"timeout must be more than zero and at most {MAX_TIMEOUT.days} days, not {timeout}."
        )
    return seconds

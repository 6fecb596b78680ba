"""How a wait fails."""

from __future__ import annotations

from typing import Any

from airflow.sdk.exceptions import AirflowException, AirflowFailException


class WebhookWaitError(AirflowException):
    """A wait could not be registered, or ended without a delivery."""


class WebhookWaitTimeoutError(WebhookWaitError):
    """No matching delivery came before the deadline."""


class WebhookWaitFailedError(WebhookWaitError, AirflowFailException):
    """A delivery met a gate's ``fail_on``, or the gate has no key to wait on. The task is not retried."""

    event: dict[str, Any] | None = None
    """What the task would have resumed with, if a delivery ended the gate."""

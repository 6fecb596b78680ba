"""How a wait fails."""

from __future__ import annotations

from airflow.sdk.exceptions import AirflowException


class WebhookWaitError(AirflowException):
    """A wait could not be registered, or ended without a delivery."""


class WebhookWaitTimeoutError(WebhookWaitError):
    """No matching delivery came before the deadline."""

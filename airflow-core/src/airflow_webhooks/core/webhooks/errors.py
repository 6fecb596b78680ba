"""Why a webhook cannot be served. Each message names the cause and the next step, and holds no secret."""

from __future__ import annotations


class WebhookError(Exception):
    """The base of the errors below."""


class NotListedError(WebhookError):
    """The name is not in ``[webhooks] names``."""


class BackendError(WebhookError):
    """A secrets backend failed, so the connection may well exist."""


class NoConnectionError(WebhookError):
    """No secrets backend has the connection."""


class WrongConnectionTypeError(WebhookError):
    """The connection is not of the type ``inbound_webhook``."""


class BadSecretError(WebhookError):
    """The secret is empty, or not one that the sender issues."""


class BadOptionError(WebhookError):
    """An extra of the connection is missing, misspelled or has a bad value."""


class UnknownSourceError(WebhookError):
    """No usable source has the name in ``source_type``."""

"""Checking that a webhook is set up to take deliveries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_webhooks.core.models.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.webhooks.errors import WebhookError
from airflow_webhooks.core.webhooks.loading import load_webhook
from airflow_webhooks.shared.naming import connection_id

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


@dataclass(frozen=True)
class WebhookStatus:
    name: str
    source_type: str | None
    """None if the connection cannot be used."""
    problems: tuple[str, ...]
    """Each names a cause and the next step, and holds no secret and no Dag."""

    @property
    def ok(self) -> bool:
        return not self.problems


def check_webhook(name: str, *, session: Session) -> WebhookStatus:
    """Check one webhook's settings and connection."""
    problems = [] if is_migrated(session=session) else [NOT_MIGRATED]
    try:
        webhook = load_webhook(name)
    except WebhookError as error:
        return WebhookStatus(name, None, (*problems, str(error)))
    problems += [
        f"In the connection {connection_id(name)}, the extra {option!r} means nothing to the source "
        f"{webhook.source_type!r}. Remove it, or set source_type."
        for option in webhook.ignored_options
    ]
    return WebhookStatus(name, webhook.source_type, tuple(problems))

"""Each webhook's condition: whether it is served, whether its connection is fit, and what it last took."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from airflow.models import Connection
from sqlalchemy import select

from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE
from airflow_webhooks.core.connections.loading import (
    NoConnectionError,
    WebhookError,
    find_connection,
    read_webhook,
)
from airflow_webhooks.core.connections.refusals import Cause
from airflow_webhooks.core.connections.silence import last_received_at
from airflow_webhooks.core.connections.switches import WebhookState, read_switches, state_of, why_disabled
from airflow_webhooks.core.diagnostics.refusals import Refusals, recent_refusals
from airflow_webhooks.core.recovery.state import last_recovered_at
from airflow_webhooks.shared.naming import connection_id, is_webhook_name

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_SAY_NOTHING_OF_SENDER = (Cause.WRONG_METHOD, Cause.DISABLED)


@dataclass(frozen=True)
class WebhookStatus:
    name: str
    state: WebhookState
    source_type: str | None
    """None if the connection cannot be used."""
    why_not_served: str | None
    connection_problems: tuple[str, ...]
    last_received_at: datetime | None
    """Of the newest delivery on record."""
    refusals: list[Refusals]
    last_recovered_at: datetime | None = None

    @property
    def problems(self) -> list[str]:
        """Each names a cause and the next step, and holds no secret and no Dag."""
        return [*filter(None, [self.why_not_served]), *self.connection_problems]

    @property
    def is_refusing(self) -> bool:
        """It has refused a POST in the last day, and taken no delivery since."""
        since = max(filter(None, [self.last_received_at, self.last_recovered_at]), default=None)
        return any(
            one.last_day and one.cause not in _SAY_NOTHING_OF_SENDER and (not since or one.last_at > since)
            for one in self.refusals
        )


def check_webhook(name: str, *, session: Session) -> WebhookStatus:
    state, source_type = state_of(name, session=session), None
    try:
        webhook = read_webhook(name)
    except WebhookError as error:
        problems = [str(error)]
    else:
        source_type = webhook.source_type
        problems = [
            f"In the connection {connection_id(name)}, the extra {option!r} means nothing to the source "
            f"{source_type!r}. Remove it, or set source_type."
            for option in webhook.ignored_options
        ]
    why_not_served = None
    if state is WebhookState.DISABLED:
        why_not_served = why_disabled(name)
    elif state is WebhookState.NOT_ENABLED:
        why_not_served = f"The webhook {name!r} is not served."
        if source_type:
            why_not_served += f" A connection alone opens no endpoint. Run `airflow webhooks enable {name}`."
    return WebhookStatus(
        name,
        state,
        source_type,
        why_not_served,
        tuple(problems),
        last_received_at(name, session=session),
        recent_refusals(name, session=session),
        last_recovered_at(name, session=session),
    )


def existing_webhooks(*, session: Session) -> list[str]:
    """Return those that are served or have a connection. Disabling one and deleting that removes it."""
    prefix = connection_id("")
    # Only the database's connections can be listed.
    conn_ids = session.scalars(select(Connection.conn_id).where(Connection.conn_type == CONNECTION_TYPE))
    connected = sorted(conn_id.removeprefix(prefix) for conn_id in conn_ids if conn_id.startswith(prefix))
    switches = read_switches(session=session)
    known = [name for name, is_served in switches.items() if is_served or _may_have_connection(name)]
    return list(dict.fromkeys([*known, *filter(is_webhook_name, connected)]))


def _may_have_connection(name: str) -> bool:
    try:
        find_connection(name)
    except WebhookError as error:
        return not isinstance(error, NoConnectionError)
    return True

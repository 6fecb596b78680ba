"""Each webhook's condition: whether it is served, whether its connection is fit, and what it last took."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from airflow.models import Connection
from airflow.models.team import Team
from sqlalchemy import select

from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE
from airflow_webhooks.core.connections.loading import (
    TEAM_OPTIONS,
    NoConnectionError,
    WebhookError,
    find_connection,
    read_webhook,
)
from airflow_webhooks.core.connections.refusals import Cause
from airflow_webhooks.core.connections.silence import last_received_at
from airflow_webhooks.core.connections.switches import WebhookState, read_switches, state_of, why_disabled
from airflow_webhooks.core.connections.validation import nearest
from airflow_webhooks.core.diagnostics.refusals import Refusals, recent_refusals
from airflow_webhooks.core.recovery.state import last_recovered_at
from airflow_webhooks.shared.naming import connection_id, is_webhook_name

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook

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
        problems = [_on_ignored(option, webhook) for option in webhook.ignored_options]
        problems += unknown_teams(webhook, session=session)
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


def _on_ignored(option: str, webhook: Webhook) -> str:
    subject = f"In the connection {connection_id(webhook.name)}, the extra {option!r}"
    if option in TEAM_OPTIONS:
        return f"{subject} means nothing without [core] multi_team. Remove it."
    return f"{subject} means nothing to the source {webhook.source_type!r}. Remove it, or set source_type."


def unknown_teams(webhook: Webhook, *, session: Session) -> list[str]:
    """Such a team has no Dag, so it hears nothing. The webhook goes on serving the other teams."""
    named = webhook.audience.teams
    known = Team.get_all_team_names(session=session) if named else set()
    return [
        f"The connection {connection_id(webhook.name)} names the team {team!r}, which Airflow does not have."
        + nearest(team, known, otherwise=" `airflow teams list` shows the teams.")
        for team in sorted(named - known)
    ]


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

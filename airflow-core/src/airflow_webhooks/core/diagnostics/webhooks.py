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
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.feed import list_deliveries
from airflow_webhooks.core.diagnostics.refusals import Refusals, recent_refusals
from airflow_webhooks.core.recovery.state import last_recovered_at
from airflow_webhooks.shared.naming import connection_id, is_webhook_name

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook

_SAY_NOTHING_OF_SENDER = (Cause.WRONG_METHOD, Cause.DISABLED)
# One delivery does not show that a fault is mended: a sender can have two hooks, of which one is broken.
_REFUSALS_PER_DELIVERY, _DELIVERIES_THAT_MEND = 5, 10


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
    accepted_since_refusal: int = 0
    """The deliveries accepted since the last refusal, counted only up to one page of the feed."""

    @property
    def problems(self) -> list[str]:
        """Each names a cause and the next step, and holds no secret and no Dag."""
        return [*filter(None, [self.why_not_served]), *self.connection_problems]

    @property
    def is_refusing(self) -> bool:
        """
        The webhook has refused POSTs in the last day, and has taken too few deliveries since to look mended.
        """
        refused, last_at = _refused_in_last_day(self.refusals)
        if not last_at or (self.last_recovered_at and self.last_recovered_at >= last_at):
            return False
        # The last delivery's time outlives its record.
        accepted = max(
            self.accepted_since_refusal, bool(self.last_received_at and self.last_received_at >= last_at)
        )
        return accepted < min(refused / _REFUSALS_PER_DELIVERY, _DELIVERIES_THAT_MEND)

    @property
    def refusal_warning(self) -> str | None:
        if not self.is_refusing:
            return None
        if not (accepted := self.accepted_since_refusal):
            return "The latest requests were refused."
        refused, _ = _refused_in_last_day(self.refusals)
        return f"It refused {refused:,} requests in the last day, and has accepted only {accepted} since."


def _refused_in_last_day(refusals: list[Refusals]) -> tuple[int, datetime | None]:
    """Return how many of the sender's requests were refused, and when the last was."""
    recent = [one for one in refusals if one.last_day and one.cause not in _SAY_NOTHING_OF_SENDER]
    return sum(one.last_day for one in recent), max((one.last_at for one in recent), default=None)


def _accepted_since_refusal(name: str, refusals: list[Refusals], session: Session) -> int:
    if not (since := _refused_in_last_day(refusals)[1]):
        return 0
    page = list_deliveries(webhooks=[name], since=since, session=session)
    return sum(one.outcome is not Outcome.MANUAL_CANCEL for one in page.deliveries)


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
    refusals = recent_refusals(name, session=session)
    return WebhookStatus(
        name,
        state,
        source_type,
        why_not_served,
        tuple(problems),
        last_received_at(name, session=session),
        refusals,
        last_recovered_at(name, session=session),
        _accepted_since_refusal(name, refusals, session),
    )


def _on_ignored(option: str, webhook: Webhook) -> str:
    subject = f"In the connection {connection_id(webhook.name)}, the extra {option!r}"
    if option in TEAM_OPTIONS:
        return f"{subject} means nothing without [core] multi_team. Remove it."
    return f"{subject} means nothing to the source {webhook.source_type!r}. Remove it, or set source_type."


def unknown_teams(webhook: Webhook, *, session: Session) -> list[str]:
    """
    Report the teams that a connection names and Airflow lacks.

    The webhook still serves the other teams.
    """
    named = webhook.audience.teams
    known = Team.get_all_team_names(session=session) if named else set()
    return [
        f"The connection {connection_id(webhook.name)} names the team {team!r}, which Airflow does not have."
        + nearest(team, known, otherwise=" `airflow teams list` shows the teams.")
        for team in sorted(named - known)
    ]


def existing_webhooks(*, session: Session) -> list[str]:
    """
    Return the webhooks that are served or have a connection.

    A disabled one without a connection is gone.
    """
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

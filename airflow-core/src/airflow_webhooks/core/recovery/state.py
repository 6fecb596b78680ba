"""How each hook's recovery stands."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import func, select, update

from airflow_webhooks.core.connections.loading import BadOptionError, WebhookError, read_webhook
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import webhook_missed_delivery, webhook_recovery
from airflow_webhooks.core.recovery.hooks import Hook, hooks_of
from airflow_webhooks.core.recovery.missed import MissedState

if TYPE_CHECKING:
    from sqlalchemy import Row
    from sqlalchemy.orm import Session

LATEST = 20

_missed = webhook_missed_delivery.c


@dataclass(frozen=True)
class AskedDelivery:
    delivery_id: str
    event: str
    sent_at: datetime
    asked_at: datetime
    state: MissedState
    status: int
    """What the sender was last answered. 0 stands for no answer."""


@dataclass(frozen=True)
class HookRecovery:
    url: str
    last_recovery_at: datetime | None
    """When the sender's list was last read."""
    last_error: str | None
    """The error of the last recovery, or None if that recovery succeeded."""
    last_error_at: datetime | None
    last_disabled_at: datetime | None
    """When GitLab was last found to have disabled the hook."""
    counts: dict[MissedState, int]
    """Of the deliveries that were missed in the last two weeks."""
    asked: list[AskedDelivery]
    """The last that were asked for, newest first."""


@dataclass(frozen=True)
class Recovery:
    problem: str | None
    """What is wrong with the connection's options for recovery. Then there are no hooks."""
    hooks: list[HookRecovery]


def read_recovery(name: str, *, session: Session) -> Recovery | None:
    """Return None unless the webhook's connection sets recovery up. Nothing in here is secret."""
    try:
        webhook = read_webhook(name)
    except WebhookError:
        return None
    try:
        hooks = hooks_of(webhook)
    except BadOptionError as error:
        return Recovery(str(error), [])
    return Recovery(None, [_of_hook(hook, session) for hook in hooks]) if hooks else None


def _of_hook(hook: Hook, session: Session) -> HookRecovery:
    state, of_hook = read_state(hook, session=session), _missed.hook == hook.id
    counted = session.execute(select(_missed.state, func.count()).where(of_hook).group_by(_missed.state))
    asked = select(webhook_missed_delivery).where(of_hook, _missed.asked_at.is_not(None))
    return HookRecovery(
        url=hook.url,
        last_recovery_at=state.listed_at if state else None,
        last_error=state.error if state else None,
        last_error_at=state.error_at if state else None,
        last_disabled_at=state.disabled_at if state else None,
        counts=dict.fromkeys(MissedState, 0) | {MissedState(name): count for name, count in counted},
        asked=[
            AskedDelivery(r.delivery_id, r.event, r.sent_at, r.asked_at, MissedState(r.state), r.status)
            for r in session.execute(asked.order_by(_missed.asked_at.desc()).limit(LATEST))
        ],
    )


def last_recovered_at(name: str, *, session: Session) -> datetime | None:
    """Return when a delivery was last recovered. Its record cannot tell, because that is dated back."""
    recovered = (_missed.webhook == name, _missed.state == MissedState.RECOVERED)
    return session.scalar(select(func.max(_missed.asked_at)).where(*recovered))


def read_state(hook: Hook, *, session: Session) -> Row[Any] | None:
    return session.execute(select(webhook_recovery).filter_by(hook=hook.id)).first()


def write_state(hook: Hook, values: dict[str, Any], *, session: Session) -> None:
    insert_missing(webhook_recovery, [{"hook": hook.id}], session=session)
    session.execute(update(webhook_recovery).filter_by(hook=hook.id).values(values))

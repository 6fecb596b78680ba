"""
Which webhooks there are, and which of them take deliveries.

A webhook is *known* once ``[webhooks] names`` lists it or it has a switch. A known webhook is *served* unless
its switch is off. Having a connection is not enough, because many more people can create a connection than
should be able to open an endpoint.
"""

from __future__ import annotations

import enum
import threading
from typing import TYPE_CHECKING

from airflow.utils.session import create_session
from cachetools import TTLCache, cached
from sqlalchemy import select, update

from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import inbound_wait, webhook_switch
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

SWITCH_SECONDS = 2.0
"""How long a process may keep using its cached switches after they have changed."""

_SWITCHES = select(webhook_switch).order_by(webhook_switch.c.webhook)


class WebhookState(enum.StrEnum):
    SERVED = "served"
    DISABLED = "disabled"
    NOT_ENABLED = "not_enabled"  # It is not known, though it may have a connection.


def read_switches(*, session: Session | None = None) -> dict[str, bool]:
    """Return whether each known webhook is served. Without a session, this leaves any open one alone."""
    if session is None:
        with create_session(scoped=False) as own:
            return read_switches(session=own)
    return dict.fromkeys(get_settings().names, True) | _stored_switches(session)


def _stored_switches(session: Session) -> dict[str, bool]:
    stored = session.execute(_SWITCHES) if is_migrated(session=session) else ()
    return {row.webhook: row.is_enabled for row in stored}


def overruled_names(*, session: Session) -> dict[str, bool]:
    """Return the switches that say the opposite of ``[webhooks] names``. An empty list says nothing."""
    names = get_settings().names
    stored = _stored_switches(session) if names else {}
    return {name: is_enabled for name, is_enabled in stored.items() if is_enabled != (name in names)}


def known_names(*, session: Session | None = None) -> list[str]:
    return list(read_switches(session=session))


def served_names(*, session: Session | None = None) -> list[str]:
    return [name for name, is_enabled in read_switches(session=session).items() if is_enabled]


def state_of(name: str, *, session: Session | None = None) -> WebhookState:
    if (is_enabled := read_switches(session=session).get(name)) is None:
        return WebhookState.NOT_ENABLED
    return WebhookState.SERVED if is_enabled else WebhookState.DISABLED


def is_known(name: str, *, session: Session | None = None) -> bool:
    return name in get_settings().names or name in read_switches(session=session)


def any_known(*, session: Session) -> bool:
    return bool(get_settings().names or read_switches(session=session))


def has_callbacks(*, session: Session) -> bool:
    """Tell whether a task has lately waited for a callback. Callbacks work without any webhook."""
    any_one = select(inbound_wait.c.id).where(inbound_wait.c.callback_digest.is_not(None)).limit(1)
    return is_migrated(session=session) and session.scalar(any_one) is not None


@cached(TTLCache(1, SWITCH_SECONDS), key=lambda **_: (), lock=threading.Lock())
def _any_known_lately(*, session: Session) -> bool:
    return any_known(session=session) or has_callbacks(session=session)


def seems_in_use(*, session: Session) -> bool:
    """Tell whether there is any webhook or callback, on a hot path. The answer can be a moment old."""
    return bool(get_settings().names) or _any_known_lately(session=session)


def set_switch(name: str, *, is_enabled: bool, session: Session) -> None:
    insert_missing(webhook_switch, [{"webhook": name, "is_enabled": is_enabled}], session=session)
    session.execute(update(webhook_switch).filter_by(webhook=name).values(is_enabled=is_enabled))


def why_disabled(name: str) -> str:
    return f"The webhook {name!r} is disabled, and answers 404. Run `airflow webhooks enable {name}`."


def how_to_serve(name: str) -> str:
    return f"Run `airflow webhooks add {name}`, or if it has a connection, `airflow webhooks enable {name}`."

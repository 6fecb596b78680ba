"""
How long each webhook has gone without a delivery.

The time of the last delivery is copied to ``webhook_silence``. Otherwise cleaning would remove a sender's
last record, and we would lose track of exactly the longest silences.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from sqlalchemy import ColumnElement, delete, func, select, union_all, update

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.connections.switches import read_switches
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_silence
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.outcomes import Outcome

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_record, _silence = inbound_delivery.c, webhook_silence.c
_SENT = [outcome for outcome in Outcome if outcome not in (Outcome.DUPLICATE, Outcome.MANUAL_CANCEL)]


def last_received_at(webhook: str, *where: ColumnElement[bool], session: Session) -> datetime | None:
    """Return when the sender's newest delivery came. Records of cancels by hand do not count."""
    newest = select(func.max(_record.received_at)).where(_record.webhook == webhook, *where)
    times = session.scalars(union_all(*(newest.where(_record.outcome == outcome) for outcome in _SENT)))
    return max(filter(None, times), default=None)


def gauge_silences(keep_lease: Callable[[], None]) -> None:
    for webhook, since in in_transaction(_note_silences).items():
        telemetry.gauge_silence(webhook, max((timezone.utcnow() - since).total_seconds(), 0))


def _note_silences(session: Session) -> dict[str, datetime]:
    """A webhook that has never had a delivery is silent since it was first seen here."""
    known = {row.webhook: row.since for row in session.execute(select(webhook_silence))}
    switches, silences = read_switches(session=session), {}
    for webhook in sorted(filter(switches.get, switches)):  # Every scheduler locks in the same order.
        times = filter(None, (last_received_at(webhook, session=session), known.get(webhook)))
        silences[webhook] = since = max(times, default=timezone.utcnow())
        if webhook not in known:
            insert_missing(webhook_silence, [{"webhook": webhook, "since": since}], session=session)
        elif since > known[webhook]:
            is_older = (_silence.webhook == webhook, _silence.since < since)
            session.execute(update(webhook_silence).where(*is_older).values(since=since))
    # Schedulers can differ in ``[webhooks] names``, so only a switch says that a webhook is off.
    if disabled := [webhook for webhook in known if switches.get(webhook) is False]:
        session.execute(delete(webhook_silence).where(_silence.webhook.in_(disabled)))
    return silences

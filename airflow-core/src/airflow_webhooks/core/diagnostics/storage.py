"""How much is stored, and how much of that is overdue. Counting stops at a limit, so it stays cheap."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from sqlalchemy import BindParameter, bindparam, false, select, text

from airflow_webhooks.core.db.retention import count_overdue, count_up_to
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event, metadata
from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.waits.coming import filters_for_coming_gates

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

MOST_STORED = 100_000
MOST_OVERDUE = 10_000
GRACE = timedelta(days=1)
"""Rows count as neglected only once they are this long overdue, so that cleaning daily is enough."""

NOUNS = {
    "deliveries": ("delivery", "deliveries"),
    "event_payloads": ("asset event's payload", "asset events' payloads"),
    "cancel_requests": ("cancel request", "cancel requests"),
    "waits": ("wait", "waits"),
}

_SIZE = {
    "postgresql": "SELECT sum(pg_total_relation_size(oid)) FROM pg_class "
    "WHERE relname IN :names AND pg_table_is_visible(oid)",
    "mysql": "SELECT sum(data_length + index_length) FROM information_schema.tables "
    "WHERE table_name IN :names AND table_schema = database()",
}


@dataclass(frozen=True)
class Storage:
    stored: dict[str, int]
    """By kind, up to one more than ``MOST_STORED``."""
    overdue: dict[str, int]
    """Up to one more than ``MOST_OVERDUE``. What is still needed is not overdue."""
    table_bytes: int | None
    """Of our own tables. SQLite cannot tell without reading them."""
    is_neglected: bool

    def describe(self) -> str:
        mib = (self.table_bytes or 0) / 2**20
        size = f" The package's tables take about {mib:,.1f} MiB." if mib else ""
        stored = describe_counts(self.stored, MOST_STORED)
        overdue = describe_counts(self.overdue, MOST_OVERDUE)
        return f"Stored: {stored}.{size} Overdue: {overdue}."


def read_storage(*, session: Session) -> Storage:
    now = timezone.utcnow()
    stored = {
        "deliveries": select(inbound_delivery.c.id),
        "event_payloads": select(inbound_event.c.received_at).where(inbound_event.c.is_emptied == false()),
    }
    overdue = count_overdue(now, MOST_OVERDUE + 1, filters_for_coming_gates, session=session)
    long_ago = now - GRACE - timedelta(seconds=get_settings().clean_interval)
    return Storage(
        {kind: count_up_to(MOST_STORED + 1, query, session=session) for kind, query in stored.items()},
        overdue,
        _table_bytes(session),
        any(overdue.values())
        and any(count_overdue(long_ago, 1, filters_for_coming_gates, session=session).values()),
    )


def _table_bytes(session: Session) -> int | None:
    if not (query := _SIZE.get(session.get_bind().dialect.name)):
        return None
    names: BindParameter[Any] = bindparam("names", list(metadata.tables), expanding=True)
    return int(session.scalar(text(query).bindparams(names)) or 0)


def describe_counts(counts: dict[str, int], most: int | None = None) -> str:
    parts = [
        f"{f'over {most:,}' if most and count > most else f'{count:,}'} {NOUNS[kind][count != 1]}"
        for kind, count in counts.items()
        if count
    ]
    return listed(parts) if parts else "nothing"

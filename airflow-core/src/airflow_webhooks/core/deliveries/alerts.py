"""
Telling an alert that fires again from a repeat of it. Nothing here writes.

An alert whose data stops for a while is resolved, and can then fire again with its original start time. So
the same body is a repeat before the alert has ended, and a new firing afterwards. Only the stored records can
tell which it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import select

from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.sources import alertmanager
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

REPLICA_LAG = timedelta(minutes=1)
"""For this long after an alert has ended, a replica of the sender may still say that it fires."""

_row = inbound_delivery.c


class _Report(NamedTuple):
    """A record that an alert fired or ended. The greater is the newer."""

    occurred_at: datetime
    record_id: int
    event: str
    repeat_key: str


def tell_alerts_apart(deliveries: Sequence[Delivery], *, session: Session) -> list[Delivery]:
    """
    Return one request's deliveries, each alert with the repeat key and time of the change that it reports.

    This takes no lock: copies that race read the same earlier record, so they get the same repeat key.
    """
    ids = [_ids_of_alert(delivery) for delivery in deliveries]
    reports = defaultdict(list)
    if wanted := [one for of_alert in ids for one in of_alert]:
        query = select(_row.id, _row.webhook, _row.delivery_id, _row.event, _row.repeat_key, _row.description)
        for row in session.execute(query.where(among(_row.delivery_id, wanted, session=session))):
            if row.webhook == deliveries[0].webhook and (at := row.description["occurred_at"]):
                report = _Report(datetime.fromisoformat(at), row.id, row.event, row.repeat_key)
                reports[row.delivery_id].append(report)
    return [
        _in_light_of(delivery, [report for one in of_alert for report in reports[one]])
        for delivery, of_alert in zip(deliveries, ids, strict=True)
    ]


def _ids_of_alert(delivery: Delivery) -> list[str]:
    is_alert = delivery.source_type in alertmanager.SOURCE_TYPES
    return alertmanager.ids_of_alert(delivery.payload) if is_alert else []


def _in_light_of(delivery: Delivery, reports: list[_Report]) -> Delivery:
    about = delivery.description
    if not reports or not about.occurred_at:
        return delivery
    newest = max(reports)
    alike = max((report for report in reports if report.event == about.event), default=None)
    if about.event == alertmanager.FIRING:
        # A firing alert carries its original start time, which would place it before the end that it follows.
        time = min(newest.occurred_at, delivery.received_at) + REPLICA_LAG
        is_newer = delivery.received_at > time
    else:
        time = about.occurred_at
        is_newer = time > newest.occurred_at
    if is_newer and newest.event != about.event:
        repeat_key = digest(delivery.repeat_key, newest.record_id) if alike else delivery.repeat_key
    elif alike:
        time, repeat_key = alike.occurred_at, alike.repeat_key
    else:
        return delivery
    return replace(delivery, description=replace(about, occurred_at=time), repeat_key=repeat_key)

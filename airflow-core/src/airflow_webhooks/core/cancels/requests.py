"""Cancel requests: a delivery makes one for each Dag with a matching condition, and looks at no run."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from sqlalchemy import bindparam, insert, select

from airflow_webhooks.core.cancels.conditions import is_in_force
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    dag_cancel_condition,
    dag_cancel_condition_key,
    webhook_cancel_request,
)
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.shared.keys import CorrelationKey
from airflow_webhooks.shared.matching import validate_match

if TYPE_CHECKING:
    from sqlalchemy import Row
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.sources.description import Description

_condition, _key = dag_cancel_condition.c, dag_cancel_condition_key.c
_CANDIDATES = (
    select(dag_cancel_condition)
    .join(dag_cancel_condition_key, (_key.dag_id == _condition.dag_id) & (_key.digest == _condition.digest))
    .where(_key.lookup_key.in_(bindparam("keys", expanding=True)), is_in_force)
)
_INSERT = insert(webhook_cancel_request)


@dataclass
class Target:
    cancel_state: str | None
    conf_keys: set[str] = field(default_factory=set)
    """The ``correlation_key_conf`` of each of its conditions that matched."""


Targets = dict[str, Target]
"""By task id, with ``WHOLE_DAG`` for the run itself."""


def encode_targets(targets: Targets) -> dict[str, Any]:
    run = targets.get(WHOLE_DAG)
    return {
        "run": run and {"correlation_key_confs": sorted(run.conf_keys)},
        "tasks": [
            {"task_id": task_id, "cancel_state": t.cancel_state, "correlation_key_confs": sorted(t.conf_keys)}
            for task_id, t in sorted(targets.items())
            if task_id != WHOLE_DAG
        ],
    }


def decode_targets(data: dict[str, Any]) -> Targets:
    targets = {
        t["task_id"]: Target(t["cancel_state"], set(t["correlation_key_confs"])) for t in data["tasks"]
    }
    if data["run"] is not None:
        targets[WHOLE_DAG] = Target(None, set(data["run"]["correlation_key_confs"]))
    return targets


@dataclass(frozen=True)
class Request:
    id: int
    dag_id: str
    webhook: str
    delivery_id: str | None
    key: CorrelationKey
    position: Position
    targets: Targets
    state: RequestState
    created_at: datetime

    @classmethod
    def from_row(cls, row: Row[Any]) -> Request:
        return cls(
            id=row.id,
            dag_id=row.dag_id,
            webhook=row.webhook,
            delivery_id=row.delivery_id,
            key=CorrelationKey(row.correlation_key, row.caseless_prefix),
            position=Position.from_row(row),
            targets=decode_targets(row.targets),
            state=RequestState(row.state),
            created_at=row.created_at,
        )


def find_targets(about: Description, lookup_keys: list[str], *, session: Session) -> dict[str, Targets]:
    """Return what a delivery cancels, by Dag id."""
    if not lookup_keys:
        return {}
    verdicts: dict[str, bool] = {}
    found: dict[str, Targets] = {}
    for row in session.connection().execute(_CANDIDATES, {"keys": lookup_keys}):
        if row.digest not in verdicts:
            pattern = validate_match(row.events, row.match)
            verdicts[row.digest] = pattern.matches(about.event, about.attributes, about.caseless_attributes)
        if verdicts[row.digest]:
            target = found.setdefault(row.dag_id, {}).setdefault(row.task_id, Target(row.cancel_state))
            if row.correlation_key_conf:
                target.conf_keys.add(row.correlation_key_conf)
    return {dag_id: found[dag_id] for dag_id in sorted(found.keys() - dags_with_team(found, session=session))}


def insert_requests(
    delivery: Delivery, record: Record, cancels: dict[str, Targets], *, session: Session
) -> None:
    key = delivery.description.correlation_key
    if not cancels or key is None:
        return
    shared = record.position(delivery.description)._asdict() | {
        "webhook": delivery.webhook,
        "delivery_id": delivery.description.delivery_id,
        "correlation_key": key.text,
        "caseless_prefix": key.caseless_prefix,
        "key_digest": key.digest,
        "state": RequestState.PENDING,
        "created_at": timezone.utcnow(),
        "retain_until": record.retain_until,
    }
    rows = [shared | {"dag_id": dag_id, "targets": encode_targets(t)} for dag_id, t in cancels.items()]
    session.connection().execute(_INSERT, rows)
    wake_schedulers(session=session)

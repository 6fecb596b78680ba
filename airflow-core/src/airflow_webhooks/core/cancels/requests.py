"""Cancel requests: a delivery makes one for each Dag with a matching condition, and looks at no run."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from sqlalchemy import Text, cast, insert, select

from airflow_webhooks.core.cancels.conditions import is_in_force
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import (
    BROADCAST,
    REPLACING,
    WHOLE_DAG,
    EntryKind,
    RequestState,
    dag_cancel_condition,
    inbound_delivery,
    webhook_cancel_request,
)
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.core.deliveries.index import filed_under_keys
from airflow_webhooks.core.deliveries.order import Position, position_under
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key, KeyNames
from airflow_webhooks.shared.matching import Pattern

if TYPE_CHECKING:
    from sqlalchemy import Row
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.index import Lookup
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.deliveries.subjects import Recalled
    from airflow_webhooks.core.sources.description import Description

_condition, _filed = dag_cancel_condition.c, filed_under_keys(EntryKind.CONDITION)
# As text, so that a pattern that has been decoded before need not be again.
_TESTS = [cast(_condition[name], Text).label(name) for name in ("events", "match", "key")]
_CANDIDATES = (
    select(
        _condition.dag_id,
        _condition.task_id,
        _condition.cancel_state,
        _condition.correlation_key_conf,
        *_TESTS,
    )
    .join(_filed, (_filed.c.dag_id == _condition.dag_id) & (_filed.c.digest == _condition.digest))
    .where(is_in_force)
)
_INSERT = insert(webhook_cancel_request)

FEW_DAGS = 5
"""The requests of more Dags about one key are stored as a broadcast."""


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
class Child:
    """A run that is cancelled because the task that waits for it was."""

    dag_run_id: int
    queued_at: datetime
    """A clear queues the run anew, and then it is no longer the run that was waited for."""
    parent_dag_id: str
    parent_run_id: str
    parent_task_id: str

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Child:
        fields: dict[str, Any] = data | {"queued_at": datetime.fromisoformat(data["queued_at"])}
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        """This form is stored, so changing it takes a migration."""
        return vars(self) | {"queued_at": self.queued_at.isoformat()}


@dataclass(frozen=True)
class Request:
    id: int
    dag_id: str
    webhook: str
    delivery_id: str | None
    key: Key
    position: Position
    targets: Targets
    state: RequestState
    created_at: datetime
    child: Child | None = None
    """If set, it reaches this run alone, whatever its key."""
    replaces: tuple[int, ...] = ()
    """If set, it reaches no runs but those with these ids."""
    person: str | None = None
    """Who made it, in a cancel by hand."""

    @classmethod
    def from_row(cls, row: Row[Any]) -> Request:
        return cls(
            id=row.id,
            dag_id=row.dag_id,
            webhook=row.webhook,
            delivery_id=row.delivery_id,
            key=Key.from_row(row),
            position=Position.from_row(row),
            targets=decode_targets(row.targets),
            state=RequestState(row.state),
            created_at=row.created_at,
            replaces=tuple(row.targets.get("replaces", ())),
            child=row.child and Child.from_json(row.child),
            person=row.person,
        )


@dataclass(frozen=True)
class Cancel:
    """A request that is yet to be made. A Dag gets one for each key that its matching conditions name."""

    dag_id: str
    key: Key
    targets: Targets
    is_former: bool = False
    """The key is one that the delivery's subject had before."""

    @property
    def names_digest(self) -> str:
        """Tells it from the delivery's other requests to the Dag."""
        return self.key.digest if self.is_former else digest(self.key.names) if self.key.names else ""

    def to_entry(self) -> dict[str, Any]:
        """As a record's ``actions`` list it."""
        names = {"key": list(self.key.names)} if self.key.names else {}
        return {"dag_id": self.dag_id, **({"former_key": self.key.text} if self.is_former else names)}

    def position(self, webhook: str, about: Description, own: Position, *, session: Session) -> Position:
        if self.key.names:
            return position_under(self.key, webhook, about, own, session=session)
        return own


@functools.lru_cache(maxsize=4096)
def _decode(events: str | None, match: str, key: str | None) -> tuple[Pattern, KeyNames]:
    return Pattern.from_json(json.loads(events or "null"), json.loads(match)), tuple(json.loads(key or "[]"))


def find_cancels(recalled: Recalled, lookup: Lookup, *, session: Session) -> list[Cancel]:
    about = recalled.delivery.description
    if not lookup.condition_keys or not (about.correlation_key or lookup.has_conditions_with_keys):
        return []
    facts = about.facts
    found: dict[tuple[str, KeyNames], Targets] = {}
    holds = functools.cache(lambda pattern: pattern.matches(facts))
    candidates = session.connection().execute(_CANDIDATES, {"keys": lookup.condition_keys}).all()
    for dag_id, task_id, state, conf_key, *tests in candidates:
        pattern, names = _decode(*tests)
        if holds(pattern):
            target = found.setdefault((dag_id, names), {}).setdefault(task_id, Target(state))
            if conf_key:
                target.conf_keys.add(conf_key)
    of_teams = dags_with_team({dag_id for dag_id, _ in found}, session=session)
    cancels = []
    for dag_id, names in sorted(which for which in found if which[0] not in of_teams):
        targets = found[dag_id, names]
        if key := Key.of(facts, names) if names else about.correlation_key:
            cancels.append(Cancel(dag_id, key, targets))
        if not names:
            cancels += [Cancel(dag_id, key, targets, is_former=True) for key in recalled.former_keys(dag_id)]
    return cancels


def insert_requests(delivery: Delivery, record: Record, cancels: list[Cancel], *, session: Session) -> None:
    insert_request_rows(request_rows(delivery, record, cancels, session=session), session=session)


def insert_request_rows(rows: list[dict[str, Any]], *, session: Session) -> None:
    if rows:
        session.connection().execute(_INSERT, rows)
        wake_schedulers(session=session)


def request_rows(
    delivery: Delivery, record: Record, cancels: list[Cancel], *, session: Session
) -> list[dict[str, Any]]:
    if not cancels:
        return []
    about, own = delivery.description, record.position(delivery.description)
    alike = {
        "webhook": delivery.webhook,
        "delivery_id": about.delivery_id,
        "state": RequestState.PENDING,
        "created_at": timezone.utcnow(),
        "retain_until": record.retain_until,
    }
    by_key = defaultdict(list)
    for cancel in cancels:
        by_key[cancel.key, cancel.is_former].append(cancel)
    rows = []
    for (key, _), same in by_key.items():
        position = same[0].position(delivery.webhook, about, own, session=session)
        rows += [alike | key.to_row() | position._asdict() | row for row in _addressed(same)]
    return rows


def _addressed(cancels: list[Cancel]) -> list[dict[str, Any]]:
    """The cancels are about one key. These forms are stored, so changing them takes a migration."""
    names_digest = cancels[0].names_digest
    targets = {cancel.dag_id: encode_targets(cancel.targets) for cancel in cancels}
    if len(targets) <= FEW_DAGS:
        return [
            {"dag_id": dag_id, "targets": its, "names_digest": names_digest}
            for dag_id, its in targets.items()
        ]
    groups: dict[str, dict[str, Any]] = {}
    for dag_id, its in targets.items():
        groups.setdefault(repr(its), {"targets": its, "dag_ids": []})["dag_ids"].append(dag_id)
    stored = {"names_digest": names_digest, "groups": list(groups.values())}
    # A repeat of the delivery can make another, to other Dags.
    return [{"dag_id": BROADCAST, "targets": stored, "names_digest": digest(names_digest, cancels[0].dag_id)}]


def request_replacement(
    dag_id: str, run_ids: list[int], webhook: str, key: Key, position: Position, *, session: Session
) -> None:
    """Have a waiting delivery cancel these runs, unless it has had its one request."""
    now, record = timezone.utcnow(), inbound_delivery.c
    sent_as = select(record.delivery_id).where(record.id == position.inbound_delivery_id)
    row = {
        "dag_id": dag_id,
        "webhook": webhook,
        "delivery_id": session.scalar(sent_as),
        "names_digest": REPLACING,
        "targets": encode_targets({WHOLE_DAG: Target(None)}) | {"replaces": run_ids},
        "state": RequestState.PENDING,
        "created_at": now,
        "retain_until": now + timedelta(seconds=get_settings().delivery_retention),
    }
    insert_missing(webhook_cancel_request, [row | key.to_row() | position._asdict()], session=session)
    wake_schedulers(session=session)


def insert_manual_requests(requests: list[Request], retain_until: datetime, *, session: Session) -> None:
    same = ("dag_id", "webhook", "state", "created_at", "person")
    rows = [
        {name: getattr(request, name) for name in same}
        | request.key.to_row()
        | request.position._asdict()
        | {"targets": encode_targets(request.targets), "retain_until": retain_until}
        | {"names_digest": digest("manual", number)}
        for number, request in enumerate(requests)
    ]
    insert_request_rows(rows, session=session)

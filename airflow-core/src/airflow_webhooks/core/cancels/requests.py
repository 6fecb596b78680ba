"""Cancel requests: a delivery makes one for each Dag with a matching condition, and looks at no run."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from sqlalchemy import Select, Text, cast, insert, select

from airflow_webhooks.core.cancels.conditions import still_applies
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.statuses import dag_reports
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    EntryKind,
    RequestKind,
    RequestState,
    dag_cancel_condition,
    inbound_delivery,
    webhook_cancel_request,
)
from airflow_webhooks.core.db.teams import Hearers, has_teams, outsiders
from airflow_webhooks.core.deliveries.delivery import sender_of
from airflow_webhooks.core.deliveries.index import filed_under_keys
from airflow_webhooks.core.deliveries.order import Position, position_under
from airflow_webhooks.core.deliveries.records import read_records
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
        dag_reports(_condition.dag_id).label("reports"),
    )
    .join(_filed, (_filed.c.dag_id == _condition.dag_id) & (_filed.c.digest == _condition.digest))
    .where(still_applies)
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
    kind: RequestKind = RequestKind.WEBHOOK
    child: Child | None = None
    """For the kind ``PARENT``, the only run that the request reaches, whatever that run is about."""
    replaces: tuple[int, ...] = ()
    """For the kind ``REPLACED``, the ids of the only runs that the request can reach."""
    person: str | None = None
    """Who cancelled by hand, either this run or its parent."""
    sender: str | None = None
    """The person at the sender, such as whoever closed the pull request."""
    predicted_hearers: Hearers = frozenset()
    """In a dry run, who would hear the request's delivery. A real request reads that from the record."""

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
            kind=RequestKind(row.kind),
            person=row.person,
            sender=row.sender,
        )

    def to_row(self, names_digest: str, retain_until: datetime) -> dict[str, Any]:
        """
        ``names_digest`` tells the request apart from the others that its delivery made for the same Dag.
        """
        same = ("dag_id", "webhook", "delivery_id", "state", "created_at", "kind", "person", "sender")
        replaces = {"replaces": self.replaces} if self.replaces else {}
        return {
            **{name: getattr(self, name) for name in same},
            **self.key.to_row(),
            **self.position._asdict(),
            "targets": encode_targets(self.targets) | replaces,
            "child": self.child and self.child.to_json(),
            "names_digest": names_digest,
            "retain_until": retain_until,
        }


@dataclass(frozen=True)
class Cancel:
    """A request that is yet to be made. A Dag gets one for each key that its matching conditions name."""

    dag_id: str
    key: Key
    targets: Targets
    is_former: bool = False
    """The key is one that the delivery's subject had before."""
    reports: bool = field(default=False, compare=False)
    """The Dag has a ``webhook_status``."""
    hearers: Hearers = field(default=frozenset(), compare=False)

    @property
    def names_digest(self) -> str:
        """Tells this request apart from the others that its delivery makes for the same Dag."""
        return self.key.digest if self.is_former else digest(self.key.names) if self.key.names else ""

    def to_entry(self) -> dict[str, Any]:
        """Return the cancel in the form in which a record's ``actions`` list it."""
        names = {"key": list(self.key.names)} if self.key.names else {}
        return {"dag_id": self.dag_id, **({"former_key": self.key.text} if self.is_former else names)}


def requests_for(
    cancels: Sequence[Cancel], webhook: str, about: Description, own: Position, *, session: Session
) -> list[Request]:
    """Return the requests that a delivery makes, at its place ``own`` in the order. They have no ids yet."""
    now, sender = timezone.utcnow(), sender_of(about)
    place = functools.cache(
        lambda key: position_under(key, webhook, about, own, session=session) if key.names else own
    )
    return [
        Request(
            id=0,
            dag_id=cancel.dag_id,
            webhook=webhook,
            delivery_id=about.delivery_id,
            key=cancel.key,
            position=place(cancel.key),
            targets=cancel.targets,
            state=RequestState.PENDING,
            created_at=now,
            sender=sender,
            predicted_hearers=cancel.hearers,
        )
        for cancel in cancels
    ]


class Condition(NamedTuple):
    """A row of ``dag_cancel_condition``."""

    dag_id: str
    task_id: str
    cancel_state: str | None
    correlation_key_conf: str | None
    pattern: Pattern
    names: KeyNames


@functools.lru_cache(maxsize=4096)
def _decode(events: str | None, match: str, key: str | None) -> tuple[Pattern, KeyNames]:
    return Pattern.from_json(json.loads(events or "null"), json.loads(match)), tuple(json.loads(key or "[]"))


def find_cancels(recalled: Recalled, lookup: Lookup, *, session: Session) -> list[Cancel]:
    about = recalled.delivery.description
    if not lookup.condition_keys or not (about.correlation_key or lookup.has_conditions_with_keys):
        return []
    rows = session.connection().execute(_CANDIDATES, {"keys": lookup.condition_keys}).all()
    conditions = (
        Condition(dag_id, task_id, state, conf_key, *_decode(events, match, key))
        for dag_id, task_id, state, conf_key, events, match, key, *_ in rows
    )
    cancels = match_conditions(conditions, about, recalled.former_keys)
    if reporting := {row.dag_id for row in rows if row.reports}:
        cancels = [replace(cancel, reports=cancel.dag_id in reporting) for cancel in cancels]
    if not has_teams():
        return cancels
    hearers = recalled.delivery.hearers
    outside = outsiders({cancel.dag_id for cancel in cancels}, hearers, session=session)
    return [replace(cancel, hearers=hearers) for cancel in cancels if cancel.dag_id not in outside]


def match_conditions(
    conditions: Iterable[Condition], about: Description, former_keys: Callable[[str], list[Key]]
) -> list[Cancel]:
    """
    Decide what a delivery cancels.

    ``former_keys`` gives, for a Dag, earlier keys of the delivery's subject.
    """
    facts = about.facts
    found: dict[tuple[str, KeyNames], Targets] = {}
    holds = functools.cache(lambda pattern: pattern.matches(facts))
    for dag_id, task_id, state, conf_key, pattern, names in conditions:
        if holds(pattern):
            target = found.setdefault((dag_id, names), {}).setdefault(task_id, Target(state))
            if conf_key:
                target.conf_keys.add(conf_key)
    cancels = []
    for (dag_id, names), targets in sorted(found.items()):
        if key := Key.of(facts, names, within=True) if names else about.correlation_key:
            cancels.append(Cancel(dag_id, key, targets))
        if not names:
            cancels += [Cancel(dag_id, key, targets, is_former=True) for key in former_keys(dag_id)]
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
    about = delivery.description
    requests = requests_for(cancels, delivery.webhook, about, record.position(about), session=session)
    return [r.to_row(c.names_digest, record.retain_until) for r, c in zip(requests, cancels, strict=True)]


def request_replacement(request: Request, *, session: Session) -> None:
    """
    Store the request by which a waiting delivery cancels the runs that it replaces, at most once for a Dag.
    """
    is_its = inbound_delivery.c.id == request.position.inbound_delivery_id
    for _, about in read_records(is_its, session=session):
        request = replace(request, delivery_id=about.delivery_id, sender=sender_of(about))
    retain_until = request.created_at + timedelta(seconds=get_settings().delivery_retention)
    insert_missing(webhook_cancel_request, [request.to_row("replace", retain_until)], session=session)
    wake_schedulers(session=session)


def requests_to(dag_id: str) -> Select[Any]:
    """Select those of a Dag's requests that can reach runs which come later."""
    request = webhook_cancel_request.c
    return select(webhook_cancel_request).where(
        request.dag_id == dag_id, request.state != RequestState.FAILED, request.kind != RequestKind.REPLACED
    )

"""
What a run is about: its deliveries, their keys and places in the order, and its conf.

A run has the deliveries whose asset events it consumed, whether a schedule, a batch or a parent gave it
those. The keys are stored with the events, so a delivery has the same keys while it waits for its run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from sqlalchemy import ColumnElement, Select, bindparam, case, exists, func, select, union_all

from airflow_webhooks.core.db.statements import among, existed_at
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    dag_cancel_condition,
    inbound_event,
    inbound_event_key,
    inbound_start_outcome,
    webhook_child_run,
)
from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import CorrelationKey, Key, KeyNames, differ_in_kind

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_consumed, _event, _key = association_table.c, inbound_event.c, inbound_event_key.c
_link, _outcome = webhook_child_run.c, inbound_start_outcome.c

is_link_of_run = (
    (_link.dag_id == DagRun.dag_id) & (_link.run_id == DagRun.run_id) & existed_at(_link.linked_at)
)

RUN_COLUMNS = (DagRun.id, DagRun.dag_id, DagRun.conf, DagRun.queued_at, DagRun.created_at)
"""All that ``about_runs`` needs of a run."""


@dataclass(frozen=True)
class Origin:
    """One key of a delivery, with the delivery's place in the order of that key."""

    webhook: str
    key: Key
    position: Position
    is_of_topic: bool = False

    def is_compared_with(self, webhook: str, names: KeyNames) -> bool:
        """
        Tell whether a condition on this webhook, whose ``key=`` is ``names``, is compared with this key.
        """
        if self.is_of_topic and names:
            return self.webhook != webhook or not differ_in_kind(self.key.names, names)
        return (self.webhook, self.key.names) == (webhook, names)

    def is_about(self, webhook: str, key: Key) -> bool:
        return self.is_compared_with(webhook, key.names) and key.is_same(self.key)


@dataclass
class DeliveryKeys:
    """What one delivery is about to one Dag."""

    webhook: str
    position: Position
    correlation: Origin | None
    of_topics: dict[int, dict[str, Origin | None]] = field(default_factory=dict)
    """
    By asset event, its topic's keys by the digest of their names.

    None if the delivery lacks a key's value.
    """
    of_conditions: list[Origin] = field(default_factory=list)
    is_folded: bool = False
    """``PerKey`` put this delivery in the run of a newer delivery."""

    @property
    def id(self) -> int:
        return self.position.inbound_delivery_id

    @property
    def subject(self) -> tuple[str, str] | None:
        """A value that is equal for deliveries with the same webhook and correlation key."""
        key = self.correlation.key if self.correlation else None
        return (self.webhook, key.stable or key.text) if key else None

    @cached_property
    def origins(self) -> list[Origin]:
        of_topics = (origin for keys in self.of_topics.values() for origin in keys.values())
        found = list(filter(None, (self.correlation, *of_topics, *self.of_conditions)))
        return list(dict.fromkeys(found)) if len(found) > 1 else found

    def main(self, topic_keys: Collection[str] | None = None) -> Origin | None:
        """
        Return the key of the delivery's topic, or its correlation key if a topic without ``key=`` took it.

        :param topic_keys: The digests of the keys that the Dag's topics have today. Other keys are ignored.
        """
        by_event = [
            {names: origin for names, origin in keys.items() if topic_keys is None or names in topic_keys}
            for keys in self.of_topics.values()
        ]
        if found := {names: origin for keys in by_event for names, origin in keys.items() if origin}:
            return found[max(found)]
        return None if all(by_event) else self.correlation


@dataclass(frozen=True)
class Inherited:
    """How a child run came by its parent's deliveries."""

    clear_number: int
    """The child's ``clear_number`` at the time when its parent triggered or reset it."""
    spared_until: datetime | None
    """
    Cancels received up to this time spare the child.

    A teardown among its ancestors ran after those cancels, or somebody reran an ancestor in spite of them.
    """
    outlasting_ancestors: frozenset[str]
    """
    The ids of runs of the child's own Dag whose setup or teardown led to the child.

    Those runs may be waiting for the child even after a cancel, so the child must not wait for them.
    """


class ConfKey(NamedTuple):
    """A condition's ``correlation_key_conf``, with its webhook and its ``key=``."""

    name: str
    webhook: str
    names: KeyNames


@dataclass(frozen=True)
class About:
    """What a run is about. With deliveries alone, it stands for the run that those would get."""

    deliveries: Sequence[DeliveryKeys]
    conf: Mapping[str, Any] = field(default_factory=dict)
    queued_at: datetime | None = None
    dag_run_id: int | None = None
    inherited: Inherited | None = None
    is_partial: bool = False
    """Only the last deliveries of a large run were read, as the caller asked with ``most``."""

    @classmethod
    def by_conf(cls, run: Any) -> About:
        """What a run is about apart from its deliveries."""
        return cls(
            (), run.conf if isinstance(run.conf, dict) else {}, run.queued_at or run.created_at, run.id
        )

    @property
    def is_folded(self) -> bool:
        return any(delivery.is_folded for delivery in self.deliveries)

    @cached_property
    def origins(self) -> list[Origin]:
        """The keys by which a cancel reaches the run."""
        if not self.is_folded:
            return [origin for delivery in self.deliveries for origin in delivery.origins]
        # A run that ``PerKey`` gave several deliveries keeps only the newest origin for each key, so a cancel
        # that is older than the newest delivery spares the run. For a condition's key, such as a commit, only
        # the value in each subject's newest delivery counts: a later push replaces the earlier.
        newest: dict[object, Origin] = {}
        for delivery in self.deliveries:
            for origin in delivery.origins:
                value = origin.key.parts if origin.is_of_topic else delivery.subject
                which = origin.webhook, origin.key.names, value
                newest[which] = max(origin, newest.get(which, origin), key=lambda one: one.position)
        return list(newest.values())

    def keys_in_conf(self, declared: Iterable[ConfKey]) -> list[tuple[str, Key]]:
        """Return the keys that its conf holds where the Dag's conditions look, each with its webhook."""
        found = ((one.webhook, Key.written(self.conf.get(one.name), one.names)) for one in declared)
        return [(webhook, key) for webhook, key in found if key]

    def mentions(self, webhook: str, key: Key) -> bool:
        """
        Tell whether the run may be about a key.

        Any value in the conf counts, so the answer is good enough to make the run wait, but not to cancel it.
        """
        started_for = any(origin.is_about(webhook, key) for origin in self.origins)
        return started_for or any(map(key.is_in_conf, self.conf.values()))

    def may_wait_for(self, run_id: str) -> bool:
        return not self.inherited or run_id not in self.inherited.outlasting_ancestors


class KeyRow(NamedTuple):
    """What is read of a row of ``inbound_event_key``."""

    names_digest: str
    is_of_topic: bool
    custom_key: Any
    happened_at: datetime


def names_digest_for_children(names: KeyNames) -> str:
    """Return the ``names_digest`` of a key that holds only for the Dag's child runs, not for its own run."""
    return digest("child", names)


def keys_of_delivery(
    webhook: str,
    position: Position,
    correlation_key: Key | None,
    rows_by_event: Mapping[int, Iterable[KeyRow]],
    *,
    is_inherited: bool = False,
) -> DeliveryKeys:
    """
    Build a delivery's keys from its rows of ``inbound_event_key``.

    A dry run passes rows that are not stored.
    """
    correlation = Origin(webhook, correlation_key, position) if correlation_key else None
    found = DeliveryKeys(webhook, position, correlation)
    for event_id, rows in rows_by_event.items():
        of_topic = found.of_topics[event_id] = {}
        for row in sorted(rows, key=lambda row: not row.is_of_topic):
            key = row.custom_key and Key.from_json(row.custom_key)
            under_key = position._replace(happened_at=row.happened_at)
            origin = Origin(webhook, key, under_key, row.is_of_topic) if key else None
            if row.is_of_topic:
                of_topic[row.names_digest] = origin
            elif not origin:
                continue
            # A Dag's own run for an event and its child runs share the rows of the Dag's conditions.
            elif is_inherited:
                if all(its and not its.is_compared_with(webhook, key.names) for its in of_topic.values()):
                    found.of_conditions.append(origin)
            elif row.names_digest != names_digest_for_children(key.names):
                found.of_conditions.append(origin)
    return found


_KEY_COLUMNS = (_key.names_digest, _key.is_of_topic, _key.custom_key, _key.happened_at.label("under_key_at"))
_is_key_of_event = _key.asset_event_id == _event.asset_event_id
_root_dag_id = func.coalesce(_link.root_dag_id, DagRun.dag_id)
_is_folded = exists().where(
    _outcome.inbound_delivery_id == _event.inbound_delivery_id,
    _outcome.dag_id == _root_dag_id,
    _outcome.outcome == StartOutcome.FOLDED,
)
_OF_RUNS = (
    select(_consumed.dag_run_id, inbound_event, *_KEY_COLUMNS, _is_folded.label("is_folded"))
    .add_columns(_link.clear_number, _link.spared_until, _link.outlasting_ancestors)
    .join_from(association_table, inbound_event, _event.asset_event_id == _consumed.event_id)
    .join(DagRun, DagRun.id == _consumed.dag_run_id)
    .outerjoin(webhook_child_run, is_link_of_run & _link.root_dag_id.is_not(None))
    .outerjoin(
        inbound_event_key,
        _is_key_of_event
        & _key.dag_id.in_([DagRun.dag_id, _link.root_dag_id])  # For the index.
        # A child has the keys of the topic that started its first parent, and of its own Dag's conditions.
        & (_key.dag_id == case((_key.is_of_topic, _root_dag_id), else_=DagRun.dag_id)),
    )
    .where(_consumed.dag_run_id.in_(bindparam("run_ids")))
)


def with_keys(query: Select[Any], dag_id: str) -> Select[Any]:
    """To a query that has ``inbound_event``'s columns, add what ``deliveries_in`` needs besides."""
    of_dag = _is_key_of_event & (_key.dag_id == dag_id)
    return query.add_columns(*_KEY_COLUMNS).outerjoin(inbound_event_key, of_dag)


def _rows_of_runs(run_ids: list[int], most: int | None, session: Session) -> tuple[list[Any], set[int]]:
    """Return the runs' events with their keys, and the ids of the runs that had more than ``most`` events."""
    execute, limit = session.connection().execute, most and most * len(run_ids)
    rows = list(execute(_OF_RUNS.limit(limit) if limit else _OF_RUNS, {"run_ids": run_ids}))
    if len(rows) != limit:
        return rows, set()
    events = select(_consumed.event_id).where(_consumed.dag_run_id == DagRun.id)
    left_out = events.order_by(_consumed.event_id.desc()).limit(1).offset(most).scalar_subquery()
    of_runs = execute(select(DagRun.id, left_out).where(DagRun.id.in_(run_ids)))
    large = {run_id: event_id for run_id, event_id in of_runs if event_id}
    rows = list(execute(_OF_RUNS, {"run_ids": [run_id for run_id in run_ids if run_id not in large]}))
    for run_id, event_id in large.items():
        rows += execute(_OF_RUNS.where(_consumed.event_id > event_id), {"run_ids": [run_id]})
    return rows, set(large)


def about_runs(runs: Collection[Any], *, most: int | None = None, session: Session) -> dict[int, About]:
    """
    Return what runs are about, by their ids. Each is a ``DagRun``, or a row of ``RUN_COLUMNS``.

    :param most: Read at most this many of each run's events, the last ones.
    """
    rows_by_run = defaultdict(list)
    all_rows, partial = _rows_of_runs([run.id for run in runs], most, session) if runs else ([], set())
    for row in all_rows:
        rows_by_run[row.dag_run_id].append(row)
    found = {}
    for run in runs:
        rows = rows_by_run[run.id]
        inherited = _inherited(rows[0], run.dag_id) if rows else None
        deliveries = deliveries_in(rows, is_inherited=bool(inherited))
        for row in rows:
            deliveries[row.inbound_delivery_id].is_folded = bool(row.is_folded)
        found[run.id] = replace(
            About.by_conf(run),
            deliveries=[*deliveries.values()],
            inherited=inherited,
            is_partial=run.id in partial,
        )
    return found


def about_run(run: Any, *, session: Session) -> About:
    return about_runs([run], session=session)[run.id]


def about_events(dag_id: str, event_ids: Collection[int], *, session: Session) -> dict[int, DeliveryKeys]:
    """Return what a run of the Dag would be about if it consumed these events, by delivery."""
    query = select(inbound_event).where(among(_event.asset_event_id, list(event_ids), session=session))
    return deliveries_in(session.connection().execute(with_keys(query, dag_id))) if event_ids else {}


def deliveries_in(rows: Iterable[Any], *, is_inherited: bool = False) -> dict[int, DeliveryKeys]:
    firsts: dict[int, Any] = {}
    key_rows: dict[int, dict[int, list[KeyRow]]] = defaultdict(dict)
    for row in rows:
        delivery_id = row.inbound_delivery_id
        firsts.setdefault(delivery_id, row)
        of_event = key_rows[delivery_id].setdefault(row.asset_event_id, [])
        if row.names_digest:
            of_event.append(KeyRow(row.names_digest, row.is_of_topic, row.custom_key, row.under_key_at))
    return {
        delivery_id: keys_of_delivery(
            row.webhook,
            Position.from_row(row),
            None if row.correlation_key is None else CorrelationKey(row.correlation_key, 0, row.stable_key),
            key_rows[delivery_id],
            is_inherited=is_inherited,
        )
        for delivery_id, row in sorted(firsts.items())
    }


def _inherited(row: Any, dag_id: str) -> Inherited | None:
    if row.clear_number is None:
        return None
    ancestors = frozenset(run_id for of_dag, run_id in row.outlasting_ancestors or () if of_dag == dag_id)
    return Inherited(row.clear_number, row.spared_until, ancestors)


def conf_keys(*where: ColumnElement[bool], session: Session) -> dict[str, set[ConfKey]]:
    """Return, by Dag, where its conditions look for a key in a run's conf. ``where`` picks conditions."""
    condition, found = dag_cancel_condition.c, defaultdict(set)
    query = select(condition.dag_id, condition.correlation_key_conf, condition.webhook, condition["key"])
    for dag_id, name, webhook, names in session.execute(
        query.where(condition.correlation_key_conf > "", *where)
    ):
        found[dag_id].add(ConfKey(name, webhook, tuple(names or ())))
    return found


def has_digest_among(columns: Any, digests: Collection[str], *, session: Session) -> ColumnElement[bool]:
    """Find the rows of a table with ``Key.columns`` that may be about a key with one of these ``digests``."""
    listed = sorted(set(digests))
    by_name = among(columns.key_digest, listed, session=session)
    return by_name | among(columns.stable_digest, listed, session=session)


_digests: Any = bindparam("digests", expanding=True)
_alike = inbound_event_key.alias("alike").c
# Each Dag has a row of its own for an event's key, and one of them is enough to find the event.
_first_dag_id = select(func.min(_alike.dag_id)).where(
    _alike.asset_event_id == _key.asset_event_id, _alike.key_digest == _key.key_digest
)


def _near(column: Any) -> Select[Any]:
    return select(column.table.c.asset_event_id, column.label("digest")).where(column.in_(_digests))


EVENTS_NEAR = union_all(
    _near(_event.key_digest),
    _near(_event.stable_digest),
    _near(_key.key_digest).where(_key.dag_id == _first_dag_id.scalar_subquery()),
).subquery("near")
"""
The events that may be about keys with these ``digests``, each with the digest that found it.

These are only candidates. What they are about is for ``about_runs`` and ``about_events`` to say.
"""

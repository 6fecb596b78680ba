"""Reading what the rules go by: the queued deliveries and their keys, their cancels, and the keys' runs."""

from __future__ import annotations

import itertools
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from airflow.models.asset import AssetEvent, AssetModel
from airflow.models.dagrun import DagRun
from sqlalchemy import Select, exists, func, select

from airflow_webhooks.core.cancels.matching import RUNS_NEAR
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.waiting import RunCancels
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    NOT_SHELVED,
    dag_cancel_condition,
    dag_topic,
    inbound_delivery,
    inbound_event,
    inbound_event_queue,
    inbound_key_queue,
    inbound_started_set,
    webhook_child_run,
    webhook_returned_event,
)
from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.per_key.rules import ActiveRun, KeyState, Sent, StartedSet, Waiting
from airflow_webhooks.core.runs.about import (
    EVENTS_NEAR,
    RUN_COLUMNS,
    About,
    ConfKey,
    DeliveryKeys,
    Origin,
    about_runs,
    conf_keys,
    deliveries_in,
    has_digest_among,
    with_keys,
)
from airflow_webhooks.core.runs.work import runs_at_work
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.runs import is_consumed, is_no_child
from airflow_webhooks.core.starts.subscribers import assets_of_dag, subscribers_of_asset
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import CorrelationKey, Key
from airflow_webhooks.shared.per_key import AssetId

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.per_key import WebhookRuns

LOOK_AHEAD = 1000
"""
A long queue is read only as far as the next run's deliveries and this many more, and ordered among those.
"""
_SHOWN_OF_SET = 100
"""A set's deliveries share their key, so this many of its run's events say what the run is about."""

_queue, _keys, _event = inbound_event_queue.c, inbound_key_queue.c, inbound_event.c
_record, _returned, _set = inbound_delivery.c, webhook_returned_event.c, inbound_started_set.c
_has_returned_events = exists().where(_returned.dag_id == DagRun.dag_id, _returned.run_id == DagRun.run_id)
_T = TypeVar("_T")


@dataclass
class KeyQueue:
    """A row of ``inbound_key_queue``."""

    id: str
    webhook: str
    key: Key | None
    """None for a delivery without a key, which has a queue to itself."""
    newest_started: dict[str, Position] = field(default_factory=dict)
    started_at: datetime | None = None
    since: datetime | None = None
    deliveries: int = 0
    awaiting: str | None = None
    due_at: datetime | None = None
    behind_run: int | None = None
    turn: int | None = None
    behind_dag: str | None = None
    lacking: list[str] | None = None
    last_at: datetime | None = None
    lost: int = 0
    filling: dict[str, Any] | None = None

    @classmethod
    def from_row(cls, row: Any) -> KeyQueue:
        newest = {webhook: Position.from_json(place) for webhook, place in row.newest_started.items()}
        state = {name: getattr(row, name) for name in _STATE}
        return cls(row.id, row.webhook, Key.from_row(row) if row.key_digest else None, newest, **state)

    def to_row(self) -> dict[str, Any]:
        no_key: dict[str, Any] = dict.fromkeys(CorrelationKey("").to_row()) | {"caseless_prefix": 0}
        row = self.key.to_row() if self.key else no_key
        row["newest_started"] = {webhook: place.to_json() for webhook, place in self.newest_started.items()}
        return row | {name: getattr(self, name) for name in ("webhook", *_STATE)}

    def is_about(self, other: Origin | KeyQueue) -> bool:
        if not self.key or not other.key:
            return False
        return bool(self.key.names or self.webhook == other.webhook) and self.key.is_same(other.key)

    def note_start(self, webhook: str, position: Position, at: datetime) -> None:
        self.newest_started[webhook] = max(position, self.newest_started.get(webhook, position))
        self.started_at = max(at, self.started_at or at)


_RECALLED_RUNS = 20
_STATE: tuple[str, ...] = ("started_at", "since", "deliveries", "awaiting", "due_at", "behind_run", "turn")
_STATE += ("behind_dag", "lacking", "last_at", "lost", "filling")


def _digests(key: Key | None) -> list[str]:
    return key.digests if key else []


class ByKey(Generic[_T]):
    """Finds the things whose keys may be the same as another."""

    def __init__(self, things: Iterable[tuple[Key | None, _T]] = ()) -> None:
        self._things: dict[str, list[_T]] = defaultdict(list)
        for key, thing in things:
            self.add(key, thing)

    def add(self, key: Key | None, thing: _T) -> None:
        for key_digest in _digests(key):
            self._things[key_digest].append(thing)

    def __bool__(self) -> bool:
        return bool(self._things)

    def near(self, key: Key | None) -> Iterator[_T]:
        return (thing for key_digest in _digests(key) for thing in self._things.get(key_digest, ()))


@dataclass
class Queued:
    """A delivery in the Dag's queue."""

    keys: DeliveryKeys
    about: Origin | None
    """The key that ``PerKey`` goes by."""
    assets: frozenset[AssetId]
    arrived_at: datetime
    events: Sequence[Any] = ()
    is_returned: bool = False
    """The delivery has had a run, which was cancelled for another key."""
    is_marker: bool = False

    @property
    def is_shelved(self) -> bool:
        return any(event.shelf != NOT_SHELVED for event in self.events)

    def waiting(self, cancelled_by: int | None) -> Waiting:
        return Waiting(
            self.keys.webhook,
            (self.about or self.keys).position,
            self.arrived_at,
            self.assets,
            cancelled_by,
            self.is_returned,
            self.is_marker,
            self.keys.position.happened_at,
        )


def asset_ids(assets: Iterable[Any]) -> frozenset[AssetId]:
    return frozenset(id_ for asset in assets for id_ in (("name", asset.name), ("uri", asset.uri)))


class Filing(NamedTuple):
    queues: dict[int, KeyQueue]
    """By delivery."""
    created: dict[str, KeyQueue]
    """The queues that have no row yet, by their ids."""


@dataclass
class Reading:
    queue: KeyQueue
    state: KeyState
    deliveries: dict[int, Queued]
    useless: list[Any]
    """Events that have had a run, are deleted, or are of a topic that the Dag has dropped."""
    unread: bool
    """More deliveries wait than were read, besides those on shelves."""


def _waits_with(queue: KeyQueue, deliveries: Collection[Queued], webhook: str, key: Key) -> bool:
    """Tell whether a key from a run's conf is a queue's own, or a correlation key of its deliveries."""
    # The queue's key knows where letter case counts.
    own = (replace(one.about, key=queue.key) for one in deliveries if one.about and queue.key)
    origins = itertools.chain(own, (one.keys.correlation for one in deliveries))
    return any(origin and origin.is_about(webhook, key) for origin in origins)


class KeyReader:
    """Reads for one Dag, within one transaction."""

    def __init__(self, dag_id: str, runs: WebhookRuns, session: Session) -> None:
        self.dag_id, self.runs, self.session = dag_id, runs, session
        self._subscribed: dict[int | None, bool] = {None: False}

    def _rows(self, query: Select[Any]) -> Sequence[Any]:
        return self.session.connection().execute(query).all()

    def _among(self, column: Any, values: Iterable[Any]) -> Any:
        return among(column, list(set(values)), session=self.session)

    @cached_property
    def topic_keys(self) -> set[str]:
        """The digests of the keys that the Dag's topics have today. An event can also have former keys."""
        filters = read_filters(dag_topic.c.dag_id == self.dag_id, session=self.session)
        return {digest(way.key) for ways in filters.values() for way in ways if way.key}

    def _is_subscribed(self, asset_id: int | None) -> bool:
        if asset_id is not None and asset_id not in self._subscribed:
            subscribers = subscribers_of_asset(asset_id, session=self.session)
            self._subscribed[asset_id] = any(s.dag_id == self.dag_id for s in subscribers)
        return self._subscribed[asset_id]

    def key_queues(self, *where: Any, order_by: Any = None, limit: int | None = None) -> list[KeyQueue]:
        query = select(inbound_key_queue).where(_keys.dag_id == self.dag_id, *where)
        if order_by is None:
            return list(map(KeyQueue.from_row, self._rows(query.limit(limit))))
        rows = execute_sorted(query.order_by(order_by).limit(limit), _keys.id, session=self.session)
        return list(map(KeyQueue.from_row, rows))

    def queues_near(self, keys: Collection[Key]) -> ByKey[KeyQueue]:
        is_near = has_digest_among(_keys, [one for key in keys for one in key.digests], session=self.session)
        # Without the Dag in the query, the database can only start from the keys.
        rows = self._rows(select(inbound_key_queue).where(is_near)) if keys else ()
        queues = (KeyQueue.from_row(row) for row in rows if row.dag_id == self.dag_id)
        return ByKey((queue.key, queue) for queue in queues)

    def deliveries(
        self, ids: Collection[int], *, to_file: bool = False
    ) -> tuple[dict[int, Queued], list[Any]]:
        """Return these queued deliveries by id, and separately the events that the Dag has no use for."""
        columns = [column for column in _event if column.name not in _queue]
        had_run = exists().where(
            _returned.dag_id == self.dag_id, _returned.asset_event_id == _queue.asset_event_id
        )
        query = (
            select(inbound_event_queue, *columns, AssetEvent.asset_id, AssetEvent.timestamp)
            .add_columns(AssetModel.name, AssetModel.uri, had_run.label("is_returned"))
            .add_columns(is_consumed(self.dag_id, _queue.asset_event_id).label("consumed"))
            .select_from(inbound_event_queue)
            .outerjoin(inbound_event, _event.asset_event_id == _queue.asset_event_id)
            .outerjoin(AssetEvent, AssetEvent.id == _event.asset_event_id)
            .outerjoin(AssetModel, AssetModel.id == AssetEvent.asset_id)
            .where(_queue.dag_id == self.dag_id, self._among(_queue.inbound_delivery_id, ids))
        )
        if to_file:
            prefix = _record.description["caseless_prefix"].as_integer()
            query = query.add_columns(prefix.label("caseless_prefix"))
            query = query.outerjoin(inbound_delivery, _record.id == _queue.inbound_delivery_id)
        wanted, useless = [], []
        events: dict[int, dict[int, Any]] = defaultdict(dict)
        for row in self._rows(with_keys(query, self.dag_id)) if ids else ():
            # A set can run twice. An event that a cancel returned from the second run was also consumed by
            # the first, and is still owed a run.
            has_had_run = row.consumed and not (row.is_returned and self.runs.per_key.marker)
            if has_had_run or not self._is_subscribed(row.asset_id):
                useless.append(row)
            else:
                wanted.append(row)
                events[row.inbound_delivery_id][row.asset_event_id] = row
        found = {}
        markers = self.markers(events) if to_file else {r.inbound_delivery_id for r in wanted if r.is_marker}
        for delivery_id, keys in deliveries_in(wanted).items():
            own, about = list(events[delivery_id].values()), keys.main(self.topic_keys)
            # Note where letter case is ignored, as one row serves every spelling of the key.
            if to_file and about and not about.key.names:
                about = replace(about, key=replace(about.key, caseless=(own[0].caseless_prefix or 0,)))
            arrived_at, is_returned = max(e.timestamp for e in own), bool(own[0].is_returned)
            found[delivery_id] = Queued(
                keys, about, asset_ids(own), arrived_at, own, is_returned, delivery_id in markers
            )
        return found, useless

    def markers(self, ids: Collection[int]) -> set[int]:
        """Return those of these records that meet ``until``."""
        if not (marker := self.runs.per_key.marker) or not ids:
            return set()
        records = read_records(self._among(_record.id, ids), session=self.session)
        return {record.id for record, about in records if marker.matches(about.facts)}

    def file(self, deliveries: Collection[Queued]) -> Filing:
        """Find or make each delivery's queue. Nothing is written."""
        known, filing = self.queues_near({d.about.key for d in deliveries if d.about}), Filing({}, {})
        restarted: dict[str, KeyQueue] = {}
        for delivery in deliveries:
            about = delivery.about
            queue = about and next((q for q in known.near(about.key) if q.is_about(about)), None)
            if not queue:
                queue = KeyQueue(uuid.uuid4().hex, delivery.keys.webhook, about.key if about else None)
                filing.created[queue.id] = queue
                known.add(queue.key, queue)
            elif about and queue.key and not queue.key.names:
                renamed = replace(about.key, stable=about.key.stable or queue.key.stable)
                if renamed != queue.key:
                    queue.key = renamed
                    known.add(renamed, queue)
            if delivery.is_returned:  # The key forgets the run that the delivery comes back from.
                queue.newest_started, queue.started_at, restarted[queue.id] = {}, None, queue
            filing.queues[delivery.keys.id] = queue
        if (
            not self.runs.per_key.marker or self.runs.per_key.min_interval
        ):  # Otherwise no rule looks at earlier starts.
            self.recall_starts(list((filing.created | restarted).values()))
        return filing

    def _runs_near(self, queues: Sequence[KeyQueue], *where: Any, most: int | None = None) -> Sequence[Any]:
        """
        Return the runs that may be about these queues' keys.

        ``most`` keeps only each key's newest runs.
        """
        if not (digests := [one for queue in queues for one in _digests(queue.key)]):
            return []
        near = RUNS_NEAR.where(DagRun.dag_id == self.dag_id, *where).correlate(None)
        if most:
            age = func.dense_rank().over(partition_by=EVENTS_NEAR.c.digest, order_by=DagRun.id.desc())
            aged = near.add_columns(age.label("age")).subquery()
            near = select(aged.c.id).where(aged.c.age <= most)
        query = select(*RUN_COLUMNS).where(DagRun.id.in_(near))
        return self.session.connection().execute(query, {"digests": digests}).all()

    def _about_keys(self, run: About, queues: ByKey[KeyQueue]) -> Iterator[tuple[KeyQueue, Origin]]:
        for delivery in run.deliveries:
            if main := delivery.main(self.topic_keys):
                yield from ((queue, main) for queue in queues.near(main.key) if queue.is_about(main))

    def _about_runs(self, runs: Collection[Any]) -> dict[int, About]:
        return about_runs(runs, most=_SHOWN_OF_SET if self.runs.takes_sets else None, session=self.session)

    def recall_starts(self, queues: Sequence[KeyQueue], *where: Any) -> None:
        """
        Note in each queue when its key's earlier runs started.

        Runs that returned deliveries are ignored.
        """
        runs = self._runs_near(queues, ~_has_returned_events, *where, most=_RECALLED_RUNS)
        about, by_key = self._about_runs(runs), ByKey((queue.key, queue) for queue in queues)
        for run in runs:
            for queue, main in self._about_keys(about[run.id], by_key):
                queue.note_start(main.webhook, main.position, run.created_at or main.position.received_at)

    @cached_property
    def _has_child_runs(self) -> bool:
        return bool(self._rows(select(webhook_child_run.c.run_id).filter_by(dag_id=self.dag_id).limit(1)))

    @cached_property
    def _conf_keys(self) -> set[ConfKey]:
        return conf_keys(dag_cancel_condition.c.dag_id == self.dag_id, session=self.session)[self.dag_id]

    def active_runs(
        self,
        queues: Sequence[KeyQueue],
        waiting: Mapping[str, Collection[Queued]],
        cancels: RunCancels | None = None,
    ) -> dict[str, dict[int, ActiveRun]]:
        """Return, for each queue of any Dag, this Dag's runs that still use its key."""
        active: dict[str, dict[int, ActiveRun]] = defaultdict(dict)
        at_work = runs_at_work(DagRun.dag_id == self.dag_id, session=self.session)
        if not at_work:
            return active
        if not self.runs.takes_sets:  # Starting from a set's key would read all of its events.
            near = {
                run.id for run in self._runs_near(queues, self._among(DagRun.id, (r.row.id for r in at_work)))
            }
            at_work = [run for run in at_work if run.row.id in near or (run.row.conf and self._conf_keys)]
        abouts = self._about_runs([run.row for run in at_work])
        by_key = ByKey((queue.key, queue) for queue in queues)
        for run in at_work:
            about = abouts[run.row.id]
            queue_ids = {queue.id for queue, _ in self._about_keys(about, by_key)}
            for webhook, key in about.keys_in_conf(self._conf_keys) if about.conf else ():
                queue_ids.update(
                    queue.id for queue in queues if _waits_with(queue, waiting[queue.id], webhook, key)
                )
            is_cancelled = (
                run.is_cancelled or run.has_ended or bool(cancels and cancels.is_about_to_end(about))
            )
            by_hand_at = run.row.queued_at if run.row.clear_number or not about.deliveries else None
            own = ActiveRun(run.row.id, run.row.run_id, is_cancelled, run.has_ended, by_hand_at, run.stopping)
            for queue_id in queue_ids:
                active[queue_id][own.id] = own
        return active

    def _delivery_ids(self, queue_ids: Sequence[str]) -> dict[str, list[int]]:
        """
        Return each queue's deliveries in the order of arrival, up to one past ``_window`` to show an
        overflow.
        """
        query = (
            select(_queue.key_queue_id, _queue.inbound_delivery_id)
            .where(self._among(_queue.key_queue_id, queue_ids), _queue.dag_id == self.dag_id)
            .where(_queue.shelf == NOT_SHELVED)
            .distinct()
            .order_by(_queue.key_queue_id, _queue.inbound_delivery_id)
        )
        rows = self._rows(query.limit(self._window and self._window + 1))
        if self._window and len(rows) > self._window and (half := len(queue_ids) // 2):
            return self._delivery_ids(queue_ids[:half]) | self._delivery_ids(queue_ids[half:])
        found: dict[str, list[int]] = {queue_id: [] for queue_id in queue_ids}
        for queue_id, delivery_id in rows:
            found[queue_id].append(delivery_id)
        return found

    @cached_property
    def _window(self) -> int | None:
        """
        How many of a key's deliveries to read.

        There is no limit if the newest wins, as the queue stays short.
        """
        if self.runs.takes_sets:
            return LOOK_AHEAD
        return None if self.runs.per_key.newest_wins else self.runs.per_key.max_deliveries + LOOK_AHEAD

    @cached_property
    def asset_ids(self) -> list[int]:
        return sorted({asset_id for (asset_id,) in self._rows(assets_of_dag(self.dag_id))})

    def _ends_of_shelves(self, queue_ids: Collection[str]) -> dict[str, set[int]]:
        """Return the first and the last delivery on each of these queues' shelves."""
        of_queue = select(_queue.inbound_delivery_id).where(
            _queue.key_queue_id == _keys.id, _queue.dag_id == self.dag_id
        )
        # With an equality for the shelf, the database may walk the primary key past the Dag's other keys.
        place = _queue.shelf, _queue.inbound_delivery_id
        ends = (
            of_queue.where(_queue.shelf.between(asset_id, asset_id))
            .order_by(*order)
            .limit(1)
            .scalar_subquery()
            for asset_id in self.asset_ids
            for order in (place, [column.desc() for column in place])
        )
        rows = self._rows(select(_keys.id, *ends).where(self._among(_keys.id, queue_ids)))
        return {queue_id: set(filter(None, ids)) for queue_id, *ids in rows}

    def _started_sets(self, waiting: Mapping[str, Mapping[int, Queued]]) -> dict[str, list[StartedSet]]:
        """Return, by queue, the sets that its deliveries may belong to."""
        found: dict[str, list[StartedSet]] = defaultdict(list)
        places = [one.keys.position for its in waiting.values() for one in its.values()]
        if not places or not self.runs.per_key.marker:
            return found
        may_matter = ~_set.has_marker | (_set.happened_at >= min(place.happened_at for place in places))
        may_matter |= _set.received_at >= min(place.received_at for place in places)
        # If a cancel gave a run's deliveries back, they wait as if that run had never started.
        is_undone = exists().where(_returned.dag_id == _set.dag_id, _returned.run_id == _set.run_id)
        query = select(inbound_started_set).where(self._among(_set.key_queue_id, waiting))
        for row in self._rows(query.where(may_matter, ~is_undone)):
            head = Sent(row.happened_at, row.received_at, row.head_id, row.webhook)
            found[row.key_queue_id].append(StartedSet(head, row.has_marker, row.size, row.started_at))
        return found

    def read(
        self,
        queues: Sequence[KeyQueue],
        coming: Mapping[str, Sequence[Queued]] | None = None,
        planned: Collection[Request] = (),
    ) -> list[Reading]:
        """
        Read each queue's state for the rules.

        A dry run adds the deliveries that are ``coming`` to each queue, and its ``planned`` requests.
        """
        if not queues:
            return []
        per_key, ids = self.runs.per_key, self._delivery_ids([queue.id for queue in queues])
        ends = self._ends_of_shelves(ids) if self.runs.takes_sets else {}
        wanted = {queue_id: [*its[: self._window], *ends.get(queue_id, ())] for queue_id, its in ids.items()}
        found, useless = self.deliveries([i for its in wanted.values() for i in its])
        waiting = {queue_id: {i: found[i] for i in its if i in found} for queue_id, its in wanted.items()}
        for queue_id, more in (coming or {}).items():
            waiting[queue_id].update({one.keys.id: one for one in more})
        # Read the requests before the runs. If a request is applied between the two reads, we then see it
        # either as pending or by what it did to the runs.
        origins = [o for its in waiting.values() for one in its.values() for o in one.keys.origins]
        cancels = RunCancels(self.dag_id, origins, planned, session=self.session)
        active: dict[str, dict[int, ActiveRun]] = {}
        if per_key.takes_turns and (busy := [queue for queue in queues if waiting[queue.id]]):
            active = self.active_runs(busy, {i: its.values() for i, its in waiting.items()}, cancels)
        if (per_key.newest_wins or per_key.min_interval) and self._has_child_runs:
            # A child starts without passing through its key's queue.
            self.recall_starts([queue for queue in queues if waiting[queue.id]], ~is_no_child)
        readings, sets = [], self._started_sets(waiting)
        for queue in queues:
            deliveries = waiting[queue.id]
            state = KeyState(
                [one.waiting(cancels.of_delivery(one.keys)) for one in deliveries.values()],
                list(active.get(queue.id, {}).values()),
                queue.newest_started,
                queue.started_at,
                queue.since,
                queue.last_at,
                sets[queue.id],
            )
            unread = bool(self._window and len(ids[queue.id]) > self._window)
            of_queue = [row for row in useless if row.key_queue_id == queue.id]
            readings.append(Reading(queue, state, deliveries, of_queue, unread))
        return readings

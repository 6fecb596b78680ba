"""
Counting deliveries toward gates: those on record as a gate registers, and each that comes while it is open.

A gate keeps a row for each delivery that it has counted. Deliveries lock the gate's wait, so they are counted
one at a time.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import msgspec
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import ColumnElement, Text, cast, delete, insert, or_, select

from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    EntryKind,
    WaitState,
    inbound_delivery,
    inbound_delivery_key,
    inbound_wait_count,
)
from airflow_webhooks.core.deliveries.index import (
    Entry,
    add_shapes,
    file_under_keys,
    in_use_since,
    remove_entries_of_waits,
)
from airflow_webhooks.core.deliveries.order import BEGINNING, Position
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.payloads import records_holding
from airflow_webhooks.core.deliveries.records import Record, read_records, update_actions
from airflow_webhooks.core.sources.questions import events_heard, hears_reports
from airflow_webhooks.core.waits.anchors import NoKeyError, anchor_gate
from airflow_webhooks.core.waits.counting import Anchor, AnchoredGate, Uncounted
from airflow_webhooks.core.waits.resuming import Claim, settle_claims
from airflow_webhooks.core.waits.rows import Wait, is_heard_by_dag_of, lock_with_tasks, note
from airflow_webhooks.core.waits.standing import Bearing, Count
from airflow_webhooks.core.waits.tallies import Tally, tally
from airflow_webhooks.core.waits.verdicts import WaitDecision, judge_task
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.match_index import Shape, gate_lookup_keys, gate_shapes
from airflow_webhooks.shared.paths import is_path

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch

_UNDER_WAY = timedelta(minutes=2)
"""The longest from a delivery's receipt to its commit, with room for clocks that differ."""
_CLOCK_ERROR = timedelta(days=1)
_OLDER_REPORTS = timedelta(days=1)
_BATCH = 10_000

_record, _key, _count = inbound_delivery.c, inbound_delivery_key.c, inbound_wait_count.c

Counts = dict[int, dict[int, Count]]
"""By wait, then by record."""


def announce_gates(gates: Collection[Gate], *, session: Session) -> None:
    """From now on, have deliveries filed under the keys that these gates will look for."""
    shapes = {
        (condition.webhook, shape)
        for gate in gates
        for _, condition in gate.conditions
        for shape in _shapes(condition)
    }
    if shapes:
        add_shapes(shapes, session=session)


def _shapes(condition: SerializedWebhookMatch) -> list[Shape]:
    return gate_shapes(events_heard(condition.pattern), condition.key)


def file_gate(wait: Wait, gate: AnchoredGate, *, session: Session) -> None:
    """Have deliveries about the gate's keys find it."""
    entry = Entry(EntryKind.WAIT, wait.dag_id, target_id=wait.id)
    file_under_keys([(entry, lookup_keys_of(gate))], session=session)


def lookup_keys_of(gate: AnchoredGate) -> set[str]:
    return {key for _, condition, anchor in gate for key in _lookup_keys(condition, anchor)}


def _lookup_keys(condition: SerializedWebhookMatch, anchor: Anchor) -> list[str]:
    shapes = _shapes(condition)
    return [key for shape in shapes for key in gate_lookup_keys(condition.webhook, shape, anchor.key)]


def read_counts(wait_ids: list[int], *, session: Session) -> Counts:
    counts: Counts = defaultdict(dict)
    query = select(inbound_wait_count).where(among(_count.wait_id, wait_ids, session=session))
    for row in session.execute(query) if wait_ids else ():
        said = (row.role and Role(row.role), tuple(row.for_values), row.webhook)
        place = Position.from_row(row), row.is_placed
        bearing = (
            Bearing(denies=not row.role) if row.bearing is None else msgspec.convert(row.bearing, Bearing)
        )
        counts[row.wait_id][row.inbound_delivery_id] = Count(*said, *place, bearing)
    return counts


def read_tally(wait: Wait, gate: AnchoredGate, *, session: Session) -> Tally:
    return tally(gate.gate, read_counts([wait.id], session=session)[wait.id].values())


@dataclass(frozen=True)
class Step:
    """The deliveries that are new to a gate, and where the gate stands once they are counted."""

    wait: Wait
    new: list[Count]
    tally: Tally


def _ending(wait: Wait) -> Claim:
    return Claim(wait, WaitDecision.RESUME if wait.parked_at else WaitDecision.MARK)


def _steps(offered: Mapping[Wait, list[Count]], session: Session) -> list[Step]:
    known = read_counts([wait.id for wait in offered], session=session)
    return [
        Step(wait, new, tally(wait.gate.gate, [*known[wait.id].values(), *new]))
        for wait, counts in offered.items()
        if wait.gate and (new := [c for c in counts if c.id not in known[wait.id]])
    ]


def is_in_time(wait: Wait, position: Position) -> bool:
    return position.received_at <= wait.deadline


def plan_steps(
    waits: Collection[Wait], webhook: str, about: Description, position: Position, *, session: Session
) -> list[Step]:
    """Decide, without writing, what a delivery does to open gates."""
    in_time = [wait for wait in waits if is_in_time(wait, position)]
    said = {wait: wait.gate.count(webhook, about, position) for wait in in_time if wait.gate}
    return _steps({wait: [c] for wait, c in said.items() if not isinstance(c, Uncounted)}, session)


def _write(steps: list[Step], session: Session) -> None:
    rows = [
        {"wait_id": step.wait.id, "dag_id": step.wait.dag_id, "run_id": step.wait.run_id}
        | {"role": c.role, "for_values": c.values, "webhook": c.webhook, "is_placed": c.is_placed}
        | {"bearing": msgspec.to_builtins(c.bearing)}
        | {name: value for name, value in c.position._asdict().items() if name in _count}
        for step in steps
        for c in step.new
    ]
    if rows:
        session.connection().execute(insert(inbound_wait_count), rows)


def count_delivery(
    claims: Collection[Claim], webhook: str, about: Description, record: Record, *, session: Session
) -> Record:
    """Count a delivery toward the locked gates among its claims. Return its record as it then is."""
    waits = [_renewed(c.wait, record.id, session) for c in claims if c.verdict is WaitDecision.COUNTS]
    steps = plan_steps(waits, webhook, about, record.position(about), session=session) if waits else []
    _write(steps, session)
    if not (ended := [_ending(step.wait) for step in steps if step.tally.end]):
        return record
    actions = replace(record.actions, waits=record.actions.waits + [claim.wait.to_entry() for claim in ended])
    update_actions(record, actions, has_key=True, session=session)
    settle_claims(ended, record.id, session=session)
    return replace(record, actions=actions, outcome=Outcome.RESUMED_WAIT)


def catch_up(wait: Wait, *, is_first: bool = False, session: Session) -> int | None:
    """Count what is on record toward a gate. If that ends it, return the id of the record that did."""
    if not wait.gate:
        return None
    is_outdated = wait.gate.is_outdated
    counts = (
        [] if is_outdated else _on_record(wait, None if is_first else wait.created_at - _UNDER_WAY, session)
    )
    if not is_outdated and not (counts and _steps({wait: counts}, session)):
        return None
    for locked, task_state in lock_with_tasks([wait], session=session):
        if locked.state is WaitState.REGISTERED and judge_task(locked, task_state).takes:
            current = _renewed(locked, None, session)
            _write(_steps({current: counts}, session), session)
            if current.gate and (last := read_tally(current, current.gate, session=session).last):
                # The delivery's record is not changed, as a gate does not use a delivery up.
                settle_claims([_ending(current)], last.id, session=session)
                return last.id
    return None


def _on_record(wait: Wait, scanned_until: datetime | None, session: Session) -> list[Count]:
    if not (gate := wait.gate):
        return []
    is_heard = is_heard_by_dag_of(wait, session=session)
    said = (
        gate.count(webhook, about, record.position(about))
        for webhook, record, about in history(gate, wait.deadline, scanned_until, session, is_heard)
    )
    return list({count.id: count for count in said if isinstance(count, Count)}.values())


def _renewed(wait: Wait, arriving: int | None, session: Session) -> Wait:
    """
    Bring a locked gate that an older release registered up to date, by counting all on record afresh.

    The record ``arriving`` is left out, as the caller is about to count it.
    """
    if not (old := wait.gate) or not old.is_outdated:
        return wait
    try:
        anchors = anchor_gate(old.gate, session.get_one(TaskInstance, wait.task_instance_id), session=session)
        commits = [anchor.commit if anchor else None for anchor in anchors.anchors]
    except NoKeyError:  # It goes on by the key that it had.
        commits = [None] * len(old.anchors)
    gate = AnchoredGate(
        old.gate, tuple(a and replace(a, commit=c) for a, c in zip(old.anchors, commits, strict=True))
    )
    wait = replace(wait, gate=gate)
    note(wait, gate=gate.to_json(), session=session)
    counts = [count for count in _on_record(wait, None, session) if count.id != arriving]
    session.execute(delete(inbound_wait_count).where(_count.wait_id == wait.id))
    _write(_steps({wait: counts}, session), session)
    announce_gates([gate.gate], session=session)
    remove_entries_of_waits([wait.id], session=session)
    file_gate(wait, gate, session=session)
    return wait


def history(
    gate: AnchoredGate,
    deadline: datetime,
    scanned_until: datetime | None,
    session: Session,
    *only: ColumnElement[bool],
) -> Iterator[tuple[str, Record, Description]]:
    """Yield every record that may count and meets ``only``, some of them twice."""
    searches = {
        (c.webhook, events_heard(c.pattern), c.key, anchor, _reach(gate.gate, c)): c for _, c, anchor in gate
    }
    for (webhook, events, _, anchor, reach), condition in searches.items():
        received, happened = (
            max(time - reach, BEGINNING)
            for time in (anchor.position.received_at, anchor.position.happened_at)
        )
        # A delivery that is newer than the run's own can have been received before it.
        earliest = (
            min(received, happened if anchor.sent_at else received) - _CLOCK_ERROR
            if anchor.webhook
            else received
        )
        where = [
            *only,
            _record.received_at <= deadline,
            _record.outcome != Outcome.MANUAL_CANCEL,
            or_(
                _record.received_at >= received,
                _record.happened_at >= happened,
                _record.happened_at.is_(None),
            ),
            *([_record.event.in_(events)] if events else ()),
        ]
        for of_key in _ways_to(condition, anchor, earliest, scanned_until, session):
            for record, about in read_records(of_key, *where, session=session):
                yield webhook, record, about


def _reach(gate: Gate, condition: SerializedWebhookMatch) -> timedelta:
    """
    Return how far back to read for a condition.

    Reports from before the ``lookback`` meet no condition, but can outrank a report that arrived late, or
    show that a check is under way.
    """
    return gate.lookback + (_OLDER_REPORTS if hears_reports(condition.pattern) else timedelta(0))


def _ways_to(
    condition: SerializedWebhookMatch,
    anchor: Anchor,
    earliest: datetime,
    scanned_until: datetime | None,
    session: Session,
) -> Iterator[ColumnElement[bool]]:
    """Yield filters that each suit an index, and together find the records about a key."""
    key, of_webhook = anchor.key, _record.webhook == condition.webhook
    if not key.names:
        yield of_webhook & (_record.key_digest == key.digest)
        if key.stable:
            yield of_webhook & (_record.stable_digest == key.stable_digest)
        return
    filed = (_key.lookup_key.in_(_lookup_keys(condition, anchor)), _key.received_at >= earliest)
    ids = list(session.scalars(select(_key.inbound_delivery_id).where(*filed)))
    yield from _in_batches(ids, session)
    # Deliveries are filed under a ``key=`` only from when a gate first named it. Older ones must be searched.
    shapes = _shapes(condition)
    filed_since = in_use_since(condition.webhook, shapes, session=session) + _UNDER_WAY
    if (earliest := max(earliest, scanned_until or earliest)) <= filed_since:
        unfiled = (
            of_webhook
            & _record.outcome.in_(list(Outcome))
            & _record.received_at.between(earliest, filed_since)
        )
        if events := events_heard(condition.pattern):
            unfiled &= _record.event.in_(events)
        in_payload = []
        for name, word in zip(condition.key or (), map(_word_of, key.parts), strict=True):
            if is_path(name):
                in_payload.append(word)
            else:
                unfiled &= cast(_record.event if name == "event" else _record.description, Text).icontains(
                    word
                )
        if in_payload:
            yield from _in_batches(list(records_holding(in_payload, unfiled, session=session)), session)
        else:
            yield unfiled


def _in_batches(ids: list[int], session: Session) -> Iterator[ColumnElement[bool]]:
    for start in range(0, len(ids), _BATCH):
        yield among(_record.id, ids[start : start + _BATCH], session=session)


def _word_of(part: str) -> str:
    """
    Return a piece of a key to search for in stored JSON.

    It has only letters and digits, which JSON never escapes, and at most 12, as a hash may be stored
    shortened.
    """
    return max(re.findall("[A-Za-z0-9]+", part), key=len, default="")[:12]

"""
Finding what has cancelled a delivery since it came, before a replay starts a Dag for it.

Stored requests are not enough. When a pull request was closed, the Dag may have been absent or its condition
misspelled, so it got no request. So the deliveries on record are also matched against the Dag's conditions as
they are now.
"""

from __future__ import annotations

import itertools
import sqlite3
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, and_, or_, select, true

from airflow_webhooks.core.cancels.conditions import condition_of
from airflow_webhooks.core.cancels.matching import reached_targets, ways_to_reach
from airflow_webhooks.core.cancels.requests import (
    Cancel,
    Condition,
    Request,
    Target,
    match_conditions,
    requests_for,
    requests_to,
)
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestKind,
    dag_cancel_condition,
    inbound_delivery,
    webhook_cancel_request,
)
from airflow_webhooks.core.db.teams import Team, hears
from airflow_webhooks.core.deliveries.index import may_match
from airflow_webhooks.core.deliveries.order import sender_time
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.records import Record, read_records
from airflow_webhooks.core.runs.about import About, DeliveryKeys, Origin, has_digest_among
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.statuses.echoes import is_echo_to
from airflow_webhooks.core.steering.audience import Hearing
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.matching import NO_MATCH, Facts, Gap, Pattern

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch

_record, _request, _condition = inbound_delivery.c, webhook_cancel_request.c, dag_cancel_condition.c
# This lists the outcomes rather than excluding one, so that the index on outcome and time can be used.
is_sent = _record.outcome.in_([outcome for outcome in Outcome if outcome is not Outcome.MANUAL_CANCEL])
_PAGE = 100
_UNKNOWN_KEY = ""
"""Stands for the digest of a key that cannot be read, because the delivery's payload is not stored."""


def may_hold(pattern: Pattern, facts: Facts, *, for_start: bool = False) -> bool:
    """Tell whether a pattern matches, or might if the payload were stored."""
    return all(miss.gap is Gap.PAYLOAD_NOT_STORED for miss in pattern.misses(facts, for_start=for_start))


def lacks_payload(facts: Facts, names: Sequence[str]) -> bool:
    return any(facts[name].gap is Gap.PAYLOAD_NOT_STORED for name in names)


@dataclass
class Since:
    """What has cancelled a delivery since it came. Each is a record's id."""

    cancelled_by: int | None = None
    in_doubt_for: int | None = None
    """A delivery that may cancel the run. Only its payload could tell, and that is not stored."""
    cancelled_elsewhere_by: int | None = None
    """A person's cancel that named no Dag, and found nothing to stop in this one."""
    cancelling_tasks: set[int] = field(default_factory=set)
    """Deliveries that match the ``cancel_on`` of single tasks."""


class _RecordsByKey:
    """Records' ids by the digest of a key. There can be millions, so they are kept in a temporary file."""

    def __init__(self) -> None:
        self.last_id = 0
        """Of the last record that was looked at."""
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE filed (digest, id, PRIMARY KEY (digest, id)) WITHOUT ROWID")

    def add(self, key_digest: str, record_id: int) -> None:
        self._database.execute("INSERT OR IGNORE INTO filed VALUES (?, ?)", (key_digest, record_id))

    def newest_first(self, key_digest: str) -> Iterator[int]:
        query = "SELECT id FROM filed WHERE digest = ? ORDER BY id DESC"
        return (record_id for (record_id,) in self._database.execute(query, (key_digest,)))


class LaterCancels:
    """
    Finds the cancels that came after deliveries, for one Dag.

    It is kept across a replay's transactions.
    """

    def __init__(self, dag_id: str, first_received_at: datetime) -> None:
        self._dag_id = dag_id
        # A newer delivery can have been received before the first of the deliveries to replay.
        self._earliest = first_received_at - timedelta(seconds=get_settings().delivery_retention)
        self.conditions: dict[SerializedWebhookMatch, set[str]] = {}
        """The Dag's conditions, each with the ids of the tasks that have it."""
        # No index finds records by a ``key=``, so those that match such a condition are read once and filed.
        self._filed = _RecordsByKey()

    def refresh(self, *, session: Session) -> None:
        """Call this at the start of each transaction."""
        self.hearing = Hearing(self._dag_id, session=session)
        conditions = defaultdict(set)
        in_force = _condition.dag_id == self._dag_id, _condition.task_gone_at.is_(None)
        for row in session.execute(select(dag_cancel_condition).where(*in_force)):
            conditions[condition_of(row)].add(row.task_id)
        if conditions != self.conditions:
            self.conditions, self._filed = dict(conditions), _RecordsByKey()

    def judge(self, about: Description, keys: DeliveryKeys, *, session: Session) -> Since:
        """``keys`` are those that the delivery's run would have."""
        since, run = Since(), About([keys])
        for origin, (condition, task_ids) in itertools.product(keys.origins, self.conditions.items()):
            for record, later in self._candidates(condition, about, origin, session):
                if not self.hearing.hears(condition.webhook, later, record.hearers):
                    continue
                cancels, is_certain = self._cancels(condition, later, about, origin)
                requests = requests_for(
                    cancels, condition.webhook, later, record.position(later), session=session
                )
                if not any(reached_targets(_placed(one, later, origin), run) for one in requests):
                    continue
                if is_echo_to(self._dag_id, later, session=session):
                    continue
                if not is_certain:
                    since.in_doubt_for = since.in_doubt_for or record.id
                    continue
                if WHOLE_DAG in task_ids:
                    return Since(record.id)
                since.cancelling_tasks.add(record.id)
                break
        # Stored requests would cancel the run too. They cover cancels by hand, and conditions and records
        # that are gone.
        for request in self._requests(keys.origins, session):
            if WHOLE_DAG in reached_targets(request, run):
                return Since(request.position.inbound_delivery_id)
        since.cancelled_elsewhere_by = _cancel_of_all_dags(run, self.hearing.team, session)
        return since

    def _cancels(
        self, condition: SerializedWebhookMatch, later: Description, about: Description, origin: Origin
    ) -> tuple[list[Cancel], bool]:
        """
        Return what a later delivery cancels under a condition, and False if a missing payload leaves a doubt.
        """
        names = condition.key or ()
        # A subject's deliveries also cancel under the keys that it has had before.
        is_same_subject = about.subject and later.subject and about.subject.id == later.subject.id
        former_keys = [origin.key] if is_same_subject else []
        today = Condition(self._dag_id, WHOLE_DAG, None, None, condition.pattern, names)
        if cancels := match_conditions([today], later, lambda _: former_keys):
            return cancels, True
        if not may_hold(condition.pattern, later.facts):
            return [], True
        if lacks_payload(later.facts, names):  # Then it may be about the same key.
            keys = [replace(origin.key, names=names)] if len(names) == len(origin.key.names) else []
            return [Cancel(self._dag_id, key, {WHOLE_DAG: Target(None)}) for key in keys], False
        return match_conditions([today._replace(pattern=NO_MATCH)], later, lambda _: former_keys), False

    def _requests(self, origins: Sequence[Origin], session: Session) -> Iterator[Request]:
        if not origins:
            return
        is_for_run = _request.targets["run"].as_string().is_not(None)
        query = requests_to(self._dag_id).where(or_(*ways_to_reach(origins, session=session)), is_for_run)
        for ids in _pages(query.with_only_columns(_request.id), _request.id, session):
            rows = session.execute(select(webhook_cancel_request).where(_request.id.in_(ids)))
            yield from map(Request.from_row, rows)

    def _candidates(
        self, condition: SerializedWebhookMatch, about: Description, origin: Origin, session: Session
    ) -> Iterator[tuple[Record, Description]]:
        """Yield the deliveries that may be about a key, and may match, from the last back."""
        if not origin.is_compared_with(condition.webhook, condition.key or ()):
            return
        if condition.key:
            self._file_new_records(session)
            in_doubt = itertools.islice(self._filed.newest_first(_UNKNOWN_KEY), 1)
            filed = itertools.chain(self._filed.newest_first(origin.key.digest), in_doubt)
            pages: Iterable[Sequence[int]] = ([record_id] for record_id in filed)
        else:
            pages = _pages(self._about_same(about, origin, condition, session), _record.id, session)
        for ids in pages:
            of_page = _record.id.in_(ids), _record.webhook == condition.webhook
            yield from reversed(list(read_records(*of_page, session=session)))

    def _about_same(
        self, about: Description, origin: Origin, condition: SerializedWebhookMatch, session: Session
    ) -> Any:
        own = origin.position
        of_key = has_digest_among(_record, origin.key.digests, session=session)
        if about.subject:
            subject = select(_record.subject_digest).where(_record.id == own.inbound_delivery_id)
            of_key |= _record.subject_digest == subject.correlate(None).scalar_subquery()
        is_no_older = (_record.happened_at >= own.happened_at) | _record.happened_at.is_(None)
        if own.check_mark:  # A check that ended sooner can be the newer.
            is_no_older |= true()
        return select(_record.id).where(of_key, is_no_older, _may_match(condition))

    def _file_new_records(self, session: Session) -> None:
        keyed = [condition for condition in self.conditions if condition.key]
        new = select(_record.id).where(or_(*map(_may_match, keyed)), _record.received_at >= self._earliest)
        new = new.order_by(_record.id).limit(_PAGE)
        while ids := session.scalars(new.where(_record.id > self._filed.last_id)).all():
            for record, about in read_records(_record.id.in_(ids), session=session):
                for names in {c.key for c in keyed if c.key and may_hold(c.pattern, about.facts)}:
                    if key := Key.of(about.facts, names):
                        self._filed.add(key.digest, record.id)
                    elif lacks_payload(about.facts, names):
                        self._filed.add(_UNKNOWN_KEY, record.id)
            self._filed.last_id = ids[-1]


def _placed(request: Request, later: Description, origin: Origin) -> Request:
    """
    Place a cancel that has no time after the delivery to replay, if the cancel was recorded later.

    It would have been placed there when it came, if the delivery had had an event under that ``key=`` then.
    """
    own, place = origin.position, request.position
    if not request.key.names or sender_time(later, place.received_at):
        return request
    if place.inbound_delivery_id > own.inbound_delivery_id:
        place = place._replace(happened_at=max(place.happened_at, own.happened_at))
    return replace(request, position=place)


def _cancel_of_all_dags(run: About, team: Team, session: Session) -> int | None:
    """A member of a team cancels in all the Dags of that team, and an administrator in those of any."""
    of_keys = has_digest_among(_request, [one for o in run.origins for one in o.key.digests], session=session)
    by_hand = select(webhook_cancel_request).where(of_keys, _request.kind == RequestKind.MANUAL)
    requests = map(Request.from_row, session.execute(by_hand))
    ids = {request.position.inbound_delivery_id for request in requests if reached_targets(request, run)}
    records = read_records(_record.id.in_(ids), session=session) if ids else ()
    for record, about in records:
        dags = about.attributes.get("dags")
        if dags == "all" or (dags == "team" and hears(team, record.hearers)):
            return record.id
    return None


def _may_match(condition: SerializedWebhookMatch) -> ColumnElement[bool]:
    events = condition.pattern.events
    return and_(
        _record.webhook == condition.webhook,
        is_sent,
        _record.event.in_(events) if events else true(),
        _record.terms.is_(None) | and_(true(), *may_match(condition.pattern)),
    )


def _pages(ids: Any, column: Any, session: Session) -> Iterator[Sequence[int]]:
    """
    Yield pages of ids, newest first.

    The newest usually settles the question, so the first page has just one.
    """
    query, size = ids.order_by(column.desc()), 1
    page = session.scalars(query.limit(size)).all()
    while page:
        yield page
        if len(page) < size:
            return
        size = _PAGE
        page = session.scalars(query.where(column < page[-1]).limit(size)).all()

"""
The one order of deliveries about a key, by which a cancel tells older runs from newer ones.

A delivery gets its place as it is recorded, and keeps it. So of any two deliveries, exactly one can cancel
the other's run. A sender's times are only ever compared with times from the same sender.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from sqlalchemy import Table, bindparam, select, union_all

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    webhook_cancel_request,
)
from airflow_webhooks.core.deliveries.versions import Numbered, Place, renumber
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.checks import was_created_first, with_checks_by_creation
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.keys import Key

BEGINNING = datetime(1970, 1, 2, tzinfo=UTC)
"""Older than any sender's time, and still a time that MySQL stores."""
LINKED_PUSHES = 100
"""How many of a key's newest deliveries a push is compared with."""
SEQUENCED = 20
"""How many of a key's newest deliveries a sequence number is compared with."""

_STEP = timedelta(milliseconds=1)
_CLOCK_ERROR = timedelta(days=1)
_OVERTAKING = timedelta(minutes=1)
# A push that makes or deletes a branch has zeros for one of its commits.
_NO_COMMITS = {None, *(digest("0" * length) for length in range(1, 65))}


class Position(NamedTuple):
    """
    A place in the order; smaller is older. Two checks compare as in ``shared.checks``, others as tuples.
    """

    happened_at: datetime
    """On the sender's clock."""
    tiebreak_at: datetime
    """
    The time of receipt. A push that arrived after its successor gets a time just before the successor's.
    """
    inbound_delivery_id: int
    received_at: datetime
    check_mark: str | None = None

    def __lt__(self, other: Any) -> bool:
        is_first = was_created_first(self.check_mark, other.check_mark)
        return self[:4] < other[:4] if is_first is None else is_first

    def __gt__(self, other: Any) -> bool:
        return other < self

    def __le__(self, other: Any) -> bool:
        return not other < self

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def is_before(self, other: Position, *, same_clock: bool) -> bool:
        if same_clock:
            return self < other
        return (self.received_at, self.inbound_delivery_id) < (other.received_at, other.inbound_delivery_id)

    @classmethod
    def from_row(cls, row: Any) -> Position:
        tiebreak_at = row.tiebreak_at or row.received_at
        mark = getattr(row, "check_mark", None)  # Only events and requests store it.
        return cls(row.happened_at, tiebreak_at, row.inbound_delivery_id, row.received_at, mark)

    @classmethod
    def from_json(cls, data: Any) -> Position:
        happened_at, tiebreak_at, received_at = (datetime.fromisoformat(data[n]) for n in (0, 1, 3))
        return cls(happened_at, tiebreak_at, data[2], received_at, *data[4:])

    def to_json(self) -> list[Any]:
        """This form is stored."""
        return [part.isoformat() if isinstance(part, datetime) else part for part in self if part is not None]


class _Placed(Protocol):
    @property
    def position(self) -> Position: ...


_P = TypeVar("_P", bound=_Placed)


def oldest_first(deliveries: Iterable[_P]) -> list[_P]:
    by_time = sorted(deliveries, key=lambda one: one.position[:4])
    return with_checks_by_creation(by_time, lambda one: one.position.check_mark)


class Push(NamedTuple):
    position: Position
    before: str | None
    """None in the record that stands for a misplaced push. See ``misplaced_end``."""
    after: str | None


def sender_time(about: Description, received_at: datetime) -> datetime | None:
    """
    Return the event's time plus one second, or None if there is no usable time.

    A time that is far from the receipt means that somebody has sent a saved sample, so it is ignored.
    """
    tolerance = max(timedelta(seconds=get_settings().delivery_retention), _CLOCK_ERROR)
    if about.occurred_at is None or abs(about.occurred_at - received_at) > tolerance:
        return None
    # Many senders give fractions of a second in some events only. Those events would seem newer than the
    # others of the same second, so the fraction is dropped.
    time = about.occurred_at if about.has_exact_time else about.occurred_at.replace(microsecond=0)
    return time + timedelta(seconds=1)


def revision_digests(about: Description) -> tuple[str, str] | tuple[None, None]:
    return (digest(about.revisions[0]), digest(about.revisions[1])) if about.revisions else (None, None)


def overtaken_by(revisions: tuple[str, str], known: Sequence[Push], *, since: datetime) -> Position | None:
    """Return the place of the push that follows this push, if that later push arrived first."""
    before, after = map(digest, revisions)
    child = max((push.position for push in known if push.before == after), default=None)
    if child is None:
        return None
    # A forced push can go back to a commit that an earlier push started from, and so can a branch made anew.
    previous = max((push for push in known if push.position < child), key=lambda p: p.position, default=None)
    if previous and previous.after == after:
        return None
    if parent := max((push.position for push in known if push.after == before), default=None):
        return child if parent < child else None
    is_creation, is_deletion = (not commit.strip("0") for commit in revisions)
    return child if is_creation or (child.received_at >= since and not is_deletion) else None


class Misplaced(NamedTuple):
    """A line of pushes, such as a→b→c→d, whose last push does not have the newest place."""

    last: Push
    ahead: list[Push]
    """The line's pushes that have newer places than ``last``, in the order of their places."""


def misplaced_end(arrived: Push, known: Sequence[Push]) -> Misplaced | None:
    """
    Follow the commits through the known pushes that are linked with one that has just arrived.

    Take a→b→c→d, arriving as c→d, a→b, b→c. Nothing links the first two, so a→b is placed as the newer.
    Only b→c shows that d is the end of the line.
    """
    line, commits = {arrived}, {arrived.before, arrived.after} - _NO_COMMITS
    while linked := {push for push in known if push not in line and commits & {push.before, push.after}}:
        line |= linked
        commits |= {commit for push in linked for commit in (push.before, push.after)} - _NO_COMMITS
    sent = [push for push in line if push.before]
    # Every commit but the last is the ``before`` of as many pushes as it is the ``after`` of, even with
    # forced pushes. A line that returns to its first commit has no end.
    ends = Counter(push.after for push in sent) - Counter(push.before for push in sent)
    if ends.total() != 1 or max(line).after in ends:
        return None
    last = max(push for push in sent if push.after in ends)
    return Misplaced(last, sorted(push for push in line if push > last))


def in_sequence(place: Place, sequence: int, known: Sequence[tuple[int, Place]]) -> Place:
    """Move a place just far enough to lie after the smaller sequence numbers and before the greater ones."""
    lower = max((other for number, other in known if number < sequence), default=None)
    upper = min((other for number, other in known if number > sequence), default=None)
    step = min(_STEP, (upper[1] - lower[1]) / 2) if lower and upper and lower[0] == upper[0] else _STEP
    if lower and place <= lower:
        return lower[0], lower[1] + step
    return (upper[0], upper[1] - step) if upper and place >= upper else place


def _newest_in(table: Table, *columns: Any, by: str = "key_digest") -> Any:
    of_key = (table.c[by] == bindparam(by), table.c.webhook == bindparam("webhook"))
    query = select(table.c.happened_at, *columns).where(*of_key, table.c.happened_at.is_not(None))
    return query.order_by(table.c.happened_at.desc())


def _firsts(*queries: Any) -> Any:
    return union_all(*(select(query.limit(1).subquery()) for query in queries))


# Events and requests can outlive their delivery's record, and the key's name.
_OF_KEY = [(inbound_delivery, "key_digest")] + [
    (table, by) for table in (inbound_event, webhook_cancel_request) for by in ("key_digest", "stable_digest")
]
_NEWEST = _firsts(*(_newest_in(table, by=by) for table, by in _OF_KEY))
_NEWEST_AT_RECEIPT = _firsts(
    *(
        _newest_in(table, by=by).where(table.c.received_at <= bindparam("received_at"))
        for table, by in _OF_KEY
    )
)
_NEWEST_OF_CUSTOM_KEY = _firsts(
    *(
        _newest_in(table).where(table.c.received_at <= bindparam("received_at"))
        for table in (inbound_event_key, webhook_cancel_request)
    )
)
_row = inbound_delivery.c
_PUSHES = (
    _newest_in(inbound_delivery, _row.id.label("inbound_delivery_id"), _row.tiebreak_at, _row.received_at)
    .add_columns(_row.before_digest, _row.after_digest)
    .order_by(_row.id.desc())
    .limit(LINKED_PUSHES)
)
_PUSHES_OF_SECOND = _PUSHES.where(_row.happened_at == bindparam("second"))
_SEQUENCED = (
    _newest_in(inbound_delivery, _row.tiebreak_at, _row.correlation_key, _row.description)
    .order_by(_row.id.desc())
    .limit(SEQUENCED)
)


def _placed_since(table: Table, *links: Any) -> Any:
    """The key's deliveries that were received later, and lie before a time."""
    query = _newest_in(table, _row.description).where(*links).order_by(None)
    return query.where(
        table.c.received_at > bindparam("received_at"), table.c.happened_at < bindparam("second")
    )


_SINCE = _placed_since(inbound_delivery)
_SINCE_OF_CUSTOM_KEY = union_all(
    _placed_since(webhook_cancel_request, webhook_cancel_request.c.inbound_delivery_id == _row.id),
    _placed_since(
        inbound_event_key,
        inbound_event_key.c.asset_event_id == inbound_event.c.asset_event_id,
        inbound_event.c.inbound_delivery_id == _row.id,
    ),
)


def find_position(
    webhook: str, about: Description, received_at: datetime, *, session: Session
) -> tuple[datetime, datetime]:
    """Return a new delivery's ``happened_at`` and ``tiebreak_at``."""
    second = sender_time(about, received_at)
    if (key := about.correlation_key) is None:
        return second or BEGINNING, received_at
    connection = session.connection()
    of_key = {"webhook": webhook, "key_digest": key.digest, "stable_digest": key.stable_digest}
    if about.revisions:
        known = _known_pushes(webhook, key, second, session)
        if child := overtaken_by(
            about.revisions, known, since=BEGINNING if second else received_at - _OVERTAKING
        ):
            return child.happened_at, child.tiebreak_at - timedelta(microseconds=1)
    # A delivery without a time is placed just after the newest known delivery about its key. A recovered
    # delivery goes after the newest that was known when it was missed.
    newest = _NEWEST_AT_RECEIPT.params(received_at=received_at) if about.is_recovered else _NEWEST
    place = second or max(connection.scalars(newest, of_key), default=BEGINNING), received_at
    if second and about.is_recovered:
        place = _before_untimed(second, _SINCE, of_key | {"received_at": received_at}, session), received_at
    if about.sequence is None:
        return place
    numbered = [
        Numbered(
            int(row.description["sequence"], 16),
            row.description["attributes"],
            (row.happened_at, row.tiebreak_at),
        )
        for row in execute_sorted(_SEQUENCED, _row.id, parameters=of_key, session=session)
        if row.description.get("sequence")
        and (row.correlation_key, row.description["stable_key"]) == (key.text, key.stable)
    ]
    return in_sequence(place, *renumber(Numbered(about.sequence, about.attributes, place), numbered))


def _known_pushes(webhook: str, key: Key, second: datetime | None, session: Session) -> list[Push]:
    of_key = {"webhook": webhook, "key_digest": key.digest, "second": second}
    rows = session.connection().execute(_PUSHES_OF_SECOND if second else _PUSHES, of_key)
    return [Push(Position.from_row(row), row.before_digest, row.after_digest) for row in rows]


def find_misplaced_end(
    webhook: str, about: Description, own: Position, *, session: Session
) -> Misplaced | None:
    """Tell whether a push that has just been recorded shows that an earlier arrival is the newest."""
    if not about.revisions or not about.correlation_key:
        return None
    second = sender_time(about, own.received_at)
    known = _known_pushes(webhook, about.correlation_key, second, session)
    if not second:
        known = [push for push in known if push.position.received_at >= own.received_at - _OVERTAKING]
    arrived = next((p for p in known if p.position.inbound_delivery_id == own.inbound_delivery_id), None)
    return misplaced_end(arrived, known) if arrived else None


def position_under(
    key: Key, webhook: str, about: Description, own: Position, *, session: Session
) -> Position:
    """Return a delivery's position among those of a ``key=``, whatever their correlation keys are."""
    if about.sequence is not None:  # Its sequencer has placed it better than its time does.
        return own
    of_key = {"webhook": webhook, "key_digest": key.digest, "received_at": own.received_at}
    if not (second := sender_time(about, own.received_at)):
        second = max(session.connection().scalars(_NEWEST_OF_CUSTOM_KEY, of_key), default=BEGINNING)
    elif about.is_recovered:
        second = _before_untimed(second, _SINCE_OF_CUSTOM_KEY, of_key, session)
    return own._replace(happened_at=second)


def _before_untimed(second: datetime, since: Any, of_key: dict[str, Any], session: Session) -> datetime:
    """
    Return a recovered delivery's time, moved back so that it stays before later deliveries with no time.

    Those deliveries were placed while this one was missing, so they may have been given an earlier time than
    its own.
    """
    rows = session.connection().execute(since, of_key | {"second": second})
    return min((row.happened_at for row in rows if not row.description["occurred_at"]), default=second)

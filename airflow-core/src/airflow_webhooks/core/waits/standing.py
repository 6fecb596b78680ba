"""Of the deliveries that a gate has counted, which are still true. Nothing here reads or writes."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TypeVar

import msgspec

from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.core.sources.questions import is_same_commit
from airflow_webhooks.core.sources.reports import (
    CheckReport,
    CommitReport,
    LabelReport,
    Report,
    ReviewReport,
    Stage,
)
from airflow_webhooks.shared.checks import SAME_TRIGGER
from airflow_webhooks.shared.gates import Role

_R = TypeVar("_R", bound=Report)


class Bearing(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a counted delivery bears on the others. This form is stored."""

    reports: tuple[Report, ...] = ()
    is_asked: bool = False
    """Some condition asks about the delivery's check, whatever the result."""
    denies: bool = False
    """
    ``until`` asks about the delivery and gets the wrong answer, such as a check that failed or is under way.
    """
    is_too_old: bool = False
    """
    The delivery is too old to meet a condition, and is kept only for what it says about other deliveries.
    """
    own_commit: str | None = None
    """For a review, the commit that the run is about."""
    labels_of: str | None = None
    labels: tuple[tuple[str, ...], ...] = ()
    """The delivery meets its condition as long as at least one label of each group has not been removed."""
    has_label_values: bool = False


@dataclass(frozen=True)
class Count:
    """What one delivery says to one gate."""

    role: Role | None
    """The role of the condition that the delivery meets, or None if it meets none."""
    values: tuple[str, ...]
    webhook: str
    position: Position
    is_placed: bool
    """
    False if the delivery has no time of its own.

    It then comes just after the newest one received before it.
    """
    bearing: Bearing = Bearing()  # noqa: RUF009

    @property
    def id(self) -> int:
        return self.position.inbound_delivery_id

    def report(self, kind: type[_R]) -> _R | None:
        return next((report for report in self.bearing.reports if isinstance(report, kind)), None)

    @property
    def is_of_thing(self) -> bool:
        """
        The delivery is about one check or one reviewer, so only a report about that same one outdates it.
        """
        check = self.report(CheckReport)
        return bool((check and check.thing) or self.report(ReviewReport))


class Lapse(enum.Enum):
    """Why a delivery that meets a condition does not count now."""

    SUPERSEDED = enum.auto()
    OTHER_COMMIT = enum.auto()
    LABEL_REMOVED = enum.auto()
    NAMESAKE_OPEN = enum.auto()  # Another check with the same name has not met ``until``.


def standing(counts: Sequence[Count], *, keep_approvals: bool) -> tuple[list[Count], dict[int, Lapse]]:
    """Return the counts that are still true, and by record why the others are not."""
    lapsed = _lapsed_checks(_having(CheckReport, counts)) | _lapsed_reviews(counts, keep_approvals)
    labels = _grouped(_having(LabelReport, counts), lambda count, report: (count.webhook, report.thing))
    left = []
    for count in counts:
        if count.id in lapsed:
            continue
        if kept := _with_labels_left(count, labels.get((count.webhook, count.bearing.labels_of), [])):
            left.append(kept)
        else:
            lapsed[count.id] = Lapse.LABEL_REMOVED
    return left, lapsed


def receipt(count: Count) -> tuple[datetime, int]:
    return count.position.received_at, count.id


def newest(counts: Iterable[Count]) -> Count:
    """Return the count whose delivery is last in the order."""
    of_webhook: dict[str, tuple[Position | None, Count]] = {}
    for count in sorted(counts, key=receipt):
        place, _ = of_webhook.get(count.webhook, (None, None))
        if not count.is_placed:
            of_webhook[count.webhook] = (
                place and count.position._replace(happened_at=place.happened_at),
                count,
            )
        elif place is None or place < count.position:
            of_webhook[count.webhook] = count.position, count
    # Two senders' clocks are never compared.
    return max((count for _, count in of_webhook.values()), key=receipt)


def _latest(said: Sequence[tuple[Count, _R]]) -> tuple[Count, _R]:
    """
    Return the report with the highest rank at the sender.

    Where ranks do not decide, the newest delivery wins.
    """
    if len(said) == 1:
        return said[0]
    top = max(report.rank for _, report in said)
    last = newest(count for count, report in said if report.rank in (top, ()))
    return next(pair for pair in said if pair[0] is last)


def _having(kind: type[_R], counts: Iterable[Count]) -> list[tuple[Count, _R]]:
    return [(count, report) for count in counts if (report := count.report(kind))]


def _grouped(
    said: Iterable[tuple[Count, _R]], key: Callable[[Count, _R], Hashable]
) -> dict[Hashable, list[tuple[Count, _R]]]:
    groups = defaultdict(list)
    for pair in said:
        groups[key(*pair)].append(pair)
    return groups


def _lapsed_checks(said: list[tuple[Count, CheckReport]]) -> dict[int, Lapse]:
    lapsed = dict.fromkeys((count.id for count, _ in said), Lapse.SUPERSEDED)
    things = _grouped(said, lambda count, check: (count.webhook, check.name, check.thing or count.id))
    asked = [pair for pair in map(_latest, things.values()) if pair[0].bearing.is_asked]
    for namesakes in _grouped(asked, lambda count, check: (count.webhook, check.name, count.values)).values():
        current = _current_attempts(namesakes)
        is_open = any(count.bearing.denies for count, _ in current)
        for count, _ in current:
            if is_open and count.role is Role.UNTIL:
                lapsed[count.id] = Lapse.NAMESAKE_OPEN
            else:
                del lapsed[count.id]
    return lapsed


def _current_attempts(namesakes: list[tuple[Count, CheckReport]]) -> list[tuple[Count, CheckReport]]:
    """
    Of the checks with one name, return those on the newest commit, except stopped ones that were restarted.
    """
    last = newest(count for count, _ in namesakes)
    if not last.is_of_thing:
        return [pair for pair in namesakes if pair[0] is last]
    known = [(count, check) for count, check in namesakes if check.thing]
    last_set_off = max(check.created_at or 0 for _, check in known)
    _, successor = _latest([pair for pair in known if (pair[1].created_at or 0) == last_set_off])
    return [
        (count, check)
        for count, check in known
        if check.commit == successor.commit
        and not (check.stage is Stage.STOPPED and _follows(successor, check))
    ]


def _follows(later: CheckReport, earlier: CheckReport) -> bool:
    if later.created_at and earlier.created_at:
        return later.created_at - earlier.created_at > SAME_TRIGGER
    return later.rank > earlier.rank


def _lapsed_reviews(counts: Sequence[Count], keep_approvals: bool) -> dict[int, Lapse]:
    said = _having(ReviewReport, counts)
    pulls = _grouped(_having(CommitReport, counts), lambda count, head: (count.webhook, head.thing))
    heads = {pull: _latest(commits)[1].commit for pull, commits in pulls.items()}

    def is_of_other_commit(count: Count, review: ReviewReport) -> bool:
        wanted = count.bearing.own_commit or heads.get((count.webhook, review.thing[0]))
        return bool(review.approves and wanted and not is_same_commit(review.approves, wanted))

    others = set() if keep_approvals else {pair[0].id for pair in said if is_of_other_commit(*pair)}
    # A reviewer who approves another commit thereby ends their request for changes, but does not take back
    # their approval of this commit.
    of_commit = [pair for pair in said if pair[0].id not in others]
    current = {count.id for count, _ in _current_reviews(said)}
    current |= {count.id for count, review in _current_reviews(of_commit) if review.approves}
    lapsed = {count.id: Lapse.SUPERSEDED for count, _ in said if count.id not in current}
    return lapsed | {c.id: Lapse.OTHER_COMMIT for c, _ in said if c.id in others and c.role is Role.UNTIL}


def _current_reviews(said: list[tuple[Count, ReviewReport]]) -> list[tuple[Count, ReviewReport]]:
    withdrawing = _grouped(said, lambda count, review: (count.webhook, review.withdraws))
    current = []
    for of_thing in _grouped(said, lambda count, review: (count.webhook, review.thing)).values():
        count, review = _latest(of_thing)
        starts = (review.thing[:length] for length in range(1, len(review.thing) + 1))
        rivals = [pair for start in starts for pair in withdrawing.get((count.webhook, start), ())]
        if _latest([(count, review), *rivals])[0] is count:
            current.append((count, review))
    return current


def _with_labels_left(count: Count, changes: list[tuple[Count, LabelReport]]) -> Count | None:
    def is_left(label: str) -> bool:
        said = [pair for pair in changes if pair[1].has(label) is not None]
        return not said or bool(_latest(said)[1].has(label))

    if not all(any(map(is_left, group)) for group in count.bearing.labels):
        return None
    if not (count.bearing.has_label_values and count.values):
        return count
    values = tuple(filter(is_left, count.values))
    return replace(count, values=values) if values else None

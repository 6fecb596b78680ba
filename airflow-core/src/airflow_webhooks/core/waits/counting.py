"""Which deliveries count toward a gate, and what each says to it. Nothing here reads or writes."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from airflow_webhooks.core.deliveries.order import Position, sender_time
from airflow_webhooks.core.sources import questions
from airflow_webhooks.core.sources.host_reports import reports_of, thing_of
from airflow_webhooks.core.sources.reports import (
    CheckReport,
    CommitReport,
    LabelReport,
    Report,
    ReviewReport,
    Stage,
)
from airflow_webhooks.core.waits.standing import Bearing, Count
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.matching import Found
from airflow_webhooks.shared.predicates import Not

if TYPE_CHECKING:
    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch
    from airflow_webhooks.shared.matching import Facts, Pattern


@dataclass(frozen=True)
class Anchor:
    """The key that one condition of a gate goes by in a run, and the place from which deliveries count."""

    key: Key
    position: Position
    webhook: str | None = None
    """The webhook of the run's delivery. None if the gate counts from the run's queueing."""
    sent_at: datetime | None = None
    commit: str | None = None
    """The commit of the run's delivery. Approvals of any other commit do not count."""

    @classmethod
    def in_conf(
        cls, condition: SerializedWebhookMatch, conf: Mapping[str, Any], queued_at: datetime
    ) -> Anchor | None:
        key = Key.written(conf.get(condition.correlation_key_conf or ""), condition.key or ())
        return cls.from_queueing(key, queued_at) if key else None

    @classmethod
    def from_queueing(cls, key: Key, queued_at: datetime, commit: str | None = None) -> Anchor:
        return cls(key, Position(queued_at, queued_at, 0, queued_at), commit=commit)

    @classmethod
    def from_json(cls, data: Any) -> Anchor:
        key = Key.from_json(data["key"])
        sent_at = data["sent_at"] and datetime.fromisoformat(data["sent_at"])
        return cls(key, Position.from_json(data["position"]), data["webhook"], sent_at, data.get("commit"))

    def to_json(self) -> dict[str, Any]:
        """This form is stored, so changing it takes a migration."""
        return {
            "key": self.key.to_json(),
            "position": self.position.to_json(),
            "webhook": self.webhook,
            "sent_at": self.sent_at and self.sent_at.isoformat(),
            "commit": self.commit,
        }

    def reaches(
        self, webhook: str, position: Position, sent_at: datetime | None, lookback: timedelta
    ) -> bool:
        """Tell whether a delivery about the key is new enough."""
        if position.inbound_delivery_id == self.position.inbound_delivery_id:
            return bool(lookback)
        age = self.position.received_at - position.received_at
        same_clock = self.webhook == webhook
        if same_clock and self.sent_at and sent_at:
            age = self.sent_at - sent_at
        # A delivery without a time was placed among those with its correlation key. That place says nothing
        # under a ``key=``, so receipt decides.
        elif self.key.names:
            same_clock = False
        return self.position.is_before(position, same_clock=same_clock) or (
            bool(lookback) and age <= lookback
        )


class Uncounted(enum.StrEnum):
    """Why a delivery does not count toward a gate, from the widest miss to the nearest."""

    ANOTHER_KEY = "another_key"
    MISMATCH = "mismatch"
    NO_VALUE = "no_value"  # It meets ``until``, and lacks the name of ``for_each``.
    TOO_OLD = "too_old"


class _Heard(NamedTuple):
    """What a delivery says to one condition, whatever its age."""

    role: Role
    pattern: Pattern
    anchor: Anchor
    meets: bool
    is_asked: bool
    """
    The condition asks about this, whatever the answer: say, it wants ``lint`` to pass, and ``lint`` failed.
    """
    reports: list[Report]
    """The delivery's reports that can confirm or outdate deliveries which meet the condition."""


@dataclass(frozen=True)
class AnchoredGate:
    """A gate in one run. A condition without an anchor takes nothing."""

    gate: Gate
    anchors: tuple[Anchor | None, ...]
    is_outdated: bool = False
    """An older release registered the gate, before deliveries had reports. It must count them afresh."""

    @classmethod
    def from_json(cls, data: Any) -> AnchoredGate:
        anchors = tuple(a and Anchor.from_json(a) for a in data["anchors"])
        return cls(
            Gate.from_json(data["gate"]), anchors, any(a and "commit" not in a for a in data["anchors"])
        )

    def to_json(self) -> dict[str, Any]:
        return {"gate": self.gate.to_json(), "anchors": [a and a.to_json() for a in self.anchors]}

    def __iter__(self) -> Iterator[tuple[Role, SerializedWebhookMatch, Anchor]]:
        for (role, condition), anchor in zip(self.gate.conditions, self.anchors, strict=True):
            if anchor:
                yield role, condition, anchor

    def about(self, webhook: str, about: Description) -> list[tuple[Role, SerializedWebhookMatch, Anchor]]:
        """Return the conditions under which a delivery is about the run's key."""
        return [
            (role, condition, anchor)
            for role, condition, anchor in self
            if condition.webhook == webhook
            and (
                key := Key.of(about.facts, condition.key, within=True)
                if condition.key
                else about.correlation_key
            )
            and key.is_same(anchor.key)
        ]

    def _heard(self, webhook: str, about: Description) -> list[_Heard] | Uncounted:
        if not (conditions := self.about(webhook, about)):
            return Uncounted.ANOTHER_KEY
        reports, for_each = reports_of(about), self.gate.for_each
        heard = [
            _hear(self.gate, role, c.pattern, anchor, about.facts, reports) for role, c, anchor in conditions
        ]
        if for_each and not _values(self.gate, about.facts, reports, None):
            is_met = any(one.meets for one in heard)
            heard = [h._replace(meets=False, is_asked=False) if h.role is Role.UNTIL else h for h in heard]
            if is_met and not any(one.meets or one.reports for one in heard):
                return Uncounted.NO_VALUE
        # A delivery that misses the condition and has no report matters only if it takes back a value of
        # ``for_each``.
        return [
            one
            for one in heard
            if one.meets or one.reports or (for_each and one.is_asked and one.role is Role.UNTIL)
        ] or Uncounted.MISMATCH

    def may_count(self, webhook: str, about: Description) -> bool:
        """Tell whether a delivery may count, as far as is known before it has its place in the order."""
        return not isinstance(self._heard(webhook, about), Uncounted)

    def count(self, webhook: str, about: Description, position: Position) -> Count | Uncounted:
        if isinstance(heard := self._heard(webhook, about), Uncounted):
            return heard
        # Drop the check's mark from the position and compare by time alone. A check that was created before
        # the run's own check can still end after it.
        position, sent_at = Position(*position[:4]), sender_time(about, position.received_at)
        in_time = [one for one in heard if one.anchor.reaches(webhook, position, sent_at, self.gate.lookback)]
        # Keep even the reports of a delivery that is too old. Such a report can outrank one that arrived
        # late, or show that a check is still under way.
        reports = tuple(dict.fromkeys(report for one in heard for report in one.reports))
        if not in_time and not reports:
            return Uncounted.TOO_OLD
        met = next((one for one in in_time if one.meets), None)
        is_under_way = any(isinstance(r, CheckReport) and r.stage is Stage.UNDER_WAY for r in reports)
        answers = [one for one in (heard if is_under_way else in_time) if one.role is Role.UNTIL]
        bearing = Bearing(
            reports=reports,
            is_asked=any(one.is_asked for one in heard),
            denies=any(one.is_asked for one in answers) and not any(one.meets for one in answers),
            is_too_old=not in_time,
            own_commit=heard[0].anchor.commit if any(isinstance(r, ReviewReport) for r in reports) else None,
        )
        if met and _tests_labels(self.gate, met.pattern) and not _asks_for_withdrawal(met.pattern, reports):
            bearing = msgspec.structs.replace(
                bearing,
                labels_of=thing_of(about),
                labels=_labels_met(met.pattern, about.facts),
                has_label_values=bool(self.gate.for_each and self.gate.for_each.name in questions.LABELS),
            )
        has_own_order = any(c.key for _, c, _ in self if c.webhook == webhook)
        values = _values(self.gate, about.facts, reports, met.pattern if met else None)
        if met and met.role is Role.UNTIL and self.gate.for_each and not values:  # It removed the last label.
            met = None
        return Count(
            met.role if met else None, values, webhook, position, bool(sent_at) or not has_own_order, bearing
        )


def _hear(
    gate: Gate, role: Role, pattern: Pattern, anchor: Anchor, facts: Facts, reports: tuple[Report, ...]
) -> _Heard:
    events = questions.events_heard(pattern)
    if events is not None and facts.event not in events:
        return _Heard(role, pattern, anchor, meets=False, is_asked=False, reports=[])
    misses = pattern.misses(facts)
    meets, is_asked = not misses, all(questions.is_other_answer(miss, facts) for miss in misses)
    bearing: list[Report] = []
    for report in reports:
        match report:
            case CheckReport(thing=None):
                bears = is_asked
            case CheckReport():
                is_asked = all(questions.is_other_result(miss, facts.event) for miss in misses)
                meets &= not report.withdrawn_by or _asks_for_withdrawal(pattern, reports)
                bears = is_asked or questions.may_ask_of_check(pattern, misses)
            case ReviewReport():
                bears = questions.asks_of_reviews(pattern)
                is_asked &= meets or not bears  # A review takes back only what its own report says.
            case CommitReport():
                is_known = anchor.commit is not None or gate.keep_approvals
                bears = role is Role.UNTIL and not is_known and questions.asks_of_reviews(pattern)
            case LabelReport():
                bears = _tests_labels(gate, pattern)
        bearing += [report] if bears else []
    return _Heard(role, pattern, anchor, meets, is_asked, bearing)


def _asks_for_withdrawal(pattern: Pattern, reports: tuple[Report, ...]) -> bool:
    """
    Tell whether a condition waits for the very withdrawal of a result or label.

    A delivery that withdraws a result or label still shows it, and must meet no other condition by that.
    """
    marks = (r.withdrawn_by for r in reports if isinstance(r, CheckReport | LabelReport) and r.withdrawn_by)
    return any(value in dict(pattern.match).get(name, ()) for name, value in marks)


def _tests_labels(gate: Gate, pattern: Pattern) -> bool:
    return not questions.LABELS.isdisjoint([*dict(pattern.match), gate.for_each and gate.for_each.name])


def _labels_met(pattern: Pattern, facts: Facts) -> tuple[tuple[str, ...], ...]:
    """Return, for each test that needs a label, the labels that meet it."""
    return tuple(
        tuple(label for label in facts[name].values if any(map(Found(name, [label], True).meets, wanted)))
        for name, wanted in pattern.match
        if name in questions.LABELS and not any(isinstance(value, Not) for value in wanted)
    )


def _values(gate: Gate, facts: Facts, reports: tuple[Report, ...], met: Pattern | None) -> tuple[str, ...]:
    if not (for_each := gate.for_each):
        return ()
    found = facts[for_each.name]
    if for_each.name in questions.LABELS and (not met or _asks_for_withdrawal(met, reports)):
        # A delivery that removes labels counts for the removed labels, not for those that it still lists.
        removals = (r.removed for r in reports if isinstance(r, LabelReport) and r.removed and not r.present)
        found = Found(found.name, next(removals, found.values), found.is_present)
    own = dict.fromkeys(map(str.lower, found.values) if found.caseless else found.values)
    return tuple(filter(found.meets, for_each.values)) or tuple(own)

"""What ``explain`` reports, the delivery that it is about, and the wording that all findings share."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from airflow_webhooks.core.connections.validation import nearest
from airflow_webhooks.core.diagnostics.blockers import scheduler_is_alive
from airflow_webhooks.shared.matching import Gap
from airflow_webhooks.shared.paths import is_path

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.order import Position
    from airflow_webhooks.core.deliveries.outcomes import Actions
    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.matching import Miss, Pattern

Kind = Literal["start", "route", "wait", "cancel", "status"]

_T = TypeVar("_T")

FEW = 10
MANY = 50
"""Of the Dags or waits that a delivery acted on."""

_SHOWN_CHARACTERS = 100

TODAY = " (Judged by the Dag as it is today.)"

_REMOTE = frozenset(
    {"topic_differs", "wait_differs", "condition_differs", "another_key", "gate_another_key", "more"}
    | {"no_subscribers", "no_waits", "no_conditions"}
)
_OBSTACLES = frozenset(
    {"dag_paused", "dag_draining", "dag_stale", "dag_has_import_errors", "dag_has_team", "dag_not_found"}
    | {"no_scheduler", "job_schedule_off", "request_failed", "request_retrying", "started_unchecked"}
    | {"status_failed"}
)


@dataclass(frozen=True)
class Finding:
    kind: Kind
    happened: bool
    """In a dry run, whether it would happen."""
    reason: str
    """A stable code. ``docs/reference.md`` lists them."""
    message: str
    """The cause and the next step. It names no Dag but ``dag_id``, so callers can filter by permission."""
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    near_miss: bool = False
    """A topic or a match differs only by what looks like a slip in spelling."""

    @property
    def is_remote(self) -> bool:
        """It says only that something else is about other deliveries."""
        return self.reason in _REMOTE and self.kind != "route" and not (self.happened or self.near_miss)


def likeliest_cause(findings: Sequence[Finding]) -> Finding | None:
    """Return what best says why a delivery did nothing. If it did something, only a sign of a mistake."""
    findings = [f for f in findings if f.kind != "status" or f.reason.startswith(("status_failed", "rerun"))]
    has_acted = any(finding.happened for finding in findings)
    signs = [f for f in findings if f.reason in _OBSTACLES] + [f for f in findings if f.near_miss]
    others = (f for f in findings if not has_acted and not f.is_remote and f.reason != "duplicate")
    return signs[0] if signs else next(others, None)


class Reader(Protocol):
    """One who may not read every Dag."""

    @property
    def webhooks(self) -> list[str]: ...

    def may(self, dag_id: str) -> bool: ...

    def sees_tasks(self, dag_id: str) -> bool: ...

    def sees_asset_events(self, dag_id: str) -> bool: ...


@dataclass(frozen=True)
class ExplainContext:
    webhook: str
    about: Description
    position: Position
    actions: Actions
    """As recorded, or as planned."""
    dry: bool
    how_to_repeat: str
    """A sentence on having this delivery processed again, once a blocker is gone."""
    only_dag: str | None
    session: Session
    reader: Reader | None = None
    """What is hidden from them is left out before lists are cut, so it takes no place and is not counted."""

    @cached_property
    def topics(self) -> list[str]:
        about = self.about
        return about.topics(self.webhook)

    @cached_property
    def scheduler_is_alive(self) -> bool:
        return scheduler_is_alive(session=self.session)

    @property
    def today(self) -> str:
        """What ends a finding that no record backs: Dags are stored as they are now, not as they were."""
        return "" if self.dry else TODAY

    def tense(self, would: str, did: str) -> str:
        return would if self.dry else did

    def asks_about(self, dag_id: str) -> bool:
        return self.only_dag in (None, dag_id) and (not self.reader or self.reader.may(dag_id))

    def asks_about_tasks(self, dag_id: str) -> bool:
        return self.asks_about(dag_id) and (not self.reader or self.reader.sees_tasks(dag_id))

    def no(self, thing: str) -> str:
        """Begin a sentence that is true whatever is hidden from the reader."""
        return f"No {thing} that you may read" if self.reader else f"No {thing}"

    def shows_payload(self, dag_id: str) -> bool:
        return not self.reader or self.reader.sees_asset_events(dag_id)

    def misses(self, pattern: Pattern, *, for_start: bool = False) -> list[Miss]:
        return pattern.misses(self.about.facts, for_start=for_start)

    def describe_misses(self, misses: Sequence[Miss], dag_id: str) -> str:
        # Another event has other attributes, so their differences would only be noise.
        shown = misses[:1] if misses[0].attribute == "event" else misses
        return " ".join(
            f"It wants {miss.attribute} to be {listed(map(repr, miss.wanted), 'or')}, and "
            + self._found(miss, dag_id)
            for miss in shown
        )

    def _found(self, miss: Miss, dag_id: str) -> str:
        if miss.gap is Gap.PAYLOAD_NOT_STORED:
            return "the payload is not stored whole, so that cannot be told now. Try it in a dry run."
        if is_path(miss.attribute) and not self.shows_payload(dag_id):
            return "it is not. Seeing the payload's value takes read access to the Dag's asset events."
        cut = " Its list is cut short, so no Not holds on it." if miss.gap is Gap.CUT_SHORT else ""
        if miss.found:
            found = listed(
                f"{value[:_SHOWN_CHARACTERS]!r}{'…' * (len(value) > _SHOWN_CHARACTERS)}"
                for value in miss.found
            )
            return f"the delivery has {found}.{' Letter case counts.' * _is_in_case_only(miss)}{cut}"
        if is_path(miss.attribute):
            return "the payload has no text, number or boolean there."
        hint = nearest(miss.attribute, self.about.attributes, otherwise="")
        return f"the delivery has no attribute {miss.attribute!r}.{cut or hint}"


def distance(misses: Sequence[Miss]) -> tuple[bool, int, int]:
    """Order patterns that a delivery misses, the nearest first."""
    other_event = any(miss.attribute == "event" and not _is_in_case_only(miss) for miss in misses)
    slips = sum(not miss.found or _is_slip(miss) for miss in misses)
    return other_event, len(misses), -slips


def is_near_miss(misses: Sequence[Miss]) -> bool:
    return len(misses) == 1 and _is_slip(misses[0]) and not is_path(misses[0].attribute)


def _is_slip(miss: Miss) -> bool:
    wanted = [value for value in miss.wanted if isinstance(value, str)]
    return any(looks_misspelled(one, other) for one in wanted for other in miss.found[:FEW])


def looks_misspelled(one: str, other: str) -> bool:
    """Tell whether two words differ in letter case alone, or in a letter or two."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    if short == long or not 3 < len(short) <= len(long) <= min(len(short) + 2, _SHOWN_CHARACTERS):
        return short == long
    # These are told apart on purpose: labeled and unlabeled, opened and reopened, v1.2 and v1.3.
    if long in (f"un{short}", f"re{short}") or _digits(short) != _digits(long):
        return False
    same = sum(block.size for block in difflib.SequenceMatcher(None, short, long).get_matching_blocks())
    return len(long) - same <= (1 if len(long) < 8 else 2)


def _digits(word: str) -> list[str]:
    return list(filter(str.isdigit, word))


def _is_in_case_only(miss: Miss) -> bool:
    wanted = {value.lower() for value in miss.wanted if isinstance(value, str)}
    return not wanted.isdisjoint(map(str.lower, miss.found))


def iso_time(time: datetime) -> str:
    return time.isoformat(timespec="seconds")


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    *others, last = words
    if len(others) >= FEW:
        others, last = others[:FEW], f"{len(others) + 1 - FEW:,} more"
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def first_few(
    items: Sequence[_T],
    explain: Callable[[_T], Iterable[Finding]],
    kind: Kind,
    what: str,
    *,
    limit: int = FEW,
    happened: bool = False,
    dag_id: str | None = None,
    run_id: str | None = None,
) -> list[Finding]:
    """Explain the first items, and count the rest. So cost and output stay small however many there are."""
    findings = [finding for item in items[:limit] for finding in explain(item)]
    if rest := len(items[limit:]):
        findings.append(Finding(kind, happened, "more", f"{what}: {rest:,} more.", dag_id, run_id))
    return findings

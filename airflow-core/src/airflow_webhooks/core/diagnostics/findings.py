"""What ``explain`` reports, the delivery that it is about, and the wording that all findings share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from airflow_webhooks.core.connections.validation import nearest
from airflow_webhooks.core.db.teams import Hearers, has_teams, hears, teams_of, teams_of_all_dags
from airflow_webhooks.core.diagnostics.blockers import scheduler_is_alive
from airflow_webhooks.core.diagnostics.declared import VALUES_COMPARED, Declared, looks_misspelled
from airflow_webhooks.shared.matching import Gap
from airflow_webhooks.shared.paths import is_path

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.order import Position
    from airflow_webhooks.core.deliveries.outcomes import Actions
    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.matching import Miss, Pattern

Kind = Literal["start", "route", "wait", "cancel", "status"]
Fit = Literal["turned_away", "wider_topic", "declared_since"]

_T = TypeVar("_T")

FEW = 10
MANY = 50
"""The limit for lists of the Dags or waits that a delivery acted on. Other lists stop at ``FEW``."""

_SHOWN_CHARACTERS = 100

TODAY = " (Judged by the Dag as it is today.)"

MEANING_OF_EARLY = (
    "It started and cancelled nothing, and ended no wait. It is kept, so a gate can count it, and a task "
    "that soon begins to wait can take it."
)

DUE = frozenset({"run_due", "pairing_due", "cancel_due", "request_pending", "status_due", "rerun_due"})
"""The reasons for which only a scheduler's next look is missing."""
_PENDING = DUE | {
    *("debouncing", "min_interval", "max_active_runs", "awaiting_active_run", "awaiting_other_assets"),
    *("awaiting_marker", "awaiting_group"),
    *("awaiting_turn", "awaiting_schedule", "awaiting_partition", "awaiting_cancelled_run"),
}
_REMOTE = frozenset(
    {"topic_differs", "wait_differs", "condition_differs", "another_key", "gate_another_key", "more"}
    | {"no_subscribers", "no_waits", "no_conditions"}
)
_FAILURES = frozenset(
    {"no_scheduler", "job_schedule_off", "request_failed", "request_retrying", "started_unchecked"}
    | {"status_failed", "dag_not_found"}
)
_STATES_OF_DAG = frozenset(
    {"dag_paused", "dag_draining", "dag_stale", "dag_has_import_errors", "dag_has_team"}
)
_NOT_TAKEN = frozenset(
    {"filter_differs", "not_asked_for", "not_in_audience", "own_status", "pipeline_repeated"}
)

_WHAT_HAPPENED = frozenset(
    {"event", "action", "command", "label", "workflow", "review_state"}
    | {"organization", "repository", "repository_id", "number", "branch", "tag", "head_sha"}
)
"""A match that misses on one of these attributes is meant for other deliveries."""
_PEOPLE = frozenset({"association", "sender", "user", "actor", "bot"})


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
    fit: Fit | None = None
    """What makes this finding a more or a less likely cause than its reason alone would."""

    @property
    def is_pending(self) -> bool:
        """It has not happened yet, and nothing has to be mended for it to happen."""
        return self.reason in _PENDING

    @property
    def is_remote(self) -> bool:
        """The finding says only that some Dag, wait or condition is meant for other deliveries."""
        is_near = self.happened or self.near_miss or self.fit == "turned_away"
        return self.reason in _REMOTE and self.kind != "route" and not is_near


def likeliest_cause(findings: Sequence[Finding]) -> Finding | None:
    """
    Return the finding that best says why a delivery did nothing.

    If the delivery did something, return a finding only if it points to a mistake, such as a typo.
    """
    findings = [f for f in findings if f.kind != "status" or f.reason.startswith(("status_failed", "rerun"))]
    served = {finding.dag_id for finding in findings if finding.happened}
    idle = [f for f in findings if not f.happened and not f.is_remote and f.reason != "duplicate"]
    blocked = [f for f in idle if f.reason in _STATES_OF_DAG]
    # The delivery is waiting for a run in these Dags, or has been dropped there.
    taken = [f for f in idle if f.kind == "start" and not (f.fit or f.reason in _NOT_TAKEN or served)]
    likeliest_first = [
        *(f for f in idle if f.reason in _FAILURES),
        *(f for f in idle if f.near_miss),
        *(f for f in blocked if not f.fit),
        *taken,
        *(f for f in idle if f.fit == "turned_away" and f.dag_id not in served),
        *(f for f in blocked if f.fit == "wider_topic"),
        *(() if served else sorted(idle, key=lambda f: f.fit == "declared_since")),
    ]
    return next(iter(likeliest_first), None)


class Reader(Protocol):
    """A user who may not read every Dag."""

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
    declared: Declared
    only_dag: str | None
    session: Session
    reader: Reader | None = None
    """What this user may not see is left out before lists are cut, so it is neither shown nor counted."""
    hearers: Hearers | None = None
    """None for a record that no audience limits, such as that of a cancel by hand."""

    @cached_property
    def _teams(self) -> dict[str, str]:
        if self.only_dag:
            return teams_of([self.only_dag], session=self.session)
        return teams_of_all_dags(session=self.session)

    def is_outside_audience(self, dag_id: str) -> bool:
        """
        Tell whether a Dag cannot hear the delivery.

        A Dag in which it has acted could, even if it has moved since.
        """
        if self.hearers is None or not has_teams() or hears(self._teams.get(dag_id), self.hearers):
            return False
        return dag_id not in self.actions.dags_acted_on

    @cached_property
    def topics(self) -> list[str]:
        about = self.about
        return about.topics(self.webhook)

    @cached_property
    def scheduler_is_alive(self) -> bool:
        return scheduler_is_alive(session=self.session)

    @property
    def today(self) -> str:
        """
        The caveat for a finding that rests on the Dag as it is now, because the record does not say how it
        was.
        """
        return "" if self.dry else TODAY

    def tense(self, would: str, did: str) -> str:
        return would if self.dry else did

    def asks_about(self, dag_id: str) -> bool:
        is_shown = self.only_dag in (None, dag_id) and (not self.reader or self.reader.may(dag_id))
        return is_shown and not self.is_outside_audience(dag_id)

    def asks_about_tasks(self, dag_id: str) -> bool:
        return self.asks_about(dag_id) and (not self.reader or self.reader.sees_tasks(dag_id))

    def no(self, thing: str) -> str:
        """Begin a sentence that is true whatever is hidden from the reader."""
        return f"No {thing} that you may read" if self.reader else f"No {thing}"

    def shows_payload(self, dag_id: str) -> bool:
        return not self.reader or self.reader.sees_asset_events(dag_id)

    def misses(self, pattern: Pattern, *, for_start: bool = False) -> list[Miss]:
        return pattern.misses(self.about.facts, for_start=for_start)

    def is_near_miss(self, misses: Sequence[Miss]) -> bool:
        if len(misses) != 1 or is_path(misses[0].attribute):
            return False
        unused = tuple(name for name in misses[0].found[:VALUES_COMPARED] if not self.declared.is_used(name))
        return _is_slip(replace(misses[0], found=unused))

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
        cut = " Its list is cut short, so a Not never matches it." if miss.gap is Gap.CUT_SHORT else ""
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


def fit_of(misses: Sequence[Miss]) -> Fit | None:
    """
    Return ``turned_away`` if a match is meant for such deliveries, and refuses this one for, say, its sender.
    """
    is_meant = all(miss.wanted and miss.found and miss.attribute not in _WHAT_HAPPENED for miss in misses)
    return "turned_away" if misses and is_meant else None


def next_step(misses: Sequence[Miss], *, is_typo: bool = False) -> str:
    """Say what to do about a delivery that a match has turned away, or missed by a typo."""
    attributes = {miss.attribute for miss in misses}
    if is_typo:
        return " This looks like a typo. Correct it at the sender, or else in the match."
    if not fit_of(misses):
        return ""
    steps = ["mark the pull request as ready"] * any(
        miss.attribute == "draft" and "true" in miss.found for miss in misses
    )
    steps += ["ask somebody whom the match allows"] * bool(attributes & _PEOPLE)
    first = f"{listed(steps).capitalize()}, and have the event sent again. Or, if" if steps else "If"
    return f" {first} such deliveries should count, change the match's {listed(sorted(attributes))}."


def with_refused_person(finding: Finding, misses: Sequence[Miss]) -> Finding:
    """
    Mark a finding as ``turned_away`` if the wait misses only for who sent the delivery.

    A miss on any other attribute may just mean that the delivery is for another wait.
    """
    if finding.reason != "wait_differs" or not fit_of(misses) or {m.attribute for m in misses} - _PEOPLE:
        return finding
    return replace(finding, message=finding.message + next_step(misses), fit="turned_away")


def _is_slip(miss: Miss) -> bool:
    wanted = [value for value in miss.wanted if isinstance(value, str)]
    return any(looks_misspelled(one, other) for one in wanted for other in miss.found[:VALUES_COMPARED])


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

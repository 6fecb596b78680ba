"""
A gate as its author gives it, and its stored form, which takes a migration to change.

A Dag whose operators are gates lists their conditions under its ``webhook_gates`` key::

    [{"task_id", "gate"}, ...]
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from airflow_webhooks.shared.conditions import SerializedWebhookMatch, read_fields
from airflow_webhooks.shared.keys import PART_LENGTH
from airflow_webhooks.shared.matching import check_name
from airflow_webhooks.shared.paths import is_path
from airflow_webhooks.shared.predicates import LISTS, MatchError, as_text, check_text

SERIALIZED_KEY = "webhook_gates"
MAX_VALUES = 1000
RENDERED_LATER = ("{{ … }}",)
"""Stands in a serialized Dag for an ``about`` that has a value only when its task runs."""


class Role(enum.StrEnum):
    """What a condition does to its gate. If a delivery meets several roles, the first listed here wins."""

    FAIL_ON = "fail_on"
    SKIP_ON = "skip_on"
    UNTIL = "until"


@dataclass(frozen=True)
class ForEach:
    name: str
    values: tuple[str, ...]
    """The values that each need a delivery. Empty if any ``count`` different values will do."""
    count: int

    def to_json(self) -> dict[str, Any]:
        return {self.name: list(self.values) or self.count}


@dataclass(frozen=True)
class Gate:
    """Make one with ``checked``."""

    conditions: tuple[tuple[Role, SerializedWebhookMatch], ...]
    for_each: ForEach | None
    lookback: timedelta
    keep_approvals: bool = False
    about: tuple[str, ...] | None = None
    """The parts of the gate's key, or None if the gate is about the run's key."""

    @classmethod
    def checked(
        cls,
        conditions: Mapping[Role, Any],
        for_each: object,
        lookback: object,
        keep_approvals: object = None,
        about: object = None,
    ) -> Gate:
        if not conditions[Role.UNTIL]:
            raise MatchError(
                "until is missing or empty, so nothing could open the gate. Give it a WebhookMatch."
            )
        if not isinstance(keep_approvals, bool | None):
            raise MatchError(f"keep_approvals must be True or False, not {keep_approvals!r}.")
        in_order = tuple((role, condition) for role in Role for condition in conditions[role])
        key = None if about is None else _check_about(about, in_order)
        return cls(in_order, _check_for_each(for_each), _check_lookback(lookback), bool(keep_approvals), key)

    @classmethod
    def from_json(cls, data: object) -> Gate:
        """Raises ``ValueError``."""
        data = {"keep_approvals": False, "about": None, **data} if isinstance(data, Mapping) else data
        others = ("for_each", "lookback", "keep_approvals", "about")
        *lists, for_each, lookback, keeps, about = read_fields(data, *Role, *others)
        try:
            decoded = [list(map(SerializedWebhookMatch.from_json, given)) for given in lists]
        except TypeError as error:
            raise MatchError(f"The gate is malformed: {error!r}.") from error
        return cls.checked(dict(zip(Role, decoded, strict=True)), for_each, lookback, keeps, about)

    def to_json(self) -> dict[str, Any]:
        return {
            **{role.value: [condition.to_json() for condition in self.of(role)] for role in Role},
            "for_each": self.for_each and self.for_each.to_json(),
            "lookback": self.lookback.total_seconds(),
            **({"keep_approvals": True} if self.keep_approvals else {}),
            **({"about": list(self.about)} if self.about else {}),
        }

    def of(self, role: Role) -> list[SerializedWebhookMatch]:
        return [condition for its_role, condition in self.conditions if its_role is role]

    def paths_tested(self, condition: SerializedWebhookMatch) -> list[str]:
        """Return what is read from the payloads of a condition's deliveries."""
        others = [*(condition.key or ()), *([self.for_each.name] if self.for_each else ())]
        return [*condition.pattern.paths, *filter(is_path, others)]


def declared_in(serialized_dag: Mapping[str, Any]) -> list[tuple[str, Gate]]:
    """Return a Dag's gates with their tasks' ids, or raise ``ValueError``."""
    entries = (read_fields(entry, "task_id", "gate") for entry in serialized_dag.get(SERIALIZED_KEY, ()))
    return [(task_id, Gate.from_json(gate)) for task_id, gate in entries]


def _check_for_each(given: object) -> ForEach | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or len(given) != 1 or not all(n and isinstance(n, str) for n in given):
        raise MatchError(
            "for_each must be a dict with one name, such as {'workflow': ['lint', 'test']} or "
            f"{{'sender': 2}}, not {given!r}."
        )
    [(name, wanted)] = given.items()
    name, where = check_name(name, "for_each"), f"for_each[{name!r}]"
    if type(wanted) is int:
        if not 1 <= wanted <= MAX_VALUES:
            raise MatchError(f"{where} asks for {wanted} values. Ask for 1 to {MAX_VALUES:,}.")
        return ForEach(name, (), wanted)
    if not isinstance(wanted, LISTS) or not 1 <= len(wanted) <= MAX_VALUES:
        raise MatchError(
            f"{where} must be a list of 1 to {MAX_VALUES:,} values, or how many different ones are needed. "
            f"It is {wanted!r:.200}."
        )
    for value in wanted:
        if not isinstance(value, str | int) or value == "":
            raise MatchError(
                f"{where} holds {value!r}. Give strings that are not empty, integers or booleans."
            )
    values = tuple(sorted({check_text(as_text(value), where) for value in wanted}))
    return ForEach(name, values, len(values))


def _check_about(
    given: object, conditions: tuple[tuple[Role, SerializedWebhookMatch], ...]
) -> tuple[str, ...]:
    parts = tuple(given) if isinstance(given, list | tuple) else (given,)
    if parts == RENDERED_LATER:
        return RENDERED_LATER
    if not all(isinstance(part, str | int) for part in parts):
        raise MatchError(
            f"about must be a string or an integer, or a list of them for a key= of several names. "
            f"It is {given!r:.200}."
        )
    texts = tuple(check_text(as_text(part), "about") for part in parts)
    if not texts or not all(map(str.strip, texts)):
        raise MatchError(f"about is {given!r:.200}, and no key is empty. Check where it comes from.")
    for role, condition in conditions:
        if len(texts) != len(condition.key or [None]):
            wanted = f"one for each of {', '.join(condition.key)}" if condition.key else "one correlation key"
            raise MatchError(f"about has {len(texts)} values, and {role} needs {wanted}.")
        if condition.key and max(map(len, texts)) > PART_LENGTH:
            raise MatchError(f"A value of about is over {PART_LENGTH:,} characters, the limit for a key=.")
    return texts


def _check_lookback(given: object) -> timedelta:
    seconds = given.total_seconds() if isinstance(given, timedelta) else 0 if given is None else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise MatchError(f"lookback must be a timedelta or a number of seconds, not {given!r}.")
    if not 0 <= seconds <= 10**9:  # The server compares it with the retention. This only stops an overflow.
        raise MatchError(f"lookback must be from zero up to [webhooks] delivery_retention, not {given}.")
    return timedelta(seconds=seconds)

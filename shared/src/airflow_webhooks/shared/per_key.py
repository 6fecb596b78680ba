"""
``PerKey``, and its stored form, which takes a migration to change.

Under the Dag's ``webhook_runs`` key, with times in seconds::

    {"overlap", "debounce", "max_delay", "max_deliveries", "min_interval", "schedule"}

``until`` and ``group`` are there too, if they are set. ``schedule`` is
``{"all": [...]}``, ``{"any": [...]}``, ``{"name": ...}`` or ``{"uri": ...}``.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, get_args

from airflow_webhooks.shared.conditions import read_fields
from airflow_webhooks.shared.matching import Match, Pattern, validate_match
from airflow_webhooks.shared.predicates import MatchError

SERIALIZED_KEY = "webhook_runs"

Overlap = Literal["allow", "queue", "latest", "replace", "skip"]

MOST_DELIVERIES = 10_000
LARGEST_SET = 200_000
GROUP_LENGTH = 100
_GROUP = re.compile(rf"[\w./-]{{1,{GROUP_LENGTH}}}", re.ASCII)
_SECOND, _WEEK = timedelta(seconds=1), timedelta(days=7)
_DELAY_FACTOR = 10
_TIMES = ("debounce", "max_delay", "min_interval")
_FIELDS = ("overlap", "max_deliveries", *_TIMES)
_OPTIONAL = ("until", "group")


@dataclass(frozen=True, kw_only=True)
class PerKey:
    """
    How deliveries about one key become runs. Give it to a Dag as ``webhook_runs``. Experimental.

    :param overlap: What a delivery does while a run about its key is active. With ``"allow"`` it starts
        another run, and with ``"queue"`` it waits its turn. With ``"latest"`` all deliveries that waited
        share the next run. ``"replace"`` is like ``"latest"``, and also cancels the active run. With
        ``"skip"`` the delivery starts nothing.
    :param debounce: Start once the key has been quiet this long, with its waiting deliveries in one run.
    :param max_delay: Start at the latest this long after the first waiting delivery. The default is ten times
        ``debounce``. With ``until``, setting it also lets a run start without a marker.
    :param max_deliveries: Start as soon as this many deliveries wait. No run takes more. Under ``"latest"``
        and ``"replace"`` the oldest deliveries are superseded instead. It does not apply with ``until`` or
        ``&``.
    :param min_interval: The least time between two starts about one key.
    :param until: A ``match``, such as ``{"object": Glob("**/_SUCCESS")}``. Deliveries wait until a delivery
        about their key meets it. That delivery, the *marker*, shares one run with all that are not newer.
    :param group: Runs about one key go one at a time across all Dags with this group, in the order of their
        deliveries.
    """

    overlap: Overlap = "allow"
    debounce: timedelta | None = None
    max_delay: timedelta | None = None
    max_deliveries: int = 100
    min_interval: timedelta | None = None
    until: Match | None = field(default=None, compare=False)
    group: str | None = None
    marker: Pattern | None = field(default=None, init=False, repr=False)
    """``until`` in canonical form."""

    def __post_init__(self) -> None:
        if self.overlap not in get_args(Overlap):
            choices = ", ".join(map(repr, get_args(Overlap)))
            raise ValueError(f"PerKey's overlap is {self.overlap!r}. Use one of {choices}.")
        if type(self.max_deliveries) is not int or not 1 <= self.max_deliveries <= MOST_DELIVERIES:
            raise ValueError(
                f"PerKey's max_deliveries is {self.max_deliveries!r}. Give a whole number from 1 to "
                f"{MOST_DELIVERIES:,}."
            )
        _check_time("debounce", self.debounce, _WEEK)
        _check_time("max_delay", self.max_delay, _DELAY_FACTOR * _WEEK)
        _check_time("min_interval", self.min_interval, _DELAY_FACTOR * _WEEK)
        if self.until is not None:
            object.__setattr__(self, "marker", self._checked_until())
        if self.group is not None and not (isinstance(self.group, str) and _GROUP.fullmatch(self.group)):
            raise ValueError(
                f"PerKey's group is {self.group!r:.200}. Give a name such as 'preview', of up to "
                f"{GROUP_LENGTH} letters, digits and _ . / -."
            )
        if self.max_delay and not self.debounce and not self.marker:
            raise ValueError("PerKey has max_delay, which limits debounce, and no debounce. Add one.")
        if self.max_delay and self.debounce and self.max_delay < self.debounce:
            raise ValueError(
                f"PerKey's max_delay ({self.max_delay}) is less than its debounce ({self.debounce}). Raise "
                "it, or make the two equal for a fixed window."
            )

    def _checked_until(self) -> Pattern:
        example = "until={'object': Glob('**/_SUCCESS')}"
        if not isinstance(self.until, Mapping) or not self.until:
            raise ValueError(f"PerKey's until is {self.until!r:.200}. Give a match, such as {example}.")
        if self.overlap not in ("allow", "queue"):
            raise ValueError(
                f"PerKey has until, and overlap={self.overlap!r} would drop part of a marker's set. Use "
                "'allow' or 'queue'."
            )
        try:
            return validate_match(None, self.until)
        except MatchError as error:
            raise MatchError(f"In PerKey's until: {error}") from None

    @property
    def takes_turns(self) -> bool:
        """Whether a key's next run waits for the Dag's active run about that key."""
        return self.overlap != "allow" or self.group is not None

    @property
    def longest_delay(self) -> timedelta:
        return self.max_delay or _DELAY_FACTOR * (self.debounce or timedelta())

    @property
    def newest_wins(self) -> bool:
        return self.overlap in ("latest", "replace")

    def to_json(self) -> dict[str, Any]:
        times = {name: (time := getattr(self, name)) and time.total_seconds() for name in _TIMES}
        optional = {"until": self.marker and self.marker.to_json()["match"], "group": self.group}
        given = {name: value for name, value in optional.items() if value}
        return {"overlap": str(self.overlap), "max_deliveries": self.max_deliveries, **times, **given}

    def describe_marker(self) -> str:
        tests = self.marker.match if self.marker else ()
        return " and ".join(f"{name} is {' or '.join(map(repr, values))}" for name, values in tests)


def _show(time: timedelta) -> str:
    return f"{time.total_seconds():,.10g} s"


def _check_time(name: str, time: object, most: timedelta) -> None:
    if time is not None and not isinstance(time, timedelta):
        raise TypeError(f"PerKey's {name} is {time!r}. Give a timedelta, such as timedelta(seconds=30).")
    if time is not None and not _SECOND <= time <= most:
        raise ValueError(f"PerKey's {name} is {time}. Give from 1 second to {most.days} days.")


AssetId = tuple[str, str]
"""``("name", ...)`` or ``("uri", ...)``."""


@dataclass(frozen=True)
class Schedule:
    """A Dag's condition on assets, which a key's deliveries have to meet by themselves."""

    needs_all: bool
    parts: tuple[Schedule | AssetId, ...]

    def is_met(self, assets: Collection[AssetId]) -> bool:
        met = (part.is_met(assets) if isinstance(part, Schedule) else part in assets for part in self.parts)
        return all(met) if self.needs_all else any(met)

    def assets(self, *, only_joined: bool = False) -> Iterator[AssetId]:
        only_joined = only_joined and not (self.needs_all and len(self.parts) > 1)
        for part in self.parts:
            if isinstance(part, Schedule):
                yield from part.assets(only_joined=only_joined)
            elif not only_joined:
                yield part

    def lacking(self, assets: Collection[AssetId]) -> list[str]:
        """Return the names of the assets that would bring these nearer to meeting the schedule."""
        if self.is_met(assets):
            return []
        parts = (part for part in self.parts if part not in assets)
        names = (part.lacking(assets) if isinstance(part, Schedule) else [part[1]] for part in parts)
        return list(dict.fromkeys(name for of_part in names for name in of_part))

    @property
    def joins(self) -> bool:
        return any(self.assets(only_joined=True))

    def to_json(self) -> dict[str, Any]:
        parts = [part.to_json() if isinstance(part, Schedule) else dict([part]) for part in self.parts]
        return {"all" if self.needs_all else "any": parts}

    @classmethod
    def from_json(cls, data: Any) -> Schedule:
        ((kind, parts),) = data.items()
        if kind not in ("all", "any"):
            raise ValueError(f"The serialized webhook_runs has {kind!r} in its schedule.")
        leaves = {"name", "uri"}
        return cls(
            kind == "all",
            tuple(
                next(iter(part.items())) if part.keys() & leaves else cls.from_json(part) for part in parts
            ),
        )


@dataclass(frozen=True)
class WebhookRuns:
    per_key: PerKey
    schedule: Schedule

    @property
    def takes_sets(self) -> bool:
        """
        Whether a run takes all deliveries, however many, that waited for a marker or the rest of an ``&``.
        """
        return bool(self.per_key.marker) or self.schedule.joins

    def describe(self) -> str:
        per_key = self.per_key
        parts = [f"overlap {per_key.overlap}"]
        if per_key.marker:
            parts.append(f"until {per_key.describe_marker()}")
        if per_key.debounce:
            parts.append(f"debounce {_show(per_key.debounce)}")
        if per_key.max_delay or (per_key.debounce and not per_key.marker):
            parts.append(f"max_delay {_show(per_key.longest_delay)}")
        if (per_key.debounce or per_key.newest_wins) and not self.takes_sets:
            parts.append(f"max_deliveries {per_key.max_deliveries:,}")
        if per_key.min_interval:
            parts.append(f"min_interval {_show(per_key.min_interval)}")
        if per_key.group:
            parts.append(f"group {per_key.group}")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return self.per_key.to_json() | {"schedule": self.schedule.to_json()}

    @classmethod
    def from_json(cls, data: object) -> WebhookRuns:
        """Raises ``ValueError``."""
        whole = dict.fromkeys(_OPTIONAL) | dict(data) if isinstance(data, Mapping) else data
        overlap, most, *seconds, schedule, until, group = read_fields(whole, *_FIELDS, "schedule", *_OPTIONAL)
        try:
            times = {name: s and timedelta(seconds=s) for name, s in zip(_TIMES, seconds, strict=True)}
            until = until and dict(Pattern.from_json(None, until).match)
            per_key = PerKey(overlap=overlap, max_deliveries=most, until=until, group=group, **times)
            return cls(per_key, Schedule.from_json(schedule))
        except (AttributeError, TypeError) as error:
            raise ValueError(f"The serialized webhook_runs is malformed: {error!r}.") from error

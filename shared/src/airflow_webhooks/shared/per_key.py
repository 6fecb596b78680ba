"""
``PerKey``, and its stored form, which takes a migration to change.

Under the Dag's ``webhook_runs`` key, with times in seconds::

    {"overlap", "debounce", "max_delay", "max_deliveries", "min_interval", "schedule"}

``schedule`` is ``{"all": [...]}``, ``{"any": [...]}``, ``{"name": ...}`` or ``{"uri": ...}``.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, get_args

from airflow_webhooks.shared.conditions import read_fields

SERIALIZED_KEY = "webhook_runs"

Overlap = Literal["allow", "queue", "latest", "replace", "skip"]

MOST_DELIVERIES = 10_000
_SECOND, _WEEK = timedelta(seconds=1), timedelta(days=7)
_DELAY_FACTOR = 10
_TIMES = ("debounce", "max_delay", "min_interval")
_FIELDS = ("overlap", "max_deliveries", *_TIMES)


@dataclass(frozen=True, kw_only=True)
class PerKey:
    """
    How deliveries about one key become runs. Give it to a Dag as ``webhook_runs``. Experimental.

    :param overlap: What a delivery does while a run about its key is active. ``"allow"`` starts beside it,
        ``"queue"`` waits its turn, ``"latest"`` shares the next run with all that waited, ``"replace"`` does
        so and cancels the active run, and ``"skip"`` starts nothing.
    :param debounce: Start once the key has been quiet this long, with its waiting deliveries in one run.
    :param max_delay: But no later than this after the first. By default ten times ``debounce``.
    :param max_deliveries: And as soon as there are this many. No run takes more. Under ``"latest"`` and
        ``"replace"`` the oldest are superseded instead.
    :param min_interval: The least time between two starts about one key.
    """

    overlap: Overlap = "allow"
    debounce: timedelta | None = None
    max_delay: timedelta | None = None
    max_deliveries: int = 100
    min_interval: timedelta | None = None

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
        if self.max_delay and not self.debounce:
            raise ValueError("PerKey has max_delay, which limits debounce, and no debounce. Add one.")
        if self.max_delay and self.debounce and self.max_delay < self.debounce:
            raise ValueError(
                f"PerKey's max_delay ({self.max_delay}) is less than its debounce ({self.debounce}). Raise "
                "it, or make the two equal for a fixed window."
            )

    @property
    def longest_delay(self) -> timedelta:
        return self.max_delay or _DELAY_FACTOR * (self.debounce or timedelta())

    @property
    def newest_wins(self) -> bool:
        return self.overlap in ("latest", "replace")

    def to_json(self) -> dict[str, Any]:
        times = {name: (time := getattr(self, name)) and time.total_seconds() for name in _TIMES}
        return {"overlap": str(self.overlap), "max_deliveries": self.max_deliveries, **times}

    def describe(self) -> str:
        parts = [f"overlap {self.overlap}"]
        if self.debounce:
            parts += [f"debounce {_show(self.debounce)}", f"max_delay {_show(self.longest_delay)}"]
        if self.debounce or self.newest_wins:
            parts.append(f"max_deliveries {self.max_deliveries:,}")
        if self.min_interval:
            parts.append(f"min_interval {_show(self.min_interval)}")
        return ", ".join(parts)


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

    def to_json(self) -> dict[str, Any]:
        return self.per_key.to_json() | {"schedule": self.schedule.to_json()}

    @classmethod
    def from_json(cls, data: object) -> WebhookRuns:
        """Raises ``ValueError``."""
        overlap, most, *seconds, schedule = read_fields(data, *_FIELDS, "schedule")
        try:
            times = {name: s and timedelta(seconds=s) for name, s in zip(_TIMES, seconds, strict=True)}
            return cls(PerKey(overlap=overlap, max_deliveries=most, **times), Schedule.from_json(schedule))
        except (AttributeError, TypeError) as error:
            raise ValueError(f"The serialized webhook_runs is malformed: {error!r}.") from error

"""Taking samples side by side, and turning them into figures."""

from __future__ import annotations

import ctypes
import importlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil

T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    control: float
    """The A/A control: for a ratio, that of two like sides; otherwise the same measured again."""
    at_most: float
    form: str
    detail: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.at_most


def figures_of(benchmark: str) -> list[Figure]:
    return importlib.import_module(f"{__package__}.{benchmark}").run()


def table(figures: Sequence[Figure]) -> str:
    rows = [("", "Figure", "A/A", "At most", "", "")]
    for f in figures:
        value, control, at_most = map(f.form.format, (f.value, f.control, f.at_most))
        control = "" if math.isnan(f.control) else control  # It was measured once.
        rows.append((f.name, value, control, at_most, "met" if f.met else "MISSED", f.detail))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def check(what: str, found: object, expected: object) -> None:
    """A figure for work that was not done means nothing."""
    if found != expected:
        raise RuntimeError(f"{what}: found {found}, expected {expected}")


def interleaved(sides: Iterable[T], rounds: int) -> Iterator[T]:
    """Give each side one turn in each round, in a changing order."""
    order, chance = list(sides), random.Random(0)
    for _ in range(rounds):
        yield from chance.sample(order, len(order))


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> float:
    """The median of each round's ratio, so that a slow spell of the machine falls on both sides."""
    return statistics.median(a / b for a, b in zip(samples, baseline, strict=True))


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[math.ceil(len(samples) * share) - 1]


def ms(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds) * 1000:.2f} ms"


def cpu_meter(pid: int) -> Callable[[], float]:
    """Return a function that tells the CPU seconds that a process and its children have used since."""
    before = _cpu_seconds(pid)
    return lambda: sum(seconds - before.get(child, 0) for child, seconds in _cpu_seconds(pid).items())


def _cpu_seconds(root: int) -> dict[int, float]:
    used = {}
    for pid in (root, *(child.pid for child in psutil.Process(root).children(recursive=True))):
        clock = ctypes.c_int()  # psutil counts in steps of 10 ms.
        try:
            if not _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
                used[pid] = time.clock_gettime(clock.value)
        except OSError:  # It has just ended.
            continue
    return used


_libc = ctypes.CDLL(None)

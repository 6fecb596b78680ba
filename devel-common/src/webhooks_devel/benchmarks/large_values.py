"""What a value that a sender has made as hard as it can costs each kind of test, by its size."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.matching import Facts, validate_match
from airflow_webhooks.shared.predicates import Glob, Not, Range
from webhooks_devel.benchmarks.figures import Figure, check, interleaved, ms, ratio

ROUNDS = 3
MIB = 2**20
_SIZES = {"small": MIB, "again": MIB, "large": 25 * MIB}
_CASES: dict[str, tuple[str, Any, Callable[[int], Any]]] = {
    "a glob of 100 wildcards on one text": ("$.x", Glob("**a" * 100 + "b"), lambda size: "a" * size),
    "a range on one number": ("$.x", Range(min=0), lambda size: "9" * size),
    "a glob under Not on many texts": (
        "$.x[*].y",
        Not(Glob("*z")),
        lambda size: [{"y": f"{n:054}"} for n in range(size // 64)] + [{"y": "z"}],
    ),
}


def _figure(case: str) -> Figure:
    name, wanted, make = _CASES[case]
    pattern = validate_match(None, {name: wanted})
    payloads = {side: {"x": make(size)} for side, size in _SIZES.items()}
    seconds = defaultdict(list)
    for side in interleaved(_SIZES, ROUNDS):
        facts = Facts("push", {}, read_payload=payloads[side].copy)
        began = time.process_time()
        check("A match", pattern.matches(facts), False)
        seconds[side].append(time.process_time() - began)
    small, again, large = (seconds[side] for side in _SIZES)
    detail = f"{ms(large)}, 1 MiB {ms(small)}"
    return Figure(
        f"Time per byte of {case}: 25 MiB to 1",
        ratio(large, small) / 25,
        ratio(again, small),
        1.5,
        "{:.2f}x",
        detail,
    )


def run() -> list[Figure]:
    return list(map(_figure, _CASES))

"""Instructions for a Dag of 500 tasks, with the package and without. Needs Valgrind."""

from __future__ import annotations

import itertools
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from webhooks_devel.benchmarks.figures import Figure
from webhooks_devel.benchmarks.rig import INSTALLED, STOCK
from webhooks_devel.environment import isolated_environment

ROUNDS = 5
"""
Each round lays Python's attribute cache out anew, and a step's figure is its lowest count.

A collision in that cache only ever adds instructions. Whether there is one depends on addresses in memory,
and so on such things as the path of the checkout.
"""

_MARKS = ("start", "build", "serialize", "load", "between", "hash")


def _count(environment: Path, sides: dict[str, list[str]]) -> dict[str, dict[str, int]]:
    """Take the rounds of each side in one process. Return instructions by side and step."""
    valgrind = ["valgrind", "--log-file=log", "--tool=cachegrind", "--cache-sim=no"]
    program = [environment / "bin" / "python", "-P", Path(__file__).with_name("large_dag.py")]
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        env = isolated_environment(home, f"sqlite:///{home}/unused.db", {}) | {"PYTHONHASHSEED": "0"}
        command = [*valgrind, *map(str, program), *itertools.chain(*sides.values())]
        subprocess.run(command, env=env, cwd=home, check=True)

        def so_far(name: str, mark: str) -> int:
            return int((home / f"{name}-{mark}.count").read_text().split()[-1])

        return {
            side: {
                step: min(so_far(name, step) - so_far(name, before) for name in rounds)
                for before, step in itertools.pairwise(_MARKS)
            }
            for side, rounds in sides.items()
        }


def _rounds(kind: str, first_seed: int = 0) -> list[str]:
    return [f"{kind}-{seed}" for seed in range(first_seed, first_seed + ROUNDS)]


def run() -> list[Figure]:
    with ThreadPoolExecutor(2) as threads:
        without = threads.submit(
            _count, STOCK, {"stock": _rounds("plain"), "again": _rounds("plain", ROUNDS)}
        )
        with_ours = threads.submit(
            _count, INSTALLED, {kind: _rounds(kind) for kind in ("plain", "cancel_on")}
        )
    counts = without.result() | with_ours.result()

    def over_stock(name: str, side: str, steps: tuple[str, ...], at_most: float) -> Figure:
        ours, stock, again = (sum(counts[s][step] for step in steps) for s in (side, "stock", "again"))
        detail = f"{ours / 1e6:,.1f} million instructions, stock {stock / 1e6:,.1f}"
        return Figure(f"{name}, over stock", ours / stock - 1, again / stock - 1, at_most, "{:+.2%}", detail)

    return [
        over_stock("500 tasks: build, serialize and load", "plain", ("build", "serialize", "load"), 0.007),
        *(
            over_stock(f"500 tasks with cancel_on: {step}", "cancel_on", (step,), 0.05)
            for step in ("serialize", "load", "hash")
        ),
    ]

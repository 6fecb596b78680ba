"""Instructions for a Dag of 500 tasks, with the package and without. Needs Valgrind."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from webhooks_devel.benchmarks.figures import Figure
from webhooks_devel.benchmarks.rig import INSTALLED, STOCK
from webhooks_devel.environment import isolated_environment

ROUNDS = 5
"""Each has its own hash seed: where objects fall in memory moves the count by up to 1%."""

_MARKS = ("start", "build", "serialize", "load", "between", "hash")
_SIDES = {
    "stock": (STOCK, "plain"),
    "again": (STOCK, "plain"),
    "plain": (INSTALLED, "plain"),
    "cancel_on": (INSTALLED, "cancel_on"),
}


def _count(side: str, seed: int, folder: Path) -> dict[str, int]:
    """Return instructions by step."""
    environment, kind = _SIDES[side]
    home = folder / f"{side}-{seed}"
    home.mkdir()
    valgrind = ["valgrind", "--log-file=log", "--tool=cachegrind", "--cache-sim=no"]
    program = [environment / "bin" / "python", "-P", Path(__file__).with_name("large_dag.py")]
    env = isolated_environment(home, f"sqlite:///{home}/unused.db", {}) | {"PYTHONHASHSEED": str(seed)}
    subprocess.run([*valgrind, *map(str, program), kind], env=env, cwd=home, check=True)
    so_far = {step: int((home / f"{step}.count").read_text().split()[-1]) for step in _MARKS}
    return {step: so_far[step] - so_far[before] for before, step in itertools.pairwise(_MARKS)}


def run() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        counts = {
            side: [threads.submit(_count, side, seed, Path(folder)) for seed in range(ROUNDS)]
            for side in _SIDES
        }

    def over_stock(name: str, side: str, steps: tuple[str, ...], at_most: float) -> Figure:
        ours, stock, again = (
            statistics.median(sum(count.result()[step] for step in steps) for count in counts[s])
            for s in (side, "stock", "again")
        )
        detail = f"{ours / 1e6:,.1f} million instructions, stock {stock / 1e6:,.1f}"
        return Figure(f"{name}, over stock", ours / stock - 1, again / stock - 1, at_most, "{:+.2%}", detail)

    return [
        over_stock("500 tasks: build, serialize and load", "plain", ("build", "serialize", "load"), 0.007),
        *(
            over_stock(f"500 tasks with cancel_on: {step}", "cancel_on", (step,), 0.05)
            for step in ("serialize", "load", "hash")
        ),
    ]

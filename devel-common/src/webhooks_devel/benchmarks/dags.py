"""Instructions for a Dag of 500 tasks, with the package and without. Needs Valgrind."""

from __future__ import annotations

import itertools
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from webhooks_devel.benchmarks.figures import Figure
from webhooks_devel.benchmarks.rig import INSTALLED, STOCK
from webhooks_devel.environment import isolated_environment

PROCESSES, ROUNDS = 3, 2
"""
A step's figure is its lowest count, as a collision in Python's attribute cache only ever adds instructions.

A lookup's slot in that cache follows from the address of the attribute's name and the number of the class. So
each process has its names at other addresses, and each of its rounds numbers the classes anew.
"""

_MARKS = ("start", "build", "serialize", "load", "between", "hash")

Counts = dict[str, int]
"""Instructions by step."""


def _count(environment: Path, kinds: tuple[str, ...], seed: int) -> dict[str, list[Counts]]:
    """Take the rounds of each kind of Dag in one process."""
    rounds = {kind: [f"{kind}-{seed * ROUNDS + n}" for n in range(ROUNDS)] for kind in kinds}
    valgrind = ["valgrind", "--log-file=log", "--tool=cachegrind", "--cache-sim=no"]
    program = [environment / "bin" / "python", "-P", Path(__file__).with_name("large_dag.py")]
    # Python keeps these among its small objects, so they move every name that it loads afterwards.
    padding = {f"PADDING_{n}": "x" * (n % 70) for n in range(seed * 137)}
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        env = isolated_environment(home, f"sqlite:///{home}/unused.db", {}) | padding
        command = [*valgrind, *map(str, program), *itertools.chain(*rounds.values())]
        subprocess.run(command, env=env | {"PYTHONHASHSEED": str(seed)}, cwd=home, check=True)

        def read(name: str) -> Counts:
            so_far = {mark: int((home / f"{name}-{mark}.count").read_text().split()[-1]) for mark in _MARKS}
            return {step: so_far[step] - so_far[before] for before, step in itertools.pairwise(_MARKS)}

        return {kind: list(map(read, names)) for kind, names in rounds.items()}


def run() -> list[Figure]:
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        seeds = range(PROCESSES)
        processes = {
            "ours": [threads.submit(_count, INSTALLED, ("plain", "cancel_on"), seed) for seed in seeds],
            "stock": [threads.submit(_count, STOCK, ("plain",), seed) for seed in seeds],
            "again": [threads.submit(_count, STOCK, ("plain",), PROCESSES + seed) for seed in seeds],
        }

    def lowest(side: str, kind: str, steps: tuple[str, ...]) -> int:
        rounds = [counts for process in processes[side] for counts in process.result()[kind]]
        return sum(min(counts[step] for counts in rounds) for step in steps)

    def over_stock(name: str, kind: str, steps: tuple[str, ...], at_most: float) -> Figure:
        ours = lowest("ours", kind, steps)
        stock, again = (lowest(side, "plain", steps) for side in ("stock", "again"))
        detail = f"{ours / 1e6:,.1f} million instructions, stock {stock / 1e6:,.1f}"
        return Figure(f"{name}, over stock", ours / stock - 1, again / stock - 1, at_most, "{:+.2%}", detail)

    return [
        over_stock("500 tasks: build, serialize and load", "plain", ("build", "serialize", "load"), 0.007),
        *(
            over_stock(f"500 tasks with cancel_on: {step}", "cancel_on", (step,), 0.05)
            for step in ("serialize", "load", "hash")
        ),
    ]

"""``import airflow``, with the package and without."""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from webhooks_devel.benchmarks.figures import Figure, check, interleaved, ratio
from webhooks_devel.benchmarks.rig import INSTALLED, STOCK
from webhooks_devel.environment import isolated_environment

ROUNDS = 40

_PROGRAM = """
import airflow, resource, sys, time
attached = "airflow_webhooks.shared.startup" in sys.modules
print(time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, attached)
"""


def run() -> list[Figure]:
    environments = {"ours": INSTALLED, "stock": STOCK, "again": STOCK}
    seconds, memory = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as home:
        env = isolated_environment(Path(home), f"sqlite:///{home}/unused.db", {})

        def measure(side: str) -> tuple[str, float, float]:
            command = [str(environments[side] / "bin" / "python"), "-c", _PROGRAM]
            used, peak, attached = subprocess.check_output(command, env=env, cwd=home, text=True).split()[-3:]
            check(f"Seams declared on the side {side}", attached, str(side == "ours"))
            return side, float(used), float(peak)

        for side in environments:  # Fills the caches.
            measure(side)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            for side, used, peak in threads.map(measure, interleaved(environments, ROUNDS)):
                seconds[side].append(used)
                memory[side].append(peak)
    return [
        Figure(
            f"import airflow: {what}, over stock",
            ratio(samples["ours"], samples["stock"]) - 1,
            ratio(samples["again"], samples["stock"]) - 1,
            0.05,
            "{:+.1%}",
            ", stock ".join(form.format(statistics.median(samples[side])) for side in ("ours", "stock")),
        )
        for what, samples, form in (("CPU", seconds, "{:.3f} s"), ("memory", memory, "{:.1f} MiB"))
    ]

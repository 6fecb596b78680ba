"""Run the benchmarks, and hold their figures against the targets."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

from webhooks_devel.benchmarks.figures import figures_of, table

WITH_TARGETS = (
    "deliveries",
    "bystanders",
    "large_values",
    "endpoint",
    "fan_out",
    "cancels",
    "backlogs",
    "per_key",
    "sets",
    "crowds",
    "batches",
    "latency",
    "burst",
    "history",
    "gates",
    "statuses",
    "dags",
    "startup",
    "interfaces",
    "features",
    "commands",
)
NAMES = (*WITH_TARGETS, "feed", "poll_window")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: those with targets)")
    names = parser.parse_args().names or WITH_TARGETS
    if unknown := set(names) - set(NAMES):
        parser.error(f"There is no benchmark {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}.")

    figures, failed = [], []
    for name in names:
        print(f"== {name} (load average {os.getloadavg()[0]:.1f})", flush=True)
        began = time.monotonic()
        # A process can import Airflow for one database only.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                found = process.submit(figures_of, name).result()
            except Exception:  # The others' figures still count.
                traceback.print_exc()
                failed.append(name)
                found = []
        figures += found
        if missed := [figure for figure in found if not figure.met]:  # The whole table is half an hour away.
            print(table(missed))
        print(f"   took {time.monotonic() - began:.0f} s", flush=True)
    if figures:
        print(
            f"\nAirflow {version('apache-airflow-core')}, Python {platform.python_version()}, "
            f"{os.cpu_count()} {platform.machine()} cores\n\n{table(figures)}"
        )
    if failed:
        print(f"\nFAILED, with no figures: {', '.join(failed)}")
    return 0 if not failed and all(figure.met for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Starts Airflow on SQLite, tells each chapter, and ends every process again."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from importlib.metadata import version

from rich.console import Console

from webhooks_devel.databases import SQLite
from webhooks_devel.demo import checks, merges, previews, pushes
from webhooks_devel.demo.story import Story, StoryError
from webhooks_devel.environment import EXAMPLE_DAGS
from webhooks_devel.live import PASSWORDS, LiveAirflow

# A chapter has a DAG_FILE among the example Dags, and tell(story).
CHAPTERS = [previews, merges, pushes, checks]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="keep Airflow up afterwards, until Ctrl-C")
    keep = parser.parse_args().keep
    console = Console(highlight=False, markup=False, soft_wrap=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    console.print(f"Starting Airflow {version('apache-airflow-core')} on SQLite, in a temporary folder...")
    with (
        SQLite() as database,
        LiveAirflow(
            database.create_database(),
            dags=[EXAMPLE_DAGS / chapter.DAG_FILE for chapter in CHAPTERS],
            config={("workers", "min_heartbeat_interval"): 1},
        ) as airflow,
    ):
        story = Story(airflow, console)
        for chapter in CHAPTERS:
            console.print()
            console.rule(f"devel-common/dags/{chapter.DAG_FILE}")
            chapter.tell(story)
        console.print("\nAll of that happened, and was read back from Airflow.", style="bold green")
        if keep:
            console.print(f"Airflow is at {airflow.url}. Log in as admin, password {PASSWORDS['admin']}.")
            console.print("Ctrl-C stops it.")
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
        else:
            console.print("To look around in Airflow's UI, run: make demo KEEP=1")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (StoryError, TimeoutError) as error:
        sys.exit("\n".join([*getattr(error, "__notes__", ()), f"\nThe demo failed: {error}"]))

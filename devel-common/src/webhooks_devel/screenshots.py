"""Play a pull request on a live Airflow, and save its timeline for the README."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from webhooks_devel.browser import CHROMIUM, Window, chromium
from webhooks_devel.databases import SQLite
from webhooks_devel.environment import EXAMPLE_DAGS, ROOT
from webhooks_devel.github import REPOSITORY, Json, pull_request
from webhooks_devel.live import LiveAirflow

DAG_ID = "preview"


def play_pull_request(live: LiveAirflow, number: int, pause: float = 0) -> str:
    """Label it, push to it and close it, each once the step before has had its effect. Return the run."""

    def send(payload: Json) -> str:
        return live.github.send(payload).raise_for_status().json()["delivery_id"]

    run_id = live.wait_for_run_of(DAG_ID, send(pull_request("labeled", number, label="deploy-preview")))
    for task_id in ("e2e", "serve"):
        live.wait_for_task(DAG_ID, run_id, task_id, "running")
    time.sleep(pause)
    send(pull_request("synchronize", number, sha="c0ffee1".ljust(40, "0")))
    live.wait_for_task(DAG_ID, run_id, "e2e", "skipped")
    time.sleep(pause)
    send(pull_request("closed", number))
    live.wait_for_run(DAG_ID, run_id, "failed")
    return run_id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=ROOT / "docs" / "images" / "timeline.png")
    target = parser.parse_args().to
    if not CHROMIUM:
        parser.error("chromium is not on PATH")
    with (
        SQLite() as database,
        LiveAirflow(database.create_database(), dags=[EXAMPLE_DAGS / "preview.py"]) as live,
    ):
        play_pull_request(live, 42, pause=8)
        with chromium() as browser:
            window = Window(
                browser, live.url, viewport={"width": 1360, "height": 900}, device_scale_factor=1.25
            )
            window.open_feed()
            window.frame.get_by_role("link", name=f"{REPOSITORY}#42").first.click()
            window.frame.locator("main:has(.timeline)").screenshot(path=target)
    print(f"Saved {target} ({target.stat().st_size // 1000} KB)")


if __name__ == "__main__":
    main()

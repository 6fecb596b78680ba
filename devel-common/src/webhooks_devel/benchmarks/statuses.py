"""Commit statuses, live: how soon a change shows, what a burst writes, and what settled statuses cost."""

from __future__ import annotations

import statistics
import time
from collections import Counter

from webhooks_devel import github
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, ratio
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

CHANGES, PUSHES, SETTLED = 3, 20, 10_000
WINDOWS, WINDOW_SECONDS = 5, 6

_NAME = "airflow/preview"
_DAG = """
from airflow.sdk import DAG, BaseOperator

from airflow_webhooks.sdk import CommitStatus, PerKey, WebhookMatch, WebhookTopic

with DAG(
    "preview",
    schedule=WebhookTopic("github/*/pull_request/synchronize"),
    cancel_on=WebhookMatch("github", events=["pull_request"], match={"action": "closed"}),
    webhook_runs=PerKey(overlap="replace"),
    webhook_status=CommitStatus("github_default"),
):
    BaseOperator(task_id="deploy", pool="closed")
"""


def _send(live: LiveAirflow, action: str, number: int, sha: str) -> None:
    live.github.send(github.pull_request(action, number, sha=sha)).raise_for_status()


def _seconds_to_show(live: LiveAirflow, action: str, number: int, sha: str, state: str) -> float:
    """From sending the delivery, so with the start or the cancel itself."""
    began, host = time.monotonic(), live.statuses
    _send(live, action, number, sha)
    wait_until(f"the check to be {state}", lambda: state in host.states(sha), interval=0.02)
    return next(at for of, _, shown, at in host.history if (of, shown.state) == (sha, state)) - began


def _changes(live: LiveAirflow) -> list[float]:
    seconds = []
    for number in load.new_numbers(CHANGES):
        sha = f"{number:040x}"
        seconds.append(_seconds_to_show(live, "synchronize", number, sha, "in_progress"))
        seconds.append(_seconds_to_show(live, "closed", number, sha, "cancelled"))
    return seconds


def _burst(live: LiveAirflow) -> Counter[str]:
    """Return the number of writes for each commit."""
    [number], host = load.new_numbers(1), live.statuses
    commits = [f"{number:020x}{push:020x}" for push in range(PUSHES)]
    for sha in commits:
        _send(live, "synchronize", number, sha)
        time.sleep(0.1)
    _seconds_to_show(live, "closed", number, commits[-1], "cancelled")
    wait_until("the end of every check", lambda: all(map(host.states, commits)) and not host.open_ones())
    check("Check runs", sum(len(host.checks_of(sha, _NAME)) for sha in commits), PUSHES)
    return Counter(sha for sha, *_ in host.history if sha in commits)


def _add_settled(url: str) -> None:
    run_id = sql(url, "SELECT min(run_id) FROM webhook_status")
    which, copy_id = f"run_id = '{run_id}'", "'copy ' || n"
    entry_id = sql(url, f"SELECT min(entry_id) FROM webhook_status WHERE {which}")
    with connect(url) as database:
        copy_rows(database, "dag_run", which, {"id": "n", "run_id": copy_id}, SETTLED)
        entries = {"id": "n", "status_id": "md5(n::text)", "run_id": copy_id, "inbound_delivery_id": "n"}
        copy_rows(database, "webhook_status_entry", f"id = {entry_id}", entries, SETTLED)
        statuses = {"id": "md5(n::text)", "head_sha": "md5(n::text)", "entry_id": "n", "run_id": copy_id}
        copy_rows(database, "webhook_status", f"entry_id = {entry_id}", statuses, SETTLED)
    sql(url, "ANALYZE")


def _idle(rig: Rig, url: str) -> Figure:
    urls = (rig.copy(url, "few"), rig.copy(url, "control"), url)
    _add_settled(url)
    sides = [rig.airflow(one) for one in urls]
    for side in sides:
        side.start("scheduler-1")
    is_at_it = "SELECT held_until > now() FROM webhook_job WHERE name = 'statuses'"
    wait_until("the jobs to run", lambda: all(sql(one, is_at_it) for one in urls), interval=0.5)
    time.sleep(WINDOW_SECONDS)  # The first sweep, and the compiling of statements.
    windows = []
    for _ in range(WINDOWS):
        # The database does most of a look, so its processes count too.
        meters = [[cpu_meter(pid) for pid in _processes(side)] for side in sides]
        time.sleep(WINDOW_SECONDS)
        windows.append([sum(meter() for meter in of_side) for of_side in meters])
    few, control, settled = zip(*windows, strict=True)
    check("Requests to the host", [side.statuses.requests for side in sides], [[], [], []])
    detail = f"{statistics.median(few) / WINDOW_SECONDS * 1000:.0f} ms a second without them"
    name = f"An idle scheduler's and its database's CPU with {SETTLED:,} settled statuses"
    return Figure(name, ratio(settled, few), ratio(control, few), 1.15, "{:.2f}x", detail)


def _processes(side: LiveAirflow) -> list[int]:
    others = "datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
    backends = sql(side.database_url, f"SELECT array_agg(pid) FROM pg_stat_activity WHERE {others}")
    return [side.processes["scheduler-1"].pid, *backends]


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAG)
        url = live.database_url
        sql(url, "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('closed', 0, false)")
        live.start("api-server", "scheduler-1")
        _seconds_to_show(live, "synchronize", 10**6, "f" * 40, "in_progress")  # The scheduler has started.
        _seconds_to_show(live, "closed", 10**6, "f" * 40, "cancelled")
        changes, changes_again = _changes(live), _changes(live)
        writes, writes_again = _burst(live), _burst(live)
        is_settled = "SELECT count(due_at) = 0 FROM webhook_status"
        live.wait_until("the last write to be stored", lambda: sql(url, is_settled))
        live.stop()
        sql(url, "DELETE FROM webhook_job")
        return [
            Figure(
                f"From a delivery to its check at the host, slowest of {len(changes)}",
                max(changes),
                max(changes_again),
                2,
                "{:.2f} s",
                f"median {statistics.median(changes):.2f} s",
            ),
            Figure(
                f"Most writes for one commit in a burst of {PUSHES} pushes",
                max(writes.values()),
                max(writes_again.values()),
                4,
                "{:.0f}",
                f"{writes.total()} in all",
            ),
            _idle(rig, url),
        ]

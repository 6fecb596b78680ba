"""One soak: start Airflow, send the traffic and crash things, let it settle, and check."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import random
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from webhooks_devel.code_hosts import GitHubHost, Reply
from webhooks_devel.databases import Postgres
from webhooks_devel.environment import EXAMPLE_DAGS, Config
from webhooks_devel.live import LiveAirflow
from webhooks_devel.marks import Marks
from webhooks_devel.releases import RELEASES, install_release
from webhooks_devel.soak import traffic
from webhooks_devel.soak.checker import Checker
from webhooks_devel.soak.evidence import Evidence, read_state
from webhooks_devel.soak.sender import LAKE, SHARED_BY_TEAMS, SHOP, Sender
from webhooks_devel.soak.supervisor import DATABASE, Supervisor
from webhooks_devel.status_hosts import Fault, GitHubStatuses
from webhooks_devel.waiting import wait_until


@dataclass(frozen=True)
class Form:
    deliveries: int
    sending_seconds: float
    crashes: tuple[str, ...]
    bound_seconds: int
    pgbouncer: bool = False
    upgrade: bool = False
    teams: bool = False


_EACH_KIND = ("webhooks-1", "scheduler-1", "api-server", "dag-processor", DATABASE)
SHORT = Form(400, 25, _EACH_KIND, bound_seconds=540)
FULL = Form(5000, 240, (*_EACH_KIND, "webhooks-2", "scheduler-2", "webhooks-1", "scheduler-1"), 1200)

_CONFIG: Config = {
    ("core", "parallelism"): 5,
    ("core", "killed_task_cleanup_time"): 5,
    # A callback that comes while its file is being parsed waits for the next parse.
    ("dag_processor", "min_file_process_interval"): 20,
    ("webhooks", "early_delivery_ttl"): 3600,
    ("webhooks", "recovery_interval"): 5,
    ("workers", "min_heartbeat_interval"): 2,
    # Airflow is to notice dead schedulers and workers soon.
    ("scheduler", "scheduler_heartbeat_sec"): 2,
    ("scheduler", "scheduler_health_check_threshold"): 20,
    ("scheduler", "orphaned_tasks_check_interval"): 5,
    ("scheduler", "task_instance_heartbeat_timeout"): 30,
    ("scheduler", "task_instance_heartbeat_timeout_detection_interval"): 5,
}
_BURST = 10
_CRASHES_END_AT = 0.6  # The rest of the traffic shows whether memory is flat.
_CRASHES_END_AT_AFTER_UPGRADE = 0.83
_STALLED_SECONDS = 90
_DAGS = EXAMPLE_DAGS / "soak"


def soak(form: Form, seed: int, home: Path) -> Evidence:
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(Postgres(durable=True))
        url = database.create_database()
        host = stack.enter_context(GitHubHost(lambda *_: 0))
        statuses = stack.enter_context(GitHubStatuses())
        statuses.usual_fault = functools.partial(_fault, statuses, random.Random(seed))
        venv = home / "venv"  # The upgrade turns this link.
        if form.upgrade:
            (home / "release").mkdir()
        venv.symlink_to(install_release(RELEASES[-1], home / "release") if form.upgrade else sys.prefix)
        airflow = LiveAirflow(
            stack.enter_context(database.behind_pgbouncer(url)) if form.pgbouncer else url,
            dags=[_DAGS],
            webhooks={"github": host.extras, "shop": SHOP, "lake": LAKE}
            | ({"teams": SHARED_BY_TEAMS} if form.teams else {}),
            connections={"app": statuses.app_connection, "token": statuses.connection},
            config={**_CONFIG, **(_config_of_teams(home) if form.teams else {})},
            schedulers=2,
            webhook_servers=2,
            venv=venv,
            home=home,
        )
        stack.callback(airflow.close)
        _start(form, airflow)
        airflow.api.request("POST", "/pools", {"name": "no_slots", "slots": 0})
        supervisor = Supervisor(airflow, database)
        sender = Sender([airflow.urls["webhooks-1"], airflow.urls["webhooks-2"]], host, home / "sender.jsonl")
        stack.callback(sender.close)

        upgraded_at = None

        def upgrade() -> None:
            nonlocal upgraded_at
            with supervisor.all_killed():
                venv.unlink()
                venv.symlink_to(sys.prefix)
                _add_newer_dags(form, airflow)
                airflow.cli("db", "migrate")
                airflow.cli("dags", "reserialize")
                upgraded_at = time.time()

        _send(form, seed, sender, supervisor, airflow.marks, upgrade)
        statuses.usual_fault = lambda: None
        statuses.land()
        engine = sa.create_engine(url, poolclass=sa.NullPool)

        def gather() -> Evidence:
            sender.run_jobs(airflow.marks.read("jobs"))  # Tasks are still being retried.
            attempts, calls = list(sender.attempts), list(sender.calls)  # First, as recovery goes on.
            state = read_state(engine, airflow.marks)
            written = {(sha, name) for sha, name, *_ in list(statuses.history)}
            shown = {which: now.state for which in written if (now := statuses.shows(*which))}
            outages, memory = supervisor.outages, supervisor.memory
            return Evidence(attempts, outages, memory, state, shown, statuses.open_ones(), calls, upgraded_at)

        return _settle(gather, supervisor)


def _config_of_teams(home: Path) -> Config:
    """A Dag belongs to the team of its bundle."""
    local = {"classpath": "airflow.dag_processing.bundles.local.LocalDagBundle"}
    bundles = [{"name": "dags-folder", "kwargs": {}, **local}]
    for team in traffic.TEAMS:
        (home / team).mkdir()
        bundles.append({"name": team, "team_name": team, "kwargs": {"path": str(home / team)}, **local})
    return {("core", "multi_team"): True, ("dag_processor", "dag_bundle_config_list"): json.dumps(bundles)}


def _add_newer_dags(form: Form, airflow: LiveAirflow) -> None:
    shutil.copy(_DAGS / "newer" / "soak_newer_dags.py", airflow.dags_folder)
    for team in traffic.TEAMS if form.teams else ():
        shutil.copy(_DAGS / "newer" / f"soak_{team}.py", airflow.home / team)


def _start(form: Form, airflow: LiveAirflow) -> None:
    airflow.cli("db", "migrate")
    for team in traffic.TEAMS if form.teams else ():
        airflow.cli("teams", "create", team)
    if not form.upgrade:
        _add_newer_dags(form, airflow)
    airflow.start()
    airflow.wait_for_dags()
    if form.teams and not form.upgrade:
        airflow.wait_until(
            "the teams' Dags", lambda: {dag["dag_id"] for dag in airflow.api.dags()} >= {*traffic.TEAMS}
        )


def _fault(host: GitHubStatuses, chance: random.Random) -> Fault:
    """The host fails, hangs, forgets to answer, and carries out requests long after later ones."""
    if chance.random() < 0.03:
        host.land()
    limited = Reply(403, {"message": "You have exceeded a secondary rate limit"}, {"Retry-After": "2"})
    faults: list[Fault] = [None, Reply(502), limited, "forget", "late", 1.5, 16.0]
    return chance.choices(faults, [85, 5, 1, 4, 3, 1.7, 0.3])[0]


class Schedule(NamedTuple):
    bursts: list[list[traffic.Delivery]]
    cued: list[traffic.Delivery]
    crashes: dict[int, str]  # The process, by the number of the burst.
    upgrade_after: int | None


def schedule(form: Form, seed: int) -> Schedule:
    deliveries = traffic.plan(seed, form.deliveries, upgrade=form.upgrade, teams=form.teams)
    cued = [delivery for delivery in deliveries if delivery.cue is not None]
    uncued = [delivery for delivery in deliveries if delivery.cue is None]
    bursts = [uncued[start : start + _BURST] for start in range(0, len(uncued), _BURST)]
    chance = random.Random(seed)

    def spread(names: Sequence[str], start: float, end: float) -> dict[int, str]:
        order = enumerate(chance.sample(names, len(names)), 1)
        return {round(start + (end - start) * number / len(names)): name for number, name in order}

    if not form.upgrade:
        return Schedule(bursts, cued, spread(form.crashes, 0, len(bursts) * _CRASHES_END_AT), None)
    half_way = [delivery.is_newer for delivery in uncued].index(True) // _BURST - 1
    # The newer stories are to meet each kind of crash.
    before = spread(form.crashes[len(_EACH_KIND) :], 0, half_way * 0.8)
    after = spread(_EACH_KIND, half_way, len(bursts) * _CRASHES_END_AT_AFTER_UPGRADE)
    return Schedule(bursts, cued, before | after, half_way)


def _send(
    form: Form, seed: int, sender: Sender, supervisor: Supervisor, marks: Marks, upgrade: Callable[[], None]
) -> None:
    bursts, cued, crashes, upgrade_after = schedule(form, seed)

    def look() -> bool:
        sender.run_jobs(marks.read("jobs"))
        at_work = set(map(traffic.event_of, marks.read("at work")))
        for delivery in [delivery for delivery in cued if delivery.cue in at_work]:
            cued.remove(delivery)
            sender.send(delivery)
        return supervisor.look()

    def wait_for(what: str, condition: Callable[[bool], bool]) -> None:
        wait_until(what, lambda: condition(look()), interval=0.05)

    wait_for("Airflow to start", bool)
    for number, burst in enumerate(bursts):
        due = time.monotonic() + form.sending_seconds / len(bursts)
        if number in crashes or number == upgrade_after:
            wait_for("the last crash to be over", bool)
        for delivery in burst:
            sender.send(delivery)
        if number in crashes or number == upgrade_after:
            # In the middle of the burst.
            wait_until("an answer", lambda: sender.unfinished() < _BURST, interval=0.005)
        if number == upgrade_after:
            print(f"Upgrading after {number * _BURST} deliveries", flush=True)
            upgrade()
            wait_for("the upgrade to be over", bool)
        if name := crashes.get(number):
            print(f"Crashing {name} after {number * _BURST} deliveries", flush=True)
            supervisor.crash(name)
        wait_for("room to send", lambda _: time.monotonic() > due and sender.unfinished() < 100)  # noqa: B023
    while left := len(cued):
        wait_for("a task to be at work", lambda _: len(cued) < left)
    wait_for("the last answers", lambda at_work: at_work and not sender.unfinished())


def _settle(gather: Callable[[], Evidence], supervisor: Supervisor) -> Evidence:
    """Return the evidence once it has been clean three times in a row, or has stopped getting better."""
    fewest, improved_at, clean = float("inf"), time.monotonic(), 0
    for tick in itertools.count():
        supervisor.look()
        time.sleep(0.5)
        if tick % 4:
            continue
        evidence = gather()
        breaches = Checker(evidence).breaches
        count = len(breaches)
        clean = 0 if count else clean + 1
        if count < fewest:
            fewest, improved_at = count, time.monotonic()
        if breaches and tick % 40 == 0:
            print(f"Settling: {count} to go, such as {breaches[-1].detail[:400]}", flush=True)
        if clean == 3 or time.monotonic() > improved_at + _STALLED_SECONDS:
            break
    return evidence

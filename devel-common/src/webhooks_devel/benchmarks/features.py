"""
The CPU that markers, groups, statuses, callbacks, ``about=`` and teams take through each interface.

As in ``interfaces``, all runs in this process, at a usual size and at ten times that. ``multi_team`` is on
throughout. The Dags belong to the team red, and a member of that team opens the routes and pages.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from webhooks_devel import github, senders
from webhooks_devel.benchmarks.figures import Figure, check
from webhooks_devel.benchmarks.interfaces import STORED, Work, measure
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, import_airflow_as, sql

_TEAMS = {"red": ["my-org/*", "lake", "lake/**"], "blue": ["blue-org/*"]}
_WEBHOOKS = {name: {"source_type": name, "teams": _TEAMS} for name in ("github", "s3")}
_MOST_STEPS = 100

_numbers = itertools.count(1)


class Site:
    """One Airflow, with its endpoint, scheduler, commands and pages in this process."""

    def __init__(self, rig: Rig) -> None:
        live = rig.airflow(webhooks=_WEBHOOKS, config={("core", "multi_team"): True})
        live.cli("db", "migrate")
        import_airflow_as(live)
        from airflow.api_fastapi.app import cached_app, get_auth_manager
        from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
        from airflow.jobs.job import Job
        from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
        from airflow.models.dagbundle import DagBundleModel
        from airflow.models.team import Team
        from airflow.utils.session import create_session
        from fastapi.testclient import TestClient

        with create_session() as session:
            for name in _TEAMS:
                session.add(bundle := DagBundleModel(name=name))
                bundle.teams = [Team(name=name)]
        self.url, self.host, self._runner = live.database_url, live.statuses, SchedulerJobRunner(Job())
        job = self._runner.job  # Or ``explain`` would stop at there being no scheduler.
        job.prepare_for_execution()
        sql(self.url, "UPDATE job SET latest_heartbeat = now() + interval '1 hour'")
        self._client = TestClient(cached_app(apps="core"), base_url="http://testserver/inbound-webhooks")
        member = SimpleAuthManagerUser(username="somebody", role="op", teams=["red"])
        self._client.headers["Authorization"] = f"Bearer {get_auth_manager().generate_jwt(member)}"

    def store(self, *dags: Any) -> None:
        from webhooks_devel.components import write_dags

        write_dags(*dags, bundle="red")

    def send(self, deliveries: list[Any], outcome: str) -> list[int]:
        from airflow_webhooks.core.dispatch import process_deliveries

        receipts = process_deliveries(deliveries)
        check("Outcomes", Counter(one.outcome for one in receipts), {outcome: len(deliveries)})
        return [one.inbound_delivery_id for one in receipts]

    def write_files(self, names: list[str], outcome: str = "accepted") -> list[int]:
        now = datetime.now(UTC).isoformat()
        records = {"Records": [senders.s3_record(name, time=now) for name in names]}
        return self.send(senders.read_all(senders.make_webhook("s3", teams=_TEAMS), records), outcome)

    def send_pull_requests(self, payloads: list[Any], outcome: str = "accepted") -> list[int]:
        from webhooks_devel.stage import github_delivery

        read = partial(github_delivery, teams=_TEAMS)
        return self.send([read(one, delivery_id=f"guid-{next(_numbers)}") for one in payloads], outcome)

    def count(self, rows: str) -> int:
        from airflow.utils.session import create_session
        from sqlalchemy import text

        with create_session(scoped=False) as session:
            return session.scalar(text(f"SELECT count(*) FROM {rows}"))

    def schedule_until(self, rows: str, expected: int) -> None:
        """Take our part of the scheduler's rounds, until there are so many rows."""
        from airflow.utils.session import create_session

        from airflow_webhooks.core.handover.sending import leaving_batches_unloaded
        from airflow_webhooks.core.scheduler import SchedulerHooks

        for _ in range(_MOST_STEPS):
            with leaving_batches_unloaded(), create_session(scoped=False) as session:
                SchedulerHooks(self._runner).before_scheduling(session=session)
            if (found := self.count(rows)) >= expected:
                break
        check(rows, found, expected)

    def command(self, expected: str, *arguments: object) -> None:
        from webhooks_devel.commands import airflow

        said = "".join(airflow("webhooks", *arguments))
        check(f"{arguments[0]} says {expected!r} in {said[:500]!r}", expected in said, True)

    def get(self, expected: str, path: str, **query: Any) -> None:
        said = self._client.get(path, params=query).raise_for_status().text
        check(f"{path} says {expected!r} in {said[-1500:]!r}", expected in said, True)

    def confirm(self, expected: str, path: str, **body: Any) -> Callable[[], None]:
        """Make a dialog's dry run, and return what its button then does."""
        shown = self._client.post(path, json=body | {"dry_run": True}).raise_for_status().json()

        def press() -> None:
            said = self._client.post(path, json=body | {"confirmation": shown["confirmation"]}).text
            check(f"{path} says {expected!r} in {said[-500:]!r}", expected in said, True)

        return press

    def set_runs(self, dag_id: str, state: str) -> None:
        sql(self.url, f"UPDATE dag_run SET state = '{state}' WHERE dag_id = '{dag_id}'")

    def run_of(self, dag_id: str) -> str:
        return sql(self.url, f"SELECT run_id FROM dag_run WHERE dag_id = '{dag_id}' ORDER BY id DESC")


def _loader(dag_id: str, **per_key: Any) -> Any:
    from airflow_webhooks.sdk import Glob, PerKey, WebhookTopic
    from webhooks_devel.dags import preview

    files = WebhookTopic(f"s3/lake/{dag_id}/*/ObjectCreated", key=["bucket", "folder"])
    runs = PerKey(overlap="queue", until={"object": Glob("**/_SUCCESS")}, **per_key)
    return preview(dag_id, schedule=files, cancel_on=None, webhook_runs=runs)


def _previewer(dag_id: str, repository: str, action: str, group: str, **arguments: Any) -> Any:
    from airflow_webhooks.sdk import CommitStatus, PerKey, WebhookTopic
    from webhooks_devel.dags import preview

    return preview(
        dag_id,
        schedule=WebhookTopic(f"github/{repository}/pull_request/{action}"),
        webhook_runs=PerKey(overlap="replace", group=group),
        webhook_status=CommitStatus("github_default"),
        max_active_runs=1000,
        **{"cancel_on": None} | arguments,
    )


def _closed(repository: str) -> Any:
    from airflow_webhooks.sdk import WebhookMatch

    return WebhookMatch(
        "github", events=["pull_request"], match={"action": "closed", "repository": repository}
    )


def _push(repository: str, number: int) -> Any:
    sha = f"{next(_numbers):07x}".ljust(40, "f")
    return github.pull_request("synchronize", number, repository=repository, sha=sha)


def requests(site: Site, events: int) -> Work:
    """The Dag is paused, so that what it collects costs the other rounds no runs."""
    dag = _loader(dag_id := f"collect_{next(_numbers)}")
    dag.is_paused_upon_creation = True
    site.store(dag)
    names = [f"{dag_id}/dt={n % 30}/{n}.csv" for n in range(events)]
    yield "a team's files that await markers", partial(site.write_files, names)


def folder(site: Site, files: int) -> Work:
    site.store(_loader(dag_id := f"load_{next(_numbers)}"))
    first, *_ = site.write_files([f"{dag_id}/dt=1/{n}.csv" for n in range(files - 1)])
    key, filed = f"lake,{dag_id}/dt=1", f"inbound_key_queue WHERE dag_id = '{dag_id}'"
    yield "scheduler: collect", partial(site.schedule_until, f"{filed} AND deliveries = {files - 1}", 1)
    yield "check", partial(site.command, dag_id, "check", "s3")
    yield "explain a waiting file", partial(site.command, "marker", "explain", f"record:{first}")
    yield "cancel --dry-run", partial(site.command, dag_id, "cancel", "s3", f"--key={key}", "--dry-run")
    yield "the cancel dialog", partial(site.get, dag_id, "cancel", webhook="s3", key=key)
    yield "the feed", partial(site.get, f"{dag_id}/dt=1", "deliveries", webhook="s3")
    yield "the Dag's tab", partial(site.get, f"{dag_id}/dt=1", "dag", dag_id=dag_id)
    [marker] = site.write_files([f"{dag_id}/dt=1/_SUCCESS"])
    taken = f"dagrun_asset_event JOIN dag_run ON id = dag_run_id WHERE dag_id = '{dag_id}'"
    yield "scheduler: start the batch", partial(site.schedule_until, taken, files)
    run_id = site.run_of(dag_id)
    yield "explain the marker", partial(site.command, dag_id, "explain", f"record:{marker}")
    yield "export", partial(site.command, "_SUCCESS", "export", f"record:{marker}", "--file=-")
    yield "the marker's page", partial(site.get, dag_id, f"deliveries/{marker}")
    yield (
        "its timeline",
        partial(site.get, dag_id, "timeline", correlation_key=f"lake/{dag_id}/dt=1/_SUCCESS"),
    )
    yield "the run's tab", partial(site.get, f"{dag_id}/dt=1", "run", dag_id=dag_id, run_id=run_id)
    site.set_runs(dag_id, "success")
    would = f"This would replay {files} "
    yield "the replay dialog", partial(site.get, would, "replay", dag_id=dag_id, run_id=run_id)
    press = site.confirm(f"Replayed {files} ", "api/replays", dag_id=dag_id, run_id=run_id, again=True)
    yield "its confirmation", press
    sql(site.url, "DELETE FROM inbound_event_queue")  # Or the next round would start these.
    site.set_runs(dag_id, "queued")
    yield "the cancel's confirmation", site.confirm(dag_id, "api/cancels", webhook="s3", key=key)
    yield "scheduler: cancel", partial(site.schedule_until, _failed(dag_id), 1)


def _failed(dag_id: str) -> str:
    return f"dag_run WHERE dag_id = '{dag_id}' AND state = 'failed'"


def previews(site: Site, count: int) -> Work:
    """Two reporting Dags share a group. Each of many pull requests gets a push, and then one gets many."""
    from airflow_webhooks.core.db.transactions import in_transaction
    from airflow_webhooks.core.statuses.deriving import derive_all
    from airflow_webhooks.core.statuses.writing import Writer

    name = f"web-{next(_numbers)}"
    repository, build, destroy = f"my-org/{name}", f"build-{name}", f"destroy-{name}"
    site.store(
        _previewer(build, repository, "synchronize", name, cancel_on=[_closed(repository)]),
        _previewer(destroy, repository, "closed", name),
    )

    def derive(statuses: int) -> None:
        in_transaction(lambda session: derive_all(session=session))
        check("Statuses", site.count(f"webhook_status WHERE shown_dag_id LIKE '%-{name}'"), statuses)

    def write() -> None:
        writer = Writer("github_default", "red")
        writer.write_due(threading.Event())
        writer.close()
        unwritten = f"webhook_status WHERE shown_dag_id = '{build}' AND due_at IS NOT NULL"
        check("Unwritten statuses", (site.count(unwritten), site.host.refused), (0, []))

    pushes = [_push(repository, n + 1) for n in range(count)]
    yield "endpoint: a push to each", partial(site.send_pull_requests, pushes)
    yield "scheduler: start each", partial(site.schedule_until, f"dag_run WHERE dag_id = '{build}'", count)
    yield "statuses: derive", partial(derive, count)
    yield "statuses: write, with the host's part", write
    yield "check", partial(site.command, build, "check", "github")
    yield "the feed", partial(site.get, repository, "deliveries", webhook="github")
    yield "the Dag's tab", partial(site.get, repository, "dag", dag_id=build)
    yield "/api/commit-statuses", partial(site.get, "queued", "api/commit-statuses", dag_id=build)
    yield "/api/recent-runs", partial(site.get, "{", "api/recent-runs", dag_id=build)
    again = ("replay", f"--dag-id={build}", f"--key={repository}#*", "--again", "--dry-run")
    site.set_runs(build, "success")
    yield "replay --again --dry-run", partial(site.command, f"{count}  Queued for a run", *again)
    site.set_runs(build, "queued")

    closes = [github.pull_request("closed", n + 1, repository=repository) for n in range(count)]
    yield "endpoint: close each", partial(site.send_pull_requests, closes)
    cleaned = f"dag_run WHERE dag_id = '{destroy}'"
    yield "scheduler: cancel each, and start the group's next", partial(site.schedule_until, cleaned, count)
    yield "statuses: derive the ends", partial(derive, 2 * count)

    key, pushes = f"{repository}#{count + 1}", [_push(repository, count + 1) for _ in range(count)]
    *_, last = site.send_pull_requests(pushes)
    built = f"dag_run WHERE dag_id = '{build}'"
    yield "scheduler: pushes to one", partial(site.schedule_until, built, count + 1)
    yield "statuses: derive those", partial(derive, 3 * count)
    yield "explain", partial(site.command, build, "explain", f"record:{last}")
    yield "the search", partial(site.get, key, "deliveries", search=f"PR {count + 1}")
    yield "the key's timeline", partial(site.get, build, "timeline", correlation_key=key)
    yield "the run's tab", partial(site.get, key, "run", dag_id=build, run_id=site.run_of(build))
    yield "the cancel dialog", partial(site.get, build, "cancel", webhook="github", key=key)
    yield "its confirmation", site.confirm(build, "api/cancels", webhook="github", key=key)
    site.schedule_until(_failed(build), count + 1)
    derive(3 * count)
    sql(site.url, "UPDATE webhook_status SET due_at = NULL")  # Or the next round would write these too.


def group(site: Site, dags: int) -> Work:
    """Reporting Dags with a repository each, which all name the same group."""
    name = f"app-{next(_numbers)}"
    site.store(*(_previewer(f"{name}-{n}", f"my-org/{name}-{n}", "synchronize", name) for n in range(dags)))
    dag_id, repository = f"{name}-0", f"my-org/{name}-0"
    [record] = site.send_pull_requests([_push(repository, 1)])
    yield "explain", partial(site.command, dag_id, "explain", f"record:{record}")
    yield "scheduler: one start", partial(site.schedule_until, f"dag_run WHERE dag_id = '{dag_id}'", 1)
    site.send_pull_requests([_push(f"my-org/{name}-{n}", 2) for n in range(dags // 10)])
    started = f"dag_run WHERE dag_id LIKE '{name}-%'"
    yield "scheduler: a start in every tenth Dag", partial(site.schedule_until, started, dags // 10 + 1)
    yield "check", partial(site.command, dag_id, "check", "github")
    yield "the delivery's page", partial(site.get, dag_id, f"deliveries/{record}")
    yield "the Dag's tab", partial(site.get, f"{name}-1", "dag", dag_id=dag_id)
    site.set_runs(dag_id, "success")
    would = "This would replay 1 "
    yield "the replay dialog", partial(site.get, would, "replay", dag_id=dag_id, run_id=site.run_of(dag_id))
    site.set_runs(dag_id, "queued")
    yield "the cancel dialog", partial(site.get, dag_id, "cancel", webhook="github", key=f"{repository}#1")


def waits(site: Site, count: int) -> Work:
    """In one run, half of the tasks await a call and half a file."""
    from airflow.models import TaskInstance
    from airflow.sdk import DAG
    from airflow.utils.session import create_session
    from sqlalchemy import update

    from airflow_webhooks.core.waits.callbacks import find_callback, take_call
    from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
    from webhooks_devel.dags import Work as Task
    from webhooks_devel.waits import Try

    dag_id = f"jobs_{next(_numbers)}"
    with DAG(dag_id, schedule=WebhookTopic(f"s3/lake/{dag_id}/go/*/ObjectCreated")) as dag:
        for number in range(count):
            Task(task_id=f"t{number}")
    site.store(dag)
    site.write_files([f"{dag_id}/go/now"])
    site.schedule_until(f"dag_run WHERE dag_id = '{dag_id}'", 1)
    site.set_runs(dag_id, "running")
    with create_session(scoped=False) as session:
        start = update(TaskInstance).filter_by(dag_id=dag_id).values(state="running", try_number=1)
        tasks = [Try(one) for one in session.scalars(start.returning(TaskInstance.id))]
    called, gated = tasks[::2], tasks[1::2]
    names = [f"{dag_id}/dt={n}/_SUCCESS" for n in range(len(gated))]
    created = WebhookMatch("s3", events=["ObjectCreated"])

    def register_gates() -> None:
        for task, name in zip(gated, names, strict=True):
            task.register_gate(until=created, about=f"lake/{name}", lookback=timedelta(days=1))

    def call(status: str, outcome: str) -> None:
        for task in called:
            wait: Any = find_callback(task.url.partition("=")[2])
            check("A call's outcome", take_call(wait, {"status": status}, datetime.now(UTC)), outcome)

    yield "register the callbacks", lambda: [one.register_callback({"$.status": ["done"]}) for one in called]
    yield "register the gates", register_gates
    for task in tasks:
        task.park()
    run = {"dag_id": dag_id, "run_id": site.run_of(dag_id)}
    yield "endpoint: progress reports", partial(call, "busy", "no_subscribers")
    yield "check", partial(site.command, dag_id, "check", "s3")
    yield "/api/waits", partial(site.get, dag_id, "api/waits", dag_id=dag_id)
    yield "the run's tab", partial(site.get, "_SUCCESS", "run", **run)
    yield "the Dag's tab", partial(site.get, "_SUCCESS", "dag", dag_id=dag_id)
    yield "endpoint: calls that resume", partial(call, "done", "resumed_wait")
    yield "endpoint: files that open the gates", partial(site.write_files, names, "resumed_wait")
    check(
        "Resumed tasks", site.count(f"task_instance WHERE dag_id = '{dag_id}' AND state = 'scheduled'"), count
    )
    record = sql(site.url, "SELECT max(id) FROM inbound_delivery")
    yield "explain", partial(site.command, dag_id, "explain", f"record:{record}")
    yield "the feed", partial(site.get, dag_id, "deliveries")
    yield "the run's tab afterwards", partial(site.get, "_SUCCESS", "run", **run)
    yield "the run's timeline", partial(site.get, dag_id, "timeline", correlation_key=f"lake/{dag_id}/go/now")


def shared_webhook(site: Site, deliveries: int) -> Work:
    """Blue has heard a week of deliveries, and red's are all older."""
    from airflow_webhooks.core.deliveries.counts import store_counts

    if missing := max(0, deliveries - site.count("inbound_delivery WHERE heard_by LIKE '%blue%'")):
        own, record = (
            site.send_pull_requests([_push(repository, 41)], "early")[0]
            for repository in ("my-org/quiet", "blue-org/quiet")
        )
        first = deliveries * 100
        changed = dict.fromkeys(("repeat_key", "key_digest", "stable_digest"), f"md5(({first} + n)::text)")
        changed |= dict.fromkeys(("compressed_payload", "short_commit", "subject_digest"), "NULL")
        changed |= {"id": f"-{first} - n", "delivery_id": "'blue-' || n", "key_number": "n"}
        changed |= {"received_at": f"received_at - interval '6 days' * (n - 1000) / {missing}"}
        with connect(site.url) as database:
            copy_rows(database, "inbound_delivery", f"id = {record}", changed, missing - 1)
            older = "received_at = received_at - interval '6 days 1 hour'"
            database.exec_driver_sql(f"UPDATE inbound_delivery SET {older} WHERE id = {own}")
            database.exec_driver_sql("DELETE FROM inbound_hour")
            database.exec_driver_sql("ANALYZE inbound_delivery")
        store_counts(lambda: None)
    found = partial(site.get, "my-org/quiet#41")
    yield "/api/deliveries", partial(found, "api/deliveries", webhook="github", outcome="early")
    yield "the feed", partial(site.get, "my-org/", "deliveries", webhook="github")
    yield "the search for a number", partial(found, "deliveries", search="PR 41", outcome="early")
    yield "the search for a repository", partial(found, "deliveries", search="quiet")
    yield "/api/webhooks", partial(site.get, "github", "api/webhooks")
    yield "the webhooks' page", partial(site.get, "github", "webhooks")


def testing_kit(count: int) -> Work:
    from airflow.sdk import DAG, task

    from airflow_webhooks import testing

    def file(name: str) -> Any:
        return testing.make_delivery("s3", {"Records": [senders.s3_record(f"load/dt=1/{name}")]})

    files, marker, load = [file(f"{n}.csv") for n in range(count)], file("_SUCCESS"), _loader("load")
    build = _previewer("build", "my-org/web", "synchronize", "preview")
    pushes = [testing.make_delivery("github", _push("my-org/web", 1), event="pull_request") for _ in files]
    with DAG("job") as job:
        task.webhook_callback(task_id="job", match={"$.status": ["done"]}, timeout=timedelta(hours=1))(_job)()
    calls = [testing.make_call({"status": status}) for status in ["busy"] * (count - 1) + ["done"]]
    yield (
        "would_start, after files",
        lambda: check("", bool(testing.would_start(load, marker, after=files)), True),
    )
    yield "would_show, of pushes", lambda: check("Commits", len(testing.would_show(build, pushes)), count)
    yield "run_dag, with calls", lambda: check("State", testing.run_dag(job, then=calls).state, "success")


def _job(callback_url: str = "") -> str:
    return "job-1"


def run() -> list[Figure]:
    with Rig() as rig:
        site = Site(rig)
        sizes: list[tuple[str, Callable[[Site, int], Work], int, float]] = [
            ("A run with {:,} callbacks and gates", waits, 40, 2),
            ("Groups and statuses of {:,} pull requests", previews, 30, 2),
            ("A folder of {:,} files", folder, 100, 2),
            ("A group of {:,} Dags", group, 100, 2),
            ("A team's request of {:,} files", requests, 500, 1.5),
            ("A team's pages beside {:,} deliveries", shared_webhook, STORED, 2),
        ]
        figures = [
            measure(title, partial(work, site), size, most, rig, twice=False)
            for title, work, size, most in sizes
        ]
        return [*figures, measure("A Dag's test with {:,} deliveries", testing_kit, 20, 2, rig, twice=False)]

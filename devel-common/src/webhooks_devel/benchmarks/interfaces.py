"""
The CPU that each interface takes, at a usual size and at ten times that.

All runs in this process, so no figure includes the start of Python or the import of Airflow.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

import jwt
import pytest
import sqlalchemy as sa

from webhooks_devel import clouds, github, senders
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter
from webhooks_devel.benchmarks.rig import Rig, import_airflow_as, sql

STORED = int(os.environ.get("BENCH_DELIVERIES", 100_000))

Work = Iterator[tuple[str, Callable[[], object]]]
"""Calls by name. What comes between them is not timed, and each raises unless it has done its work."""

_numbers = itertools.count(1)


def sources(kilobytes: int) -> Work:
    from airflow_webhooks.core.connections.webhook import read_delivery
    from airflow_webhooks.core.sources.request import Request

    def read(webhook: Any, sent: Request) -> None:
        webhook.verify(request := Request(sent.headers, sent.body))
        found: Any = read_delivery(webhook, request, datetime.now(UTC))
        [delivery] = found if isinstance(found, list) else [found]
        check(f"{webhook.name} offers topics", bool(delivery.topics), True)

    note = {"text": 'Zoë said "ship it"\n', "url": "https://example.com/a/b?c=d", "size": 1.5, "seen": None}
    notes = {"notes": [note | {"id": n} for n in range(kilobytes * 8)]}
    token = jwt.encode(clouds.google_claims(), clouds.private_key(), "RS256", {"kid": "k1"})
    with pytest.MonkeyPatch.context() as patch:
        clouds.Clouds(patch)
        for name, (payload, event) in senders.TYPICAL.items():
            webhook, body = senders.make_webhook(name), json.dumps(payload | notes).encode()
            if name == "sns":
                message = senders.sns_message({"Records": [senders.s3_record() | notes]})
                sent = Request({}, json.dumps(clouds.signed_by_amazon(message)).encode())
            elif name == "pubsub":
                sent = Request({"Authorization": f"Bearer {token}"}, body)
            else:
                sent = webhook.signed_request(body, event=event)
            yield name, partial(read, webhook, sent)


def requests(events: int) -> Work:
    from airflow.sdk import Asset

    from airflow_webhooks.core.dispatch import process_deliveries
    from airflow_webhooks.sdk import Glob, WebhookMatch, WebhookTopic
    from webhooks_devel.components import write_dags
    from webhooks_devel.dags import preview

    def send(source: Any, body: Any, outcome: str) -> None:
        receipts = process_deliveries(senders.read_all(source, body))
        check("Outcomes", Counter(one.outcome for one in receipts), {outcome: events})

    files = WebhookTopic("s3/lake/*/ObjectCreated", match={"object": Glob("**.csv")})
    resolved = WebhookMatch("alertmanager", events=["resolved"])
    write_dags(
        preview("load", schedule=files, cancel_on=None),
        preview("mend", schedule=WebhookTopic("alertmanager/*/firing"), cancel_on=[resolved]),
        preview("route", schedule=Asset("orders"), cancel_on=None),
        preview("bill", schedule=WebhookTopic("hmac_json/*/job.done"), cancel_on=None),
    )
    ids, now = list(itertools.islice(_numbers, events)), datetime.now(UTC).isoformat()
    records = {"Records": [senders.s3_record(f"in/{n % 30}/{n}.csv", time=now) for n in ids]}
    yield "files that start a Dag", partial(send, "s3", records, "accepted")
    yield "the same again", partial(send, "s3", records, "duplicate")
    routed = senders.make_webhook("s3", asset_routes=[{"topic": "s3/*/ObjectCreated", "asset": "orders"}])
    records = {"Records": [senders.s3_record(f"in/{n % 30}/{n}.json", time=now) for n in ids]}
    yield "files that take an asset route", partial(send, routed, records, "accepted")
    alerts = {"alerts": [senders.alert(f"f{n}", "resolved", endsAt=now) for n in ids]}
    yield "alerts that cancel", partial(send, "alertmanager", alerts, "cancel_requested")
    yield "those again", partial(send, "alertmanager", alerts, "cancel_requested")
    jobs = [{"kind": "job.done", "id": n, "service": "eu", "job": {"id": n // 3}} for n in ids]
    yield "untimed events that share keys", partial(send, "hmac_json", jobs, "accepted")


def _closed(number: int) -> Any:
    from airflow_webhooks.sdk import Glob, WebhookMatch

    match: Any = {"action": "closed", "repository": f"my-org/app-{number}", "$.pull_request.title": Glob("*")}
    return WebhookMatch("github", events=["pull_request"], match=match)


def authoring(conditions: int) -> Work:
    """One Dag, with a task for each condition."""
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.sdk import DAG

    from airflow_webhooks import testing
    from webhooks_devel.components import write_dags
    from webhooks_devel.dags import LABELED

    def build() -> DAG:
        with DAG(f"wide_{next(_numbers)}", schedule=LABELED, is_paused_upon_creation=True) as dag:
            for number in range(conditions):
                EmptyOperator(task_id=f"t{number}", cancel_on=[_closed(number)])
        return dag

    labeled, closed = (
        testing.make_delivery("github", payload, event="pull_request")
        for payload in (
            github.pull_request("labeled", label="preview", repository="my-org/app-7"),
            github.pull_request("closed", repository="my-org/app-7"),
        )
    )
    dag = build()

    def would_cancel() -> None:
        check("Cancelled", list(testing.would_cancel(dag, closed, started_by=labeled).task_states), ["t7"])

    yield "import and store", lambda: write_dags(build())
    yield "would_start", lambda: check("Started", bool(testing.would_start(dag, labeled)), True)
    yield "would_cancel", would_cancel


class Fleet:
    """Dags with a repository each, of which all have had a delivery."""

    def __init__(self) -> None:
        self._size = 0

    def _grow(self, dags: int) -> None:
        from airflow_webhooks.core.dispatch import process_deliveries
        from airflow_webhooks.sdk import WebhookTopic
        from webhooks_devel.components import write_dags
        from webhooks_devel.dags import preview
        from webhooks_devel.stage import github_delivery

        new, self._size = range(self._size, dags), dags
        topic = "github/my-org/app-{}/pull_request/labeled"
        write_dags(
            *(
                preview(f"app_{n}", schedule=WebhookTopic(topic.format(n)), cancel_on=[_closed(n)])
                for n in new
            )
        )
        payloads = (
            github.pull_request("labeled", label="preview", repository=f"my-org/app-{n}") for n in new
        )
        process_deliveries([github_delivery(one, delivery_id=f"guid-{next(_numbers)}") for one in payloads])

    def work(self, dags: int) -> Work:
        from airflow.api_fastapi.app import cached_app
        from fastapi.testclient import TestClient

        from airflow_webhooks.core.dispatch import process_delivery
        from webhooks_devel.commands import airflow
        from webhooks_devel.stage import github_delivery

        if dags > self._size:
            self._grow(dags)
        payload = github.pull_request("closed", repository="my-org/app-7", title=str(next(_numbers)))
        record = process_delivery(github_delivery(payload)).inbound_delivery_id
        key, dry = "my-org/app-7#1", "--dry-run"

        def command(expected: str, *arguments: str) -> None:
            said = "".join(airflow("webhooks", *arguments))
            check(f"{arguments[0]} says {expected!r} in {said[:500]!r}", expected in said, True)

        for name, *arguments in (
            ("check", "app_1", "check", "github", "-o", "json"),
            ("check, as a table", "app_1", "check", "github"),
            ("explain", "app_7", "explain", f"record:{record}"),
            (
                "explain --data",
                "app_7",
                "explain",
                "github",
                "--event=pull_request",
                "--data",
                json.dumps(payload),
            ),
            ("deliveries", "cancel_requested", "deliveries", "github", "-o", "json"),
            ("replay", "app_8", "replay", "--dag-id=app_8", "--webhook=github", "--since=1h", dry),
            ("cancel", "app_8", "cancel", "github", "--key=my-org/app-8#1", dry),
            ("clean", "deliveries", "clean", dry, "-o", "json"),
        ):
            yield name, partial(command, *arguments)

        client = TestClient(cached_app(apps="core"), base_url="http://testserver/inbound-webhooks")
        token = client.get("http://testserver/auth/token").raise_for_status().json()["access_token"]
        client.headers["Authorization"] = f"Bearer {token}"

        def ask(path: str, expected: str, body: Any = None) -> None:
            said = client.request("POST" if body else "GET", path, json=body).raise_for_status().text
            check(f"{path} says {expected!r} in {said[:500]!r}", expected in said, True)

        for path, *rest in (
            ("api/webhooks", "github"),
            ("api/conditions", "app_"),
            ("api/topics?dag_id=app_7", "app-7"),
            ("api/runs-per-key?dag_id=app_7", "{"),
            ("api/waits", "waits"),
            ("api/refusals", "{"),
            ("api/deliveries", key),
            (f"api/deliveries/{record}", "app_7"),
            (
                "api/replays",
                "already_started",
                {"dag_id": "app_0", "webhook": "github", "since": "1h", "dry_run": True},
            ),
            ("api/cancels", "app_8", {"webhook": "github", "key": "my-org/app-8#1", "dry_run": True}),
            ("webhooks", "github"),
            (f"deliveries/{record}", "app_7"),
            ("dag?dag_id=app_7", "app-7"),
        ):
            yield "/" + path.partition("?")[0].replace(str(record), "N"), partial(ask, path, *rest)


def migration(rig: Rig, deliveries: int) -> Work:
    """From the first release. Each delivery that started a Dag has its event."""
    from airflow import settings
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.manager import WebhooksDBManager
    from webhooks_devel.records import insert_week

    later = {"key_number": "int", "short_commit": "int", "missed_paused_dag": "bool"}
    later |= {"repository_hash": "bigint", "branch_hash": "bigint"}
    with Session(settings.get_engine()) as session:
        manager = WebhooksDBManager(session)
        manager.drop_tables(session.connection())
        session.commit()
        manager.upgradedb(to_revision="0001", use_migration_files=True)
        session.execute(
            sa.text(
                "ALTER TABLE inbound_delivery " + ", ".join(map("ADD {0[0]} {0[1]}".format, later.items()))
            )
        )
        insert_week(deliveries, session=session)
        session.execute(sa.text("ALTER TABLE inbound_delivery " + ", ".join(map("DROP {}".format, later))))
        events = (
            "INSERT INTO inbound_event SELECT id, id, webhook, correlation_key, key_digest, received_at, "
            "received_at FROM inbound_delivery WHERE outcome = 'accepted'"
        )
        session.execute(sa.text(events))
        session.commit()
        yield "to the newest", partial(manager.upgradedb, use_migration_files=True)
        check("Migrated", manager.check_migration(), True)
        check("Deliveries", session.scalar(sa.text("SELECT count(*) FROM inbound_delivery")), deliveries)


def _seconds(work: Work, rig: Rig, calls: int) -> dict[str, float]:
    """Of this process and PostgreSQL together."""
    seconds = {}
    for name, call in work:
        database, began = cpu_meter(rig.postgres.process.pid), time.process_time()
        for _ in range(calls):
            call()
        seconds[name] = (time.process_time() - began + database()) / calls
    return seconds


def measure(
    title: str,
    work: Callable[[int], Work],
    size: int,
    at_most: float,
    rig: Rig,
    calls: int = 1,
    *,
    twice: bool = True,
) -> Figure:
    """Print every figure, and return the slowest. The first round pays for imports."""
    _, usual, large = (_seconds(work(n), rig, calls) for n in (size // 10, size // 10, size))
    again = _seconds(work(size), rig, calls) if twice else dict.fromkeys(large, math.nan)
    title = title.format(size)
    print(f"{title:<50}{'a tenth':>12}{'in full':>12}")
    for name in large:
        print(f"  {name:<48}{usual[name] * 1000:>9,.1f} ms{large[name] * 1000:>9,.1f} ms", flush=True)
    slowest = max(large, key=large.__getitem__)
    detail = f"{slowest}; median {statistics.median(large.values()):.3f} s"
    return Figure(title, large[slowest], again[slowest], at_most, "{:.3f} s", detail)


def set_up(rig: Rig) -> None:
    live = rig.airflow(config={("core", "simple_auth_manager_all_admins"): True})
    # The CPU of a worker that has ended cannot be read.
    sql(live.database_url, "ALTER ROLE CURRENT_USER SET max_parallel_maintenance_workers = 0")
    live.cli("db", "migrate")
    import_airflow_as(live)
    import airflow  # noqa: F401


def run() -> list[Figure]:
    with Rig() as rig:
        set_up(rig)
        return [
            measure("Verifying and reading {:,} KB", sources, 250, 0.05, rig, calls=10),
            measure("A request of {:,} events", requests, 500, 1.5, rig),
            measure("Commands, routes and pages with {:,} Dags", Fleet().work, 1000, 2, rig),
            measure("A Dag with {:,} conditions", authoring, 1000, 5, rig),
            measure("Migrating {:,} deliveries", partial(migration, rig), STORED, STORED / 20_000, rig),
        ]

"""What conditions and open waits cost a delivery that matches none of them."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.deliveries import Server
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, interleaved, ms, ratio
from webhooks_devel.benchmarks.rig import Rig, import_airflow_as, sql
from webhooks_devel.github import REPOSITORY

ROUNDS, BATCH = 25, 30
DAGS = 10


def _match(number: int) -> dict[str, Any]:
    """Distinct patterns in three shapes. They take the deliveries' event, and most of them its action."""
    return [
        {"action": "labeled", "label": f"label-{number}"},
        {"action": "labeled", "repository": REPOSITORY, "head_sha": f"{number:040x}"},
        {"action": "closed", "repository": f"my-org/repository-{number}"},
    ][number % 3]


def _add_conditions(count: int, session: Session) -> None:
    from airflow.sdk import DAG
    from airflow.serialization.serialized_objects import LazyDeserializedDAG

    from airflow_webhooks.core.cancels.conditions import sync_conditions
    from airflow_webhooks.sdk import WebhookMatch

    conditions = [WebhookMatch("github", events=["pull_request"], match=_match(n)) for n in range(count)]
    # Serializing Dags is slow, and the rows are the same however many hold the conditions.
    dags = [DAG(f"dag_{n}", cancel_on=conditions[n::DAGS]) for n in range(DAGS)]  # type: ignore[call-arg]
    sync_conditions([LazyDeserializedDAG.from_dag(dag) for dag in dags], session=session)


def _add_waits(count: int, session: Session) -> None:
    from airflow_webhooks.core.db.tables import WaitState, inbound_wait, inbound_wait_key
    from airflow_webhooks.core.deliveries.index import add_shapes
    from airflow_webhooks.shared.match_index import file_pattern
    from airflow_webhooks.shared.matching import validate_match

    now = datetime.now(UTC)
    alike = {"dag_id": "gate", "task_id": "wait", "map_index": -1, "try_number": 1, "webhook": "github"}
    alike |= {"created_at": now, "takes_since": now, "parked_at": now, "deadline": now + timedelta(days=1)}
    waits, keys, shapes = [], [], set()
    for n in range(1, count + 1):
        pattern = validate_match(["pull_request"], _match(n))
        shape, lookup_keys = file_pattern("github", pattern)
        shapes.add(("github", shape))
        keys += [{"lookup_key": key, "wait_id": n, "dag_id": "gate"} for key in lookup_keys]
        own = {"id": n, "run_id": str(n), "task_digest": str(n), "state": WaitState.REGISTERED}
        waits.append(
            alike | own | pattern.to_json() | dict.fromkeys(("task_instance_id", "token"), uuid.uuid4())
        )
    add_shapes(shapes, session=session)
    session.execute(sa.insert(inbound_wait), waits)
    session.execute(sa.insert(inbound_wait_key), keys)


_KINDS: dict[str, tuple[str, Callable[[int, Session], None]]] = {
    "conditions": ("dag_cancel_condition", _add_conditions),
    "open waits": ("inbound_wait", _add_waits),
}


def _start(rig: Rig) -> dict[str, Server]:
    original = rig.airflow_with_dag()
    urls = {name: rig.copy(original.database_url, name) for name in ("none", "again")}
    import_airflow_as(original)
    for kind, (table, add) in _KINDS.items():
        for count in (1000, 10_000):
            url = urls[f"{count:,} {kind}"] = rig.copy(original.database_url, f"{table}_{count}")
            with Session(sa.create_engine(url, poolclass=sa.NullPool)) as session, session.begin():
                add(count, session)
            check(f"Rows in {table}", sql(url, f"SELECT count(*) FROM {table}"), count)
            sql(url, f"ANALYZE {table}, {table}_key, inbound_match_shape")
    lives = [rig.airflow(url, webhook_servers=1) for url in urls.values()]
    with ThreadPoolExecutor() as threads:
        return dict(zip(urls, threads.map(lambda live: Server.of(live, "webhooks-1"), lives), strict=True))


def run() -> list[Figure]:
    cpu = defaultdict(list)
    with Rig() as rig:
        servers = _start(rig)
        for server in servers.values():
            server.send(BATCH, senders=8)
        for name in interleaved(servers, ROUNDS):
            meters = cpu_meter(servers[name].pid), cpu_meter(rig.postgres.process.pid)
            servers[name].send(BATCH)
            cpu[name].append(sum(meter() for meter in meters) / BATCH)
        for name, server in servers.items():
            server.check()
            if name.endswith("conditions"):  # They are in force: one that matches makes a request.
                load.send(server.url, load.pull_requests("labeled", [0], "label-3"), "cancel_requested")
    none, control = cpu.pop("none"), cpu.pop("again")
    return [
        Figure(
            f"CPU per delivery beside {name}, to none",
            ratio(cpu[name], none),
            ratio(control, none),
            1.1,
            "{:.2f}x",
            f"{ms(cpu[name])}, none {ms(none)}, server and PostgreSQL together",
        )
        for name in servers
        if name in cpu
    ]

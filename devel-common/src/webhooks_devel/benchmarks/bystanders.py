"""What conditions, filtered topics, open waits and gates cost a delivery that matches none of them."""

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
_TOPIC = "github/*/pull_request"


def _match(number: int) -> dict[str, Any]:
    """Distinct patterns in three shapes. They take the deliveries' event, and most of them its action."""
    return [
        {"action": "labeled", "label": f"label-{number}"},
        {"action": "labeled", "repository": REPOSITORY, "head_sha": f"{number:040x}"},
        {"action": "closed", "repository": f"my-org/repository-{number}"},
    ][number % 3]


def _alike(number: int) -> dict[str, Any]:
    """Patterns whose equalities the deliveries meet, so that each is tested."""
    from airflow_webhooks.sdk import Glob

    tests: list[dict[str, Any]] = [
        {"$.pull_request.head.ref": f"topic-{number}"},
        {"label": Glob(f"label-{number}*")},
    ]
    return {"action": "labeled"} | tests[number % 2]


def _store(count: int, match_of: Callable[[int], Any], session: Session, *, as_topics: bool = False) -> None:
    from airflow.models.dag import DagModel
    from airflow.sdk import DAG, AssetAny
    from airflow.serialization.definitions.dag import SerializedDAG

    from airflow_webhooks.sdk import WebhookMatch, WebhookTopic

    # Serializing Dags is slow, and the rows are the same however many hold the patterns.
    dags = []
    for n in range(DAGS):
        matches = map(match_of, range(n, count, DAGS))
        arguments: dict[str, Any] = (
            {"schedule": AssetAny(*(WebhookTopic(_TOPIC, match=match) for match in matches))}
            if as_topics
            else {"cancel_on": [WebhookMatch("github", events=["pull_request"], match=m) for m in matches]}
        )
        dags.append(DAG(f"dag_{n}", **arguments))
    SerializedDAG.bulk_write_to_db("dags-folder", None, dags, session=session)
    session.execute(sa.update(DagModel).values(is_paused=False))


def _add_waits(count: int, session: Session) -> None:
    from airflow_webhooks.core.db.tables import EntryKind, WaitState, inbound_wait
    from airflow_webhooks.core.deliveries.index import Entry, file_patterns
    from airflow_webhooks.shared.matching import validate_match

    now = datetime.now(UTC)
    alike = {"dag_id": "gate", "task_id": "wait", "map_index": -1, "try_number": 1, "webhook": "github"}
    alike |= {"created_at": now, "takes_since": now, "parked_at": now, "deadline": now + timedelta(days=1)}
    waits, patterns = [], []
    for n in range(1, count + 1):
        pattern = validate_match(["pull_request"], _match(n))
        patterns.append((Entry(EntryKind.WAIT, "gate", target_id=n), "github", pattern))
        own = {"id": n, "run_id": str(n), "task_digest": str(n), "state": WaitState.REGISTERED}
        waits.append(
            alike | own | pattern.to_json() | dict.fromkeys(("task_instance_id", "token"), uuid.uuid4())
        )
    file_patterns(patterns, session=session)
    session.execute(sa.insert(inbound_wait), waits)


def _add_gates(count: int, session: Session) -> None:
    """Each is about another pull request or another commit, and takes the deliveries' event."""
    from airflow_webhooks.core.db.tables import EntryKind, inbound_wait
    from airflow_webhooks.core.deliveries.index import Entry, file_under_keys
    from airflow_webhooks.core.waits.counting import Anchor, AnchoredGate
    from airflow_webhooks.core.waits.gates import announce_gates, lookup_keys_of
    from airflow_webhooks.sdk import WebhookMatch
    from airflow_webhooks.shared.gates import Gate, Role

    now = datetime.now(UTC)
    alike = {"dag_id": "gate", "task_id": "wait", "map_index": -1, "try_number": 1, "webhook": "github"}
    alike |= {"created_at": now, "takes_since": now, "parked_at": now, "deadline": now + timedelta(days=1)}
    waits, keys, gates = [], [], set()
    for n in range(1, count + 1):
        key, about = ("head_sha", f"{n:012x}") if n % 2 else (None, f"my-org/other#{n}")
        until = WebhookMatch(
            "github", events=["pull_request"], key=key, correlation_key_conf="about"
        ).serialized
        gates.add(gate := Gate(((Role.UNTIL, until),), None, timedelta(0)))
        anchored = AnchoredGate(gate, (Anchor.in_conf(until, {"about": about}, now),))
        keys.append((Entry(EntryKind.WAIT, "gate", target_id=n), lookup_keys_of(anchored)))
        own = {
            "id": n,
            "run_id": str(n),
            "task_digest": str(n),
            "state": "registered",
            "gate": anchored.to_json(),
        }
        waits.append(
            alike | own | until.pattern.to_json() | dict.fromkeys(("task_instance_id", "token"), uuid.uuid4())
        )
    announce_gates(gates, session=session)
    file_under_keys(keys, session=session)
    session.execute(sa.insert(inbound_wait), waits)


# With the table that holds them, their number, and the target.
_SIDES: dict[str, tuple[str, int, float, Callable[[int, Session], None]]] = {
    "conditions": ("dag_cancel_condition", 10_000, 1.15, lambda n, s: _store(n, _match, s)),
    "filtered topics": ("dag_topic", 10_000, 1.15, lambda n, s: _store(n, _match, s, as_topics=True)),
    "open waits": ("inbound_wait", 10_000, 1.15, _add_waits),
    "open gates": ("inbound_wait", 10_000, 1.15, _add_gates),
    "alike conditions": ("dag_cancel_condition", 100, 1.5, lambda n, s: _store(n, _alike, s)),
    "alike filtered topics": ("dag_topic", 100, 1.5, lambda n, s: _store(n, _alike, s, as_topics=True)),
}


def _start(rig: Rig) -> dict[str, Server]:
    original = rig.airflow_with_dag()
    urls = {
        name: rig.copy(original.database_url, name.replace(" ", "_")) for name in ("none", "again", *_SIDES)
    }
    import_airflow_as(original)
    for name, (table, count, _, add) in _SIDES.items():
        with Session(sa.create_engine(urls[name], poolclass=sa.NullPool)) as session, session.begin():
            add(count, session)
        which = "id" if table == "inbound_wait" else "digest"
        stored = sql(urls[name], f"SELECT count(DISTINCT {which}) FROM {table} WHERE dag_id != 'preview'")
        check(f"Patterns in {table}", stored, count)
    for url in urls.values():
        sql(url, "ANALYZE")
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
            # They are in force: one that matches acts.
            if outcome := {"conditions": "cancel_requested", "topics": "accepted"}.get(name.split()[-1]):
                load.send(server.url, load.pull_requests("labeled", [0], "label-3"), outcome)
    none, control = cpu.pop("none"), cpu.pop("again")
    return [
        Figure(
            f"CPU per delivery beside {count:,} {name}, to none",
            ratio(cpu[name], none),
            ratio(control, none),
            target,
            "{:.2f}x",
            f"{ms(cpu[name])}, none {ms(none)}, server and PostgreSQL together",
        )
        for name, (_, count, target, _) in _SIDES.items()
    ]

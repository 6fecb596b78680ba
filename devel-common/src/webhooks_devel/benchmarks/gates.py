"""What deliveries about other keys cost a gate as it registers."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.benchmarks.figures import Figure, check, interleaved, ms, ratio
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, import_airflow_as

ROUNDS = 30
MANY = int(os.environ.get("BENCH_DELIVERIES", 1_000_000))
_SIDES = {"few": 100, "again": 100, "many": MANY}
_GATES: dict[str, dict[str, Any]] = {
    "its correlation key": {},
    "key=": {"key": "head_sha"},
    "about=": {"about": f"{github.REPOSITORY}#1", "lookback": 24 * 3600},
}

# Another delivery is a copy of the check's rows, but for these columns. ``n`` numbers the copies.
_OTHER = "md5(n::text)"
_COPIES = {
    "inbound_delivery": (
        "event = 'check_run'",
        {"id": "n", "payload": "NULL", "description": "'{}'"}
        | dict.fromkeys(("repeat_key", "key_digest", "stable_digest", "subject_digest"), _OTHER),
    ),
    "inbound_delivery_key": ("true", {"inbound_delivery_id": "n", "lookup_key": _OTHER}),
}


def _gate(key: str | None = None, **others: Any) -> dict[str, Any]:
    from airflow_webhooks.sdk import WebhookMatch

    green = WebhookMatch("github", events=["check_run"], match={"conclusion": "success"}, key=key)
    return {"until": green, "for_each": {"workflow": ["lint", "test"]}, **others}


def _leave_a_task_running() -> Any:
    """Its run has one of its two checks, and its Dag has had the gate for a week."""
    from airflow import settings
    from airflow.sdk import DAG
    from airflow.utils.session import create_session

    from airflow_webhooks.sdk import WaitForWebhookOperator
    from webhooks_devel.components import Scheduler, write_dags
    from webhooks_devel.dags import LABELED
    from webhooks_devel.stage import Stage
    from webhooks_devel.waits import Try

    with DAG("gated", schedule=LABELED) as dag:
        WaitForWebhookOperator(task_id="gate", **_gate("head_sha"))
    write_dags(dag)
    with create_session(scoped=False) as session:
        stage = Stage(session)
        stage.send(github.pull_request("labeled", label="preview"))
        stage.send(github.check_run("lint"))
        Scheduler(session).step()
        [run] = stage.runs()
        stage.put(run, {"gate": "running"})
        task = Try(stage.task_instances(run)[0].id)
        session.execute(sa.text("UPDATE inbound_match_shape SET created_at = created_at - interval '7 days'"))
    settings.dispose_orm()
    return task


def _add_deliveries(database_url: str, count: int) -> None:
    with connect(database_url) as database:
        for table, (first, changed) in _COPIES.items():
            copy_rows(database, table, first, changed, count)
        database.exec_driver_sql("ANALYZE")


def run() -> list[Figure]:
    seconds = defaultdict(list)
    with Rig() as rig:
        original = rig.airflow()
        original.cli("db", "migrate")
        import_airflow_as(original)
        from airflow import settings

        task = _leave_a_task_running()
        engines = {}
        for side, count in _SIDES.items():
            url = rig.copy(original.database_url, side)
            _add_deliveries(url, count)
            engines[side] = sa.create_engine(url)
            rig.callback(engines[side].dispose)
        settings.configure_orm()
        for side in interleaved(_SIDES, ROUNDS):
            settings.engine = engines[side]
            for name, arguments in _GATES.items():
                began = time.perf_counter()
                task.register_gate(**_gate(**arguments))
                seconds[name, side].append(time.perf_counter() - began)
        for engine in engines.values():
            with engine.connect() as database:
                counted = database.scalar(sa.text("SELECT count(*) FROM inbound_wait_count"))
            check("Checks that the gates counted", counted, ROUNDS * len(_GATES))
    return [
        Figure(
            f"Registering a gate by {name} beside {MANY:,} deliveries, to 100",
            ratio(seconds[name, "many"], seconds[name, "few"]),
            ratio(seconds[name, "again"], seconds[name, "few"]),
            1.2,
            "{:.2f}x",
            f"{ms(seconds[name, 'many'])}, beside 100 {ms(seconds[name, 'few'])}",
        )
        for name in _GATES
    ]

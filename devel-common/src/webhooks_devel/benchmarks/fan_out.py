"""What a delivery that resumes many waits costs the deliveries that come meanwhile."""

from __future__ import annotations

import multiprocessing
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, interleaved, ms
from webhooks_devel.benchmarks.rig import Rig, import_airflow_as, sql
from webhooks_devel.databases import SQLite

RUNS, TASKS = 20, 100
ROUNDS = 3
PADDINGS = {"26 KB": 0, "24 MiB": 24 * 2**20}

_DAGS = f"""
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic

with DAG("gated"):
    for n in range({TASKS}):
        BaseOperator(task_id=f"gate{{n}}")

closed = WebhookMatch("github", match={{"action": "closed"}})
with DAG("preview", schedule=WebhookTopic("github/my-org/web/pull_request/labeled"), cancel_on=[closed]):
    BaseOperator(task_id="deploy")
"""


def _park_all(number: int) -> None:
    """Have every task wait for a pull request to be reopened."""
    from airflow.models import TaskInstance
    from airflow.utils.session import create_session

    from airflow_webhooks.core.db.tables import EntryKind, WaitState, inbound_wait
    from airflow_webhooks.core.deliveries.index import Entry, file_patterns
    from airflow_webhooks.shared.matching import validate_match
    from airflow_webhooks.shared.waits import RESUME_METHOD

    pattern = validate_match(["pull_request"], {"action": "reopened", "number": number})
    now = datetime.now(UTC)
    alike = pattern.to_json() | {"webhook": "github", "state": WaitState.REGISTERED, "token": uuid.uuid4()}
    alike |= {"created_at": now, "takes_since": now, "parked_at": now, "deadline": now + timedelta(days=1)}
    ti, wait = TaskInstance.__table__.c, inbound_wait.c
    tasks = sa.select(ti.id.label("task_instance_id"), ti.dag_id, ti.run_id, ti.task_id, ti.try_number)
    new = sa.select(wait.id, wait.dag_id).where(wait.token == alike["token"])
    with create_session() as session:
        session.execute(sa.update(TaskInstance).values(state="awaiting_input", next_method=RESUME_METHOD))
        waits = [
            alike | row._asdict() | {"map_index": -1, "task_digest": ""} for row in session.execute(tasks)
        ]
        session.execute(sa.insert(inbound_wait), waits)
        entries = [Entry(EntryKind.WAIT, row.dag_id, target_id=row.id) for row in session.execute(new)]
        file_patterns([(entry, "github", pattern) for entry in entries], session=session)


def _request(number: int, padding: int) -> bytes:
    payload = github.pull_request("reopened", number, padded=True)
    return load.request_for(payload | {"files": [{"patch": "x" * 1010}] * (padding // 1024)})


def _cancel(url: str) -> list[float]:
    return load.send(url, load.pull_requests("closed", load.new_numbers(1)), "cancel_requested")


def _measure(database: str) -> list[Figure]:
    with Rig() as rig, ThreadPoolExecutor(1) as thread:
        database_url = rig.enter_context(SQLite()).create_database() if database == "SQLite" else None
        live = rig.airflow_with_dag(_DAGS, database_url=database_url, webhook_servers=1)
        live.start("webhooks-1")
        url, pid = live.urls["webhooks-1"], live.processes["webhooks-1"].pid
        import_airflow_as(live)
        from airflow.api.common.trigger_dag import trigger_dag
        from airflow.utils.types import DagRunTriggeredByType

        for n in range(RUNS):
            trigger_dag("gated", run_id=str(n), triggered_by=DagRunTriggeredByType.CLI)
        _cancel(url)
        figures = []
        for size, padding in PADDINGS.items():
            slowest, own, cpu = {"figure": 0.0, "control": 0.0}, [], []
            for side in interleaved(slowest, ROUNDS):
                [number] = load.new_numbers(1)
                _park_all(number)
                meter = cpu_meter(pid)
                resuming = thread.submit(load.send, url, [_request(number, padding)], "resumed_wait")
                while not resuming.done():
                    slowest[side] = max(slowest[side], *_cancel(url))
                own += resuming.result()
                cpu.append(meter())
                resumed = sql(
                    live.database_url, "SELECT count(*) FROM task_instance WHERE state = 'scheduled'"
                )
                check("Resumed tasks", resumed, RUNS * TASKS)
            name = f"Slowest cancel while {size} resume {RUNS * TASKS:,} waits, {database}"
            detail = f"its own answer {ms(own)}, server CPU for all {ms(cpu)}"
            figures.append(Figure(name, slowest["figure"], slowest["control"], 1, "{:.2f} s", detail))
        return figures


def run() -> list[Figure]:
    # A process can import Airflow for one database only.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        return [figure for figures in process.map(_measure, ["PostgreSQL", "SQLite"]) for figure in figures]

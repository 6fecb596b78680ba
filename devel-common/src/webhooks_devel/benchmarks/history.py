"""What a Dag's finished runs cost a request that cancels its one live run."""

from __future__ import annotations

import time
from collections import defaultdict

import sqlalchemy as sa
from sqlalchemy.orm import Session

from webhooks_devel import github
from webhooks_devel.benchmarks.figures import Figure, check, interleaved, ms, ratio
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, import_airflow_as, sql

ROUNDS = 60
_SIDES = {"few": 100, "again": 100, "many": 100_000}

# A finished run is a copy of the first run's rows, but for these columns. ``n`` numbers the copies.
_RUN = {"run_id": "'old ' || n"}
_COPIES = {
    "dag_run": ("id = 1", _RUN | {"id": "n", "state": "'failed'", "conf": "jsonb_build_object('pr', n)"}),
    "task_instance": (
        "task_id = 'deploy' AND end_date IS NOT NULL",
        _RUN | {"id": "gen_random_uuid()", "state": "'failed'"},
    ),
    "asset_event": ("id = 1", {"id": "n", "extra": "'{}'"}),
    "dagrun_asset_event": ("dag_run_id = 1", {"dag_run_id": "n", "event_id": "n"}),
    "inbound_event": ("asset_event_id = 1", {"asset_event_id": "n", "key_digest": "md5(n::text)"}),
    "webhook_cancel_request": (
        "id = 1",
        {"id": "n", "inbound_delivery_id": "n", "key_digest": "md5(n::text)"},
    ),
    "webhook_cancelled_run": ("request_id = 1", _RUN | {"request_id": "n"}),
}


def _add_finished_runs(database_url: str, count: int) -> None:
    with connect(database_url) as database:
        for table, (first, changed) in _COPIES.items():
            copy_rows(database, table, first, changed, count)
        database.exec_driver_sql("ANALYZE")


def _leave_requests_pending() -> None:
    """Cancel one run, and leave one running with a request for each round."""
    from airflow import settings
    from airflow.utils.session import create_session

    from webhooks_devel.components import Scheduler, write_dags
    from webhooks_devel.dags import preview
    from webhooks_devel.stage import Stage

    write_dags(preview(max_active_runs=1000, max_active_tasks=1000))
    with create_session(scoped=False) as session:
        stage, scheduler = Stage(session), Scheduler(session)
        for numbers in (range(1), range(1, 1 + ROUNDS)):
            for number in numbers:
                stage.send(github.pull_request("labeled", number, label="preview"))
            scheduler.step(2 + len(numbers) // 10)
            for number in numbers:
                stage.send(github.pull_request("closed", number))
    settings.get_engine().dispose()  # A database in use cannot be copied.


def run() -> list[Figure]:
    seconds = defaultdict(list)
    with Rig() as rig:
        original = rig.airflow()
        original.cli("db", "migrate")
        import_airflow_as(original)
        from airflow.models.dagbag import DBDagBag

        from airflow_webhooks.core.cancels.applying import claim_and_apply
        from airflow_webhooks.core.db.tables import RequestState

        _leave_requests_pending()
        urls = {side: rig.copy(original.database_url, side) for side in _SIDES}
        sessions, dag_bag = {}, DBDagBag()
        for side, url in urls.items():
            _add_finished_runs(url, _SIDES[side])
            engine = sa.create_engine(url)
            rig.callback(engine.dispose)
            sessions[side] = rig.enter_context(Session(engine, autoflush=False, expire_on_commit=False))
        for turn, side in enumerate(interleaved(_SIDES, ROUNDS)):
            began = time.perf_counter()
            claim_and_apply(2 + turn // len(_SIDES), RequestState.PENDING, dag_bag, session=sessions[side])
            seconds[side].append(time.perf_counter() - began)
        for side, url in urls.items():
            failed = sql(url, "SELECT count(*) FROM dag_run WHERE state = 'failed'")
            check("Failed runs", failed, _SIDES[side] + 1 + ROUNDS)
    value, control = (ratio(seconds[side], seconds["few"]) for side in ("many", "again"))
    detail = f"{ms(seconds['many'])}, beside 100 {ms(seconds['few'])}"
    return [
        Figure("One request beside 100,000 finished runs, to 100", value, control, 1.2, "{:.2f}x", detail)
    ]

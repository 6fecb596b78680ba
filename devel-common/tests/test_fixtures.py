"""The fixtures do what other tests rely on, shown with plain Dags."""

import subprocess
import sys

import psutil
import pytest
import sqlalchemy as sa
from airflow.models import DagModel, DagRun, Pool, Variable
from airflow.models.asset import AssetActive
from airflow.models.dag_version import DagVersion
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, Asset

from airflow_webhooks.core.settings import get_settings
from webhooks_devel.races import after, at, before, before_commit
from webhooks_devel.waiting import wait_until


def plain_dag(*task_ids, **options):
    with DAG("plain", **options) as dag:
        for task_id in task_ids:
            BashOperator(task_id=task_id, bash_command="true")
    return dag


def test_a_synced_dag_is_scheduled_and_its_run_ends(session, sync_dags, trigger_run, scheduler):
    sync_dags(plain_dag("work"))
    run = trigger_run("plain", conf={"a": 1})
    scheduler.step()
    assert (run.state, scheduler.executor.task_ids) == ("running", ["work"])

    run.get_task_instance("work", session=session).state = "success"
    scheduler.step(timers=True)
    assert run.state == "success"


def test_timers_run_only_on_request(scheduler, monkeypatch):
    calls = []
    monkeypatch.setattr(scheduler.runner, "check_trigger_timeouts", lambda: calls.append("due"))
    scheduler.step()
    assert calls == []
    scheduler.step(timers=True)
    assert calls == ["due"]


def test_syncing_activates_assets_and_makes_versions(session, sync_dags, trigger_run):
    sync_dags(plain_dag("one", schedule=Asset("orders")))
    trigger_run("plain")
    sync_dags(plain_dag("one", "two", schedule=Asset("orders")))
    assert session.scalars(sa.select(AssetActive.name)).all() == ["orders"]
    assert sorted(session.scalars(sa.select(DagVersion.version_number))) == [1, 2]


def test_a_reset_leaves_what_the_migration_made(session, sync_dags, trigger_run, reset_database):
    sync_dags(plain_dag("work"))
    trigger_run("plain")
    session.execute(sa.update(Pool).values(slots=0))
    session.commit()
    reset_database()
    assert session.scalars(sa.select(DagModel)).all() == session.scalars(sa.select(DagRun)).all() == []
    assert session.execute(sa.select(Pool.pool, Pool.slots)).all() == [("default_pool", 128)]
    with pytest.raises(sa.exc.IntegrityError):
        session.execute(sa.insert(AssetActive).values(name="no", uri="asset"))


def test_statements_are_recorded_inside_the_block_alone(session, statements):
    with statements() as recorded:
        session.scalars(sa.select(Pool)).all()
    session.scalars(sa.select(Pool)).all()
    assert len(recorded.matching("from slot_pool")) == 1


def test_settings_replace_cached_ones(settings):
    assert get_settings().names == ("github",)
    settings(names="a,b")
    assert get_settings().names == ("a", "b")


def add_slot(session):
    return session.scalar(sa.update(Pool).values(slots=Pool.slots + 1).returning(Pool.slots))


@pytest.mark.parametrize("barrier", [after("UPDATE slot_pool"), before_commit("slot_pool")])
def test_a_held_side_keeps_its_lock(race, barrier):
    first = race.hold(add_slot, barrier)
    second = race.start(add_slot).wait_blocked()
    assert (first.result(), second.result()) == (129, 130)


def test_a_side_held_before_its_statement_is_overtaken(race):
    def reach_then_add(session):
        race.reach("start")
        return add_slot(session)

    first = race.hold(reach_then_add, at("start"), before("UPDATE slot_pool")).release().wait_held()
    assert (race.start(add_slot).result(), first.result()) == (129, 130)


def test_a_disconnected_side_loses_its_work(race):
    first = race.hold(add_slot, before_commit())
    first.disconnect()
    assert race.start(add_slot).result() == 129
    with pytest.raises(sa.exc.DBAPIError):
        first.result()


def test_a_race_that_was_not_forced_fails(race):
    with pytest.raises(AssertionError, match="without reaching"):
        race.start(add_slot, before("DELETE")).result()
    with pytest.raises(AssertionError, match="without waiting"):
        race.start(lambda session: session.scalar(sa.select(Variable))).wait_blocked()


def test_two_schedulers_queue_a_task_once(race, sync_dags, trigger_run, make_scheduler):
    sync_dags(plain_dag("work"))
    trigger_run("plain")
    one, two = make_scheduler(), make_scheduler()
    held = race.hold(lambda _: one.step(), before_commit("UPDATE dag_run"))
    two.step()
    held.result()
    assert (one.executor.task_ids, two.executor.task_ids) == (["work"], [])


def test_an_orphan_ends_with_a_killed_owner(tmp_path):
    script = f"""
from pathlib import Path
from webhooks_devel.processes import Process
process = Process(["sh", "-c", "sleep 600 & echo $!"], log=Path({str(tmp_path)!r}, "pid"))
process.start()
input()
"""
    log = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as owner:
        orphan = psutil.Process(int(wait_until("the pid", lambda: log.exists() and log.read_text())))
        owner.kill()
    orphan.wait(timeout=60)
    assert not orphan.is_running()


def test_a_live_run_from_trigger_to_callback(live):
    run_id = live.api.trigger("held_task", {"subject": "search"})
    live.wait_for_mark(f"held_task {run_id}")
    assert live.login("viewer").task_states("held_task", run_id) == {"work": "running"}
    assert live.login("viewer").http.post("/api/v2/pools", json={"name": "p", "slots": 1}).status_code == 403

    live.marks.release(f"held_task {run_id}")
    assert live.wait_for_run("held_task", run_id)["state"] == "success"
    assert live.api.xcom("held_task", run_id, "work") == {"subject": "search"}
    assert "working on search" in live.task_log("held_task", run_id, "work")
    assert live.wait_for_mark(f"held_task callback {run_id}") == [True]

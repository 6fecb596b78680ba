"""What wakes a scheduler, and what it does once it is awake."""

import contextlib
import math
from unittest import mock

import pytest
import sqlalchemy as sa
from airflow import settings as airflow_settings
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_webhooks.core import pace
from airflow_webhooks.core import scheduler as hooks
from airflow_webhooks.core.db import notifications
from airflow_webhooks.core.db.notifications import BURST_SECONDS, DELIVERY, SCHEDULERS, Listener
from airflow_webhooks.core.diagnostics.check import check_installation
from webhooks_devel.dags import LABELED, Work, preview
from webhooks_devel.databases import PGBOUNCER
from webhooks_devel.github import pull_request
from webhooks_devel.waiting import TIMEOUT


def label(number=7):
    return pull_request("labeled", number, label="preview")


@pytest.fixture
def heard(session, monkeypatch):
    """Returns the payloads sent since its last call, and ends the burst."""

    def heard():
        session.execute(sa.select(sa.func.pg_notify(SCHEDULERS, "end")))
        session.commit()
        payloads = []
        while "end" not in payloads:
            payloads += listener.wait(TIMEOUT)
        monkeypatch.setattr(notifications, "_burst_began_at", -math.inf)
        return payloads[:-1]

    with contextlib.closing(Listener(SCHEDULERS)) as listener:
        listener.wait(TIMEOUT)
        assert listener.is_listening
        heard()
        yield heard


@pytest.mark.postgres
def test_only_a_delivery_with_work_wakes_schedulers(heard, sync_dags, stage, make_wait):
    sync_dags(preview())
    stage.send(pull_request("edited", 7))
    assert heard() == []
    stage.send(label())
    assert heard() == [DELIVERY]
    stage.send(pull_request("closed", 7))
    assert heard() == [""]
    make_wait(match={"action": "reopened"})
    heard()
    stage.send(pull_request("reopened", 7))
    assert heard() == [DELIVERY]


@pytest.mark.postgres
def test_a_burst_of_deliveries_shares_a_notification(heard, sync_dags, stage):
    sync_dags(preview())
    for number, (now, expected) in enumerate([(0, 1), (BURST_SECONDS * 0.9, 0), (BURST_SECONDS, 1)]):
        with mock.patch.object(notifications, "time", monotonic=lambda now=now: now):
            stage.send(label(number + 1))
        began_at = notifications._burst_began_at
        assert len(heard()) == expected
        notifications._burst_began_at = began_at


@pytest.mark.postgres
def test_a_tasks_end_wakes_schedulers_only_in_a_deliverys_run(
    heard, sync_dags, stage, scheduler, trigger_run, make_wait, session
):
    sync_dags(preview())
    stage.send(label())
    scheduler.step()
    started, by_hand, waiting = stage.runs()[0], trigger_run("preview"), make_wait()
    heard()
    for run, expected in ((started, [""]), (by_hand, []), (waiting, [""])):
        hooks.wake_after_task(stage.task_instances(run, "deploy")[0].id, session=session)
        assert heard() == expected


@pytest.mark.postgres
def test_the_setting_leaves_only_polling(heard, settings, sync_dags, stage, scheduler):
    settings(use_notifications=False)
    sync_dags(preview())
    stage.send(label())
    scheduler.step()
    stage.send(pull_request("closed", 7))
    scheduler.step()
    assert (heard(), stage.run_states()) == ([], ["failed"])


def verdict(session):
    [result] = [r for r in check_installation(session=session) if " in effect" in r.message]
    return result.level, result.message.split()[0]


def test_check_says_which_is_in_effect(session, database_server, settings, monkeypatch):
    monkeypatch.setattr(notifications, "PROBE_SECONDS", TIMEOUT)
    assert verdict(session) == ("ok", "Notifications" if database_server.name == "postgres" else "Polling")
    settings(use_notifications=False)
    assert verdict(session) == ("ok", "Polling")


@pytest.mark.postgres
@pytest.mark.ci_only
@pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")
def test_behind_pgbouncer_check_warns_and_no_pooled_connection_listens(session, database_server, monkeypatch):
    with database_server.behind_pgbouncer(session.get_bind().url) as url:
        pooled = sa.create_engine(url, poolclass=sa.NullPool)
        monkeypatch.setattr(airflow_settings, "get_engine", lambda: pooled)
        assert verdict(session) == ("warning", "Polling")
        with pooled.connect() as first, pooled.connect() as second:
            channels = [c.scalars(sa.text("SELECT pg_listening_channels()")).all() for c in (first, second)]
        assert any(channels)
        assert all(SCHEDULERS not in found for found in channels)


@pytest.fixture
def sleeps(scheduler):
    """Plays rounds of one loop on a false clock. Returns how long it would sleep after each idle one."""

    def play(rounds, notified_before=None):
        asked, clock = [], [100.0]
        payloads = [notified_before] if notified_before else []

        def wait(_, seconds):
            if payloads:
                return [payloads.pop()]
            clock[0] += seconds
            return []

        def idle(_, seconds):
            began = clock[0]
            hooks.current_hooks().sleep(1)
            asked.append(clock[0] - began)

        scheduler.runner.num_runs = rounds
        with (
            mock.patch.object(Listener, "wait", wait),
            mock.patch.object(hooks._InterruptibleTime, "sleep", idle),
            mock.patch.object(pace, "time", monotonic=lambda: clock[0]),
        ):
            scheduler.step()
        scheduler.runner.num_runs = 1
        return asked

    return play


def test_a_woken_scheduler_looks_again_for_the_rest_of_the_burst_and_then_rests(sleeps):
    soon, *later = sleeps(3, notified_before=DELIVERY)
    assert soon == pytest.approx(BURST_SECONDS)
    assert min(later) == pytest.approx(pace.POLL_SECONDS)


def test_the_round_that_a_delivery_wakes_examines_only_new_runs_and_the_next_all(sync_dags, stage, scheduler):
    sync_dags(preview())
    stage.send(label(1))
    scheduler.step()
    [old] = stage.runs()
    examined_at = old.last_scheduling_decision
    stage.send(label(2))
    with mock.patch.object(Listener, "wait", return_value=[DELIVERY]):
        scheduler.step()
        assert (scheduler.executor.task_ids, old.last_scheduling_decision) == (["deploy"] * 2, examined_at)
        scheduler.runner.num_runs = 2
        scheduler.step()
    assert old.last_scheduling_decision > examined_at


def test_no_sleep_follows_an_empty_task(sleeps, sync_dags, stage, scheduler):
    with DAG("d", schedule=LABELED) as dag:
        EmptyOperator(task_id="begin") >> Work(task_id="work")
    sync_dags(dag)
    stage.send(label())
    assert sum(sleeps(2)) == 0
    assert scheduler.executor.task_ids == ["work"]


def test_no_sleep_follows_a_run_whose_slot_a_delivery_waits_for(sleeps, sync_dags, stage, scheduler):
    sync_dags(preview(max_active_runs=1))
    stage.send(label(1))
    stage.send(label(2))
    scheduler.step()
    assert sum(sleeps(1)) > 0
    stage.put(stage.runs()[0], {"deploy": "success", "e2e": "success"})
    assert sum(sleeps(2)) == 0
    assert stage.run_states() == ["success", "running"]

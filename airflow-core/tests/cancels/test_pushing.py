"""The API server's side of a request that a worker holds open."""

import asyncio
import signal
import threading
import uuid
from unittest import mock

import pytest
import sqlalchemy as sa

from airflow_webhooks.core.cancels import pushing
from airflow_webhooks.core.cancels.stopping import cancelled_among
from airflow_webhooks.core.db.notifications import WORKERS, wake_workers
from webhooks_devel.dags import preview
from webhooks_devel.waiting import TIMEOUT, wait_until


@pytest.fixture
def servers_handler():
    handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGTERM, handler := mock.Mock())
    yield handler
    for signum, before in handlers.items():
        signal.signal(signum, before)


@pytest.fixture
async def hold(session, servers_handler, monkeypatch):
    monkeypatch.setattr(pushing, "HOLD_SECONDS", TIMEOUT)
    requests, holds = pushing.WaitingWorkers(), []

    def hold(task_instance_id, hung_up=None):
        holds.append(asyncio.create_task(requests.hold(task_instance_id, (hung_up or asyncio.Event()).wait)))
        return holds[-1]

    yield hold
    requests.close()
    await asyncio.gather(*holds)
    assert requests._answers == {}
    wait_until("the thread to end", lambda: not threads(), interval=0.02)


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "webhook-cancels"]


@pytest.fixture
def running(start, stage, sync_dags):
    """Returns the id of a task instance that runs for a pull request."""
    sync_dags(preview())

    def running(number):
        stage.put(run := start(number=number), {"deploy": "running"})
        return stage.task_instances(run, "deploy")[0].id

    return running


@pytest.fixture
def tick(hold, running, cancel):
    """Waits until the thread has looked up what is new, by asking about a task that is cancelled already."""
    gone = running(99)
    cancel(number=99)

    async def tick():
        assert (await hold(gone)).state == "failed"

    return tick


@pytest.fixture
async def notified_only(tick, session, monkeypatch):
    monkeypatch.setattr(pushing, "_BACKSTOP_SECONDS", 10 * TIMEOUT)
    await tick()
    listening = sa.text(f"SELECT count(*) FROM pg_stat_activity WHERE query = 'LISTEN {WORKERS}'")
    wait_until("the thread to listen", lambda: session.rollback() or session.scalar(listening), interval=0.02)
    await tick()
    await tick()


@pytest.mark.parametrize("use_notifications", [True, False])
async def test_a_cancel_answers_its_own_tasks_requests(
    use_notifications, settings, hold, running, cancel, tick
):
    settings(use_notifications=use_notifications)
    cancelled, other = running(7), running(8)
    first, again, unanswered = hold(cancelled), hold(cancelled), hold(other)
    await tick()
    assert not first.done()
    cancel(delivery_id="d-1")
    assert (await first).message == (await again).message
    assert (await first).message.startswith("Cancelled by webhook github delivery d-1,")
    await tick()
    assert not unanswered.done()


@pytest.mark.postgres
async def test_a_thousand_requests_share_a_thread_and_a_query_and_a_notification_answers_one(
    notified_only, hold, running, cancel, tick, statements, database
):
    own, before = running(7), (threading.active_count(), database.pool.checkedout())
    with statements() as sql:
        others, held = [hold(uuid.uuid4()) for _ in range(1000)], hold(own)
        await tick()
        await tick()
    assert len(sql) < 20
    assert threading.active_count() <= before[0]
    assert database.pool.checkedout() <= before[1] + 1
    cancel()
    assert (await held).state == "failed"
    assert not any(other.done() for other in others)


@pytest.mark.postgres
async def test_a_lost_listener_loses_no_cancel(notified_only, hold, running, cancel, tick, session):
    held = hold(running(7))
    await tick()
    ended = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query = 'LISTEN {WORKERS}'"
    assert session.scalar(sa.text(ended))
    cancel()
    assert (await held).state == "failed"


async def test_a_look_that_fails_is_made_again(hold, running, cancel):
    task_instance_id = running(7)
    cancel()
    with mock.patch.object(pushing, "cancelled_among", side_effect=[OSError, {task_instance_id}]):
        assert (await hold(task_instance_id)).state == "failed"


async def test_a_request_ends_when_its_worker_hangs_up_or_its_time_is_over(hold, monkeypatch):
    held = hold(uuid.uuid4(), hung_up := asyncio.Event())
    hung_up.set()
    assert await asyncio.wait_for(held, TIMEOUT / 2) is None
    monkeypatch.setattr(pushing, "HOLD_SECONDS", 0)
    assert await hold(uuid.uuid4()) is None


async def test_a_shutdown_ends_all_requests_and_later_ones(hold, tick, servers_handler):
    held = hold(uuid.uuid4())
    await tick()
    signal.raise_signal(signal.SIGTERM)
    assert await asyncio.wait_for(held, TIMEOUT / 2) is None
    assert await asyncio.wait_for(hold(uuid.uuid4()), TIMEOUT / 2) is None
    servers_handler.assert_called_once()


def test_an_old_cancel_does_not_stop_an_instance_that_runs_again(running, cancel, stage, session):
    task_instance_id = running(7)
    cancel()
    assert cancelled_among([task_instance_id], session=session) == {task_instance_id}
    stage.put(stage.runs()[0], {"deploy": "running"})
    assert cancelled_among([task_instance_id], session=session) == set()


@pytest.mark.postgres
def test_more_ids_than_a_payload_holds_are_split(session, statements):
    with statements() as sql:
        wake_workers([uuid.uuid4() for _ in range(401)], session=session)
    assert len(sql) == 3

"""A background job runs when it is due, on one scheduler at a time."""

import threading
from datetime import UTC, datetime
from unittest import mock

import pytest
from sqlalchemy import update
from structlog.testing import capture_logs

from airflow_webhooks.core import background
from airflow_webhooks.core.background import Job, JobRunner
from airflow_webhooks.core.db.tables import webhook_job
from airflow_webhooks.core.db.transactions import NotRecordedError
from webhooks_devel.races import before_commit
from webhooks_devel.waiting import TIMEOUT

pytestmark = pytest.mark.usefixtures("session")

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def runner(run, interval=3600, **options):
    return JobRunner(Job("job", run, interval, **options), threading.Event())


def backdate(session, column):
    session.execute(update(webhook_job).values({column: LONG_AGO}))
    session.commit()


def test_schedulers_share_one_run_in_each_interval(session):
    runs = []
    first, second = runner(runs.append), runner(runs.append)
    for each in (first, second, first):
        each.run_if_due()
    assert len(runs) == 1
    backdate(session, "due_at")
    for each in (second, first):
        each.run_if_due()
    assert len(runs) == 2


def test_a_shorter_interval_holds_at_once():
    runs = []
    runner(runs.append).run_if_due()
    runner(runs.append, interval=60).run_if_due()
    assert len(runs) == 2


def test_a_job_can_ask_to_go_on_and_one_that_fails_waits_its_interval():
    runs = []

    def run(keep_lease):
        runs.append(1)
        return 0 if len(runs) == 1 else 1 / 0

    one = runner(run)
    for _ in range(3):
        one.run_if_due()
    assert len(runs) == 2


def test_an_outage_makes_a_job_due(monkeypatch):
    def fail(*_, **__):
        raise NotRecordedError("The database failed")

    runs = []
    runner(runs.append).run_if_due()
    started = runner(runs.append, after_outage=True)
    started.run_if_due()
    started.run_if_due()
    assert len(runs) == 2
    with monkeypatch.context() as patch:
        patch.setattr(background, "in_transaction", fail)
        started.run_if_due()
    started.run_if_due()
    assert len(runs) == 3


def test_a_job_whose_statement_keeps_failing_says_so_and_pauses(stage):
    runs = []

    def run(keep_lease):
        runs.append(1)
        raise NotRecordedError("The database failed: DataError")

    one = runner(run, after_outage=True)
    with capture_logs() as logs:
        one.run_if_due()
        one.run_if_due()
    assert (len(runs), [entry["cause"] for entry in logs]) == (1, ["The database failed: DataError"])
    [row] = stage.rows(webhook_job)
    assert (row.due_at - datetime.now(UTC)).total_seconds() <= background.RETRY_SECONDS


def test_a_lease_keeps_others_out_until_it_runs_out(session, monkeypatch):
    monkeypatch.setattr(background, "_RENEW_SECONDS", 0)
    steps = []
    other = runner(lambda _: steps.append("other"), after_outage=True)

    def run(keep_lease):
        backdate(session, "held_until")
        keep_lease()
        other.run_if_due()
        steps.append("kept")
        backdate(session, "held_until")
        other.run_if_due()
        keep_lease()
        steps.append("went on without the lease")

    runner(run).run_if_due()
    assert steps == ["kept", "other"]


def test_of_two_claims_one_wins(session, race):
    runs = []
    runner(runs.append).run_if_due()
    backdate(session, "due_at")
    first = race.hold(lambda _: runner(runs.append).run_if_due(), before_commit("UPDATE webhook_job"))
    second = race.start(lambda _: runner(runs.append).run_if_due()).wait_blocked()
    first.result(), second.result()
    assert len(runs) == 2


def test_a_scheduler_that_stops_leaves_its_job_due():
    began, runs = threading.Event(), []

    def run(keep_lease):
        began.set()
        while True:
            keep_lease()

    with background.running([Job("job", run, 3600)]):
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "webhooks-job")
        assert began.wait(TIMEOUT)
    thread.join(TIMEOUT)
    runner(runs.append).run_if_due()
    assert len(runs) == 1


def test_only_a_job_that_an_outage_could_leave_behind_looks_often(settings):
    def pause_of(job):
        stopping = threading.Event()
        with mock.patch.object(stopping, "wait", side_effect=lambda _: stopping.set()) as wait:
            JobRunner(job, stopping).serve()
        return wait.call_args.args[0]

    settings(clean_interval=3600, names="")
    *others, statuses = background.configured_jobs()
    assert list(map(pause_of, others)) == [background.IDLE_LOOK_SECONDS] * 7
    assert (statuses.name, bool(statuses.is_needed)) == ("statuses", True)
    assert pause_of(Job("job", lambda _: None, 3600, after_outage=True)) == background.LOOK_SECONDS
    assert pause_of(Job("frequent", lambda _: None, 10)) == 10

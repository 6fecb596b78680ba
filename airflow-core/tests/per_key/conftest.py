from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from sqlalchemy import update
from structlog.testing import capture_logs


@pytest.fixture
def clock():
    """Starts in the past, as the database starts a run only once its own clock has reached it."""
    with time_machine.travel(timezone.utcnow().replace(microsecond=0) - timedelta(hours=12)) as traveller:
        yield traveller


@pytest.fixture
def poll(scheduler, session):
    """Runs our part of the scheduler's loop alone, as a scheduler that has just started would."""
    from airflow_webhooks.core.scheduler import SchedulerHooks
    from webhooks_devel.components import beside

    def poll(times=1):
        with beside(session), capture_logs() as logs:
            for _ in range(times):
                SchedulerHooks(scheduler.runner)._poll(session)
        assert not [entry for entry in logs if entry.get("exc_info")], "The scheduler swallowed an error"

    return poll


@pytest.fixture
def reasons(session):
    from airflow.jobs.job import Job

    from airflow_webhooks.core.diagnostics.explain import explain_stored

    def reasons(record_id, kind="start"):
        session.execute(update(Job).values(latest_heartbeat=timezone.utcnow()))  # The clock has jumped.
        return [f.reason for f in explain_stored(record_id, session=session) if f.kind == kind]

    return reasons

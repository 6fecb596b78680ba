"""A cancelled run's deadline alert."""

from datetime import timedelta

import time_machine
from airflow._shared.timezones import timezone
from airflow.models.deadline import Deadline
from airflow.sdk import DAG, AsyncCallback, DeadlineAlert, DeadlineReference
from sqlalchemy import select

from webhooks_devel.dags import CLOSED, LABELED, Work

HOUR = timedelta(hours=1)


def test_it_fires_only_for_a_run_that_is_not_cancelled_then(
    sync_dags, start, cancel, stage, scheduler, session
):
    alert = DeadlineAlert(
        DeadlineReference.FIXED_DATETIME(timezone.utcnow()), HOUR, AsyncCallback("asyncio.sleep")
    )
    with DAG("d", schedule=LABELED, cancel_on=CLOSED, deadline=alert) as dag:
        Work(task_id="use") >> Work(task_id="remove").as_teardown()
    sync_dags(dag)
    names = ("failed", "tearing down", "teardown cleared", "rerun", "not cancelled")
    runs = {name: start(number=number) for number, name in enumerate(names, 1)}
    for name in names[1:]:
        stage.put(runs[name], {"use": "running"})
    for number in range(1, 5):
        cancel(number=number)
    stage.clear(runs["teardown cleared"], "remove")
    stage.clear(runs["rerun"], "use")
    with time_machine.travel(timezone.utcnow() + 2 * HOUR):
        scheduler.step()
    missed = dict(session.execute(select(Deadline.dagrun_id, Deadline.missed)).all())
    assert missed == {runs["rerun"].id: True, runs["not cancelled"].id: True}

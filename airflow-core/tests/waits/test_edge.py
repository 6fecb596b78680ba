"""The Edge executor keeps one job for a try, which a worker's last report overwrites."""

import pytest
from airflow.models import TaskInstance
from sqlalchemy import Column, Integer, MetaData, String, Table, insert, update

from webhooks_devel.components import RecordingExecutor
from webhooks_devel.github import pull_request


class EdgeExecutor(RecordingExecutor):
    """The provider is not among the tests' packages."""


@pytest.fixture
def edge_job(session, scheduler):
    texts = (Column(name, String(250)) for name in ("dag_id", "task_id", "run_id", "state"))
    jobs = Table("edge_job", MetaData(), *texts, Column("map_index", Integer), Column("try_number", Integer))
    scheduler.executor.__class__ = EdgeExecutor
    jobs.create(session.connection())
    session.commit()
    yield jobs
    session.rollback()
    jobs.drop(session.connection())
    session.commit()


def test_a_resumed_task_is_queued_once_its_earlier_process_has_reported(
    edge_job, start, stage, scheduler, session
):
    gate, deferred = start()
    for task in (gate, deferred):
        key = session.get(TaskInstance, task.id).key
        session.execute(insert(edge_job).values(**key._asdict(), state="running"))
    session.execute(
        update(TaskInstance).filter_by(id=deferred.id).values(state="scheduled", next_method="go_on")
    )
    session.commit()
    stage.send(pull_request("closed", 7))
    gate.register().park()
    scheduler.step(2)
    assert (gate.state, scheduler.executor.task_ids) == ("scheduled", ["b"])
    session.execute(update(edge_job).filter_by(task_id="a").values(state="success"))
    scheduler.step()
    assert (gate.state, scheduler.executor.task_ids) == ("queued", ["b", "a"])

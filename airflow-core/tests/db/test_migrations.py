"""The migrations build what the models describe, and Airflow copes before they have run."""

import pytest
from airflow.sdk import DAG
from airflow.utils.session import create_session
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from airflow_webhooks.core.db import manager
from airflow_webhooks.core.db.manager import WebhooksDBManager
from airflow_webhooks.core.db.tables import metadata
from airflow_webhooks.core.db.transactions import NotRecordedError
from webhooks_devel.dags import Work, preview
from webhooks_devel.github import pull_request


def migrate():
    with create_session() as session:
        WebhooksDBManager(session).upgradedb(use_migration_files=True)


@pytest.fixture
def unmigrated(session, monkeypatch):
    WebhooksDBManager(session).drop_tables(session.connection())
    session.commit()
    monkeypatch.setattr(manager, "_migrated", False)
    yield
    session.rollback()
    migrate()


def test_the_migrations_match_the_models(unmigrated, session):
    migrate()
    options = {"include_name": lambda name, kind, _: kind != "table" or name in metadata.tables}
    assert compare_metadata(MigrationContext.configure(session.connection(), opts=options), metadata) == []
    assert WebhooksDBManager(session).check_migration()


def test_before_the_migration_other_dags_run_and_ours_say_what_to_do(
    unmigrated, sync_dags, trigger_run, scheduler, stage
):
    with DAG("plain") as plain:
        Work(task_id="t")
    with pytest.raises(RuntimeError, match=r"Dag 'preview'.*airflow db migrate"):
        sync_dags(plain, preview())
    trigger_run("plain")
    scheduler.step()
    assert scheduler.executor.task_ids == ["t"]
    with pytest.raises(NotRecordedError, match="airflow db migrate"):
        stage.send(pull_request("labeled"))

    stage.session.commit()
    migrate()
    sync_dags(preview())
    assert stage.send(pull_request("labeled")).outcome == "accepted"

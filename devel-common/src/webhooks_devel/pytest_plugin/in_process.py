"""Fixtures for tests that call Airflow and the product inside the test process."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest
from sqlalchemy import Engine
from sqlalchemy.orm import Session, close_all_sessions

from webhooks_devel.databases import DatabaseServer
from webhooks_devel.environment import Config, config_variables
from webhooks_devel.pytest_plugin import DATABASE, SERVER
from webhooks_devel.races import Race
from webhooks_devel.statements import Statements, record_statements
from webhooks_devel.tables import Snapshot

if TYPE_CHECKING:
    from airflow.models import DagRun

    from webhooks_devel.components import Scheduler


@pytest.fixture(scope="session")
def database_server(pytestconfig: pytest.Config) -> DatabaseServer:
    """The running server of ``--db``. All tests share it, so one that stops a server starts its own."""
    server = pytestconfig.stash[SERVER]
    server.start()
    return server


@pytest.fixture(scope="session")
def database(database_server: DatabaseServer) -> Iterator[Engine]:
    """Airflow's engine, on a database migrated as ``airflow db migrate`` does it."""
    from airflow import settings
    from airflow.providers_manager import ProvidersManager
    from airflow.utils.db import upgradedb

    database_server.create_database(DATABASE)
    # At the default of 500, the statements of the scheduler and the endpoint push each other out.
    settings.get_engine()._compiled_cache.capacity = 5000
    ProvidersManager().initialize_providers_configuration()
    upgradedb()
    yield settings.get_engine()
    settings.get_engine().dispose()


@pytest.fixture(scope="session")
def reset_database(database: Engine) -> Iterator[Callable[[], None]]:
    """Empties the tables, for a test that plays many rounds."""
    snapshot = Snapshot(database)

    def reset() -> None:
        close_all_sessions()
        snapshot.restore()

    yield reset
    snapshot.close()


@pytest.fixture
def session(reset_database: Callable[[], None]) -> Iterator[Session]:
    """The test's own session. Code that opens another sees only what this one has committed."""
    from airflow import settings

    assert settings.NonScopedSession
    yield settings.NonScopedSession()
    reset_database()


@pytest.fixture
def sync_dags(session: Session) -> Callable[..., None]:
    from airflow_webhooks.core.dag_processor import _recent_webhook
    from webhooks_devel.components import beside, write_dags

    _recent_webhook.cache_clear()  # An earlier test can have had another connection under the same name.

    def sync(*dags: Any, **options: Any) -> None:
        with beside(session):
            write_dags(*dags, **options)

    return sync


@pytest.fixture
def trigger_run(session: Session) -> Callable[..., DagRun]:
    """Creates a queued manual run. Takes the arguments of Airflow's ``trigger_dag``, such as ``conf``."""
    from airflow.api.common.trigger_dag import trigger_dag
    from airflow.utils.types import DagRunTriggeredByType

    def trigger(dag_id: str, **options: Any) -> DagRun:
        options = {"triggered_by": DagRunTriggeredByType.REST_API, "replace_microseconds": False, **options}
        run = trigger_dag(dag_id, session=session, **options)
        session.commit()
        assert run
        return run

    return trigger


@pytest.fixture
def make_scheduler(session: Session, monkeypatch: pytest.MonkeyPatch) -> Callable[[], Scheduler]:
    from airflow_webhooks.core.db.notifications import Listener
    from webhooks_devel.components import Scheduler

    class DeafListener(Listener):
        """A real one would take a warm connection out of the pool at every step, and hear nothing."""

        def _connect(self) -> None:
            return

    monkeypatch.setattr("airflow_webhooks.core.pace.Listener", DeafListener)
    # The background jobs' threads would move by themselves.
    monkeypatch.setattr("airflow_webhooks.core.background.running", nullcontext)
    return functools.partial(Scheduler, session)


@pytest.fixture
def scheduler(make_scheduler: Callable[[], Scheduler]) -> Scheduler:
    return make_scheduler()


def _forget_configuration() -> None:
    from airflow.configuration import conf
    from airflow.sdk.configuration import conf as sdk_conf

    from airflow_webhooks.core.db.teams import has_teams
    from airflow_webhooks.core.settings import get_settings

    conf.invalidate_cache()
    sdk_conf.invalidate_cache()
    get_settings.cache_clear()
    has_teams.cache_clear()
    if access := sys.modules.get("airflow_webhooks.core.rest_api.access"):
        access._recent_owner.cache_clear()


@pytest.fixture
def conf_vars() -> Iterator[Callable[[Config], None]]:
    """``conf_vars({("core", "multi_team"): True})`` holds until the test ends."""
    with pytest.MonkeyPatch.context() as patch:

        def override(config: Config) -> None:
            for name, value in config_variables(config).items():
                patch.setenv(name, value)
            _forget_configuration()

        yield override
    _forget_configuration()


@pytest.fixture
def settings(conf_vars: Callable[[Config], None]) -> Callable[..., None]:
    """``settings(names="github,gitlab")`` overrides ``[webhooks]`` until the test ends."""
    return lambda **values: conf_vars({("webhooks", key): value for key, value in values.items()})


@pytest.fixture
def statements() -> Callable[[], AbstractContextManager[Statements]]:
    return record_statements


@pytest.fixture
def race(session: Session) -> Iterator[Race]:
    with Race() as race:
        yield race
        # A side may be waiting for a lock of the test's.
        session.rollback()

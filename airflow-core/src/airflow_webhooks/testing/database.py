"""An empty SQLite database that stands in for Airflow's own, which a test must neither need nor change."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from airflow import settings
from airflow.providers_manager import ProvidersManager
from airflow.utils.db import initdb
from sqlalchemy import Engine, event

# All that ``configure_orm`` reads and sets.
_ORM = ("SQL_ALCHEMY_CONN", "SQL_ALCHEMY_CONN_ASYNC", "engine", "async_engine")
_SESSIONS = ("Session", "NonScopedSession", "AsyncSession")


@contextlib.contextmanager
def empty_database() -> Iterator[Path]:
    """Make Airflow use an empty database within the block. Yields a temporary folder."""
    folder, orm = _migrated()
    _copy(folder / "empty.db", folder / "airflow.db")
    with _using(orm):
        try:
            yield folder
        finally:
            orm["Session"].remove()


@functools.cache
def _migrated() -> tuple[Path, dict[str, Any]]:
    """Create and migrate the database. This takes seconds, so each process does it once."""
    temporary = tempfile.TemporaryDirectory(prefix="airflow-webhooks-")
    atexit.register(temporary.cleanup)
    folder = Path(temporary.name)
    orm: dict[str, Any] = dict.fromkeys(_ORM + _SESSIONS)
    orm["SQL_ALCHEMY_CONN"] = f"sqlite:///{folder}/airflow.db"
    orm["SQL_ALCHEMY_CONN_ASYNC"] = f"sqlite+aiosqlite:///{folder}/airflow.db"
    with _using(orm):
        settings.configure_orm()
        ProvidersManager().initialize_providers_configuration()
        event.listen(Engine, "before_cursor_execute", _without_collations, retval=True)
        try:
            initdb()
        finally:
            event.remove(Engine, "before_cursor_execute", _without_collations)
        orm = {name: getattr(settings, name) for name in orm}
    _copy(folder / "airflow.db", folder / "empty.db")
    return folder, orm


def _without_collations(connection: Any, cursor: Any, sql: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    """In a process that is configured for MySQL, Airflow's models name a collation which SQLite lacks."""
    return re.sub(r' COLLATE "?\w+"?', "", sql) if connection.dialect.name == "sqlite" else sql, parameters


@contextlib.contextmanager
def _using(orm: dict[str, Any]) -> Iterator[None]:
    variables = {
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": orm["SQL_ALCHEMY_CONN"],
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_ASYNC": orm["SQL_ALCHEMY_CONN_ASYNC"],
    }
    with mock.patch.dict(os.environ, variables), mock.patch.multiple(settings, create=True, **orm):
        yield


def _copy(source: Path, target: Path) -> None:
    """Copy with SQLite's backup and not as a file, so that open connections see the change."""
    with (
        contextlib.closing(sqlite3.connect(source)) as old,
        contextlib.closing(sqlite3.connect(target)) as new,
    ):
        old.backup(new)

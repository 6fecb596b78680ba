"""Lets ``airflow db migrate``, ``reset`` and ``check-migrations`` look after our tables."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from airflow.utils.db_manager import BaseDBManager
from sqlalchemy import column, inspect, select, table

from airflow_webhooks.core.db import tables
from airflow_webhooks.core.db.tables import VERSION_TABLE

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

NOT_MIGRATED = "The tables of airflow-webhooks are missing or out of date. Run `airflow db migrate`."

_MIGRATIONS = Path(__file__).parent / "migrations"


class WebhooksDBManager(BaseDBManager):
    metadata = tables.metadata
    migration_dir = str(_MIGRATIONS)
    alembic_file = str(_MIGRATIONS / "alembic.ini")
    version_table_name = VERSION_TABLE
    supports_table_dropping = True

    def get_current_revision(self) -> str | None:
        # Alembic would log two lines each time, and until the migration a scheduler asks every second.
        connection = self.session.connection()
        if not inspect(connection).has_table(VERSION_TABLE):
            return None
        return connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE)))


_migrated = False


def is_migrated(*, session: Session) -> bool:
    """Tell whether our tables can be used. Once they can, this process asks the database no more."""
    global _migrated
    _migrated = _migrated or WebhooksDBManager(session).check_migration()
    return _migrated

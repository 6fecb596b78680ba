"""Runs our migrations on Airflow's database, under a version table of their own."""

from __future__ import annotations

from airflow import settings
from alembic import context

from airflow_webhooks.core.db.tables import VERSION_TABLE, metadata

with settings.get_engine().connect() as connection:
    context.configure(
        connection=connection,
        target_metadata=metadata,
        version_table=VERSION_TABLE,
        transaction_per_migration=True,
    )
    with context.begin_transaction():
        context.run_migrations()

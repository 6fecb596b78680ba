"""
The connections that record deliveries, which on PostgreSQL are a pool of their own.

A delivery takes a connection twice: for its transaction, and for one look after the commit. Airflow's pool
tests a connection with a statement each time, and hands out the one that has rested longest, whose caches are
cold. That and the look's BEGIN and ROLLBACK take a delivery past its target for CPU in ``make bench``.

So this pool hands out the connection that was used last, untested. If that has died, SQLAlchemy replaces
every connection, and ``in_transaction`` tries again. All else is as Airflow's settings have it.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from airflow import settings
from airflow.configuration import conf
from airflow.utils.orm_event_handlers import setup_event_handlers
from sqlalchemy import QueuePool

if TYPE_CHECKING:
    from sqlalchemy import Engine


def engine_for_deliveries() -> Engine:
    return _beside(settings.get_engine())


def engine_for_one_read() -> Engine:
    """Shares that pool, and on PostgreSQL begins no transaction."""
    return _without_transactions(engine_for_deliveries())


@functools.cache
def _beside(airflows: Engine) -> Engine:
    if airflows.dialect.name != "postgresql" or not isinstance(airflows.pool, QueuePool):
        return airflows
    engine = settings.create_metadata_engine(
        str(settings.SQL_ALCHEMY_CONN),
        engine_args=settings.prepare_engine_args() | {"pool_use_lifo": True, "pool_pre_ping": False},
        connect_args=conf.getimport("database", "sql_alchemy_connect_args", fallback=None) or {},
    )
    setup_event_handlers(engine)
    return engine


@functools.cache
def _without_transactions(engine: Engine) -> Engine:
    return (
        engine.execution_options(isolation_level="AUTOCOMMIT")
        if engine.dialect.name == "postgresql"
        else engine
    )

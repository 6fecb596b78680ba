"""
The connections that record deliveries, which on PostgreSQL are a pool of their own.

A delivery takes a connection twice: for its transaction, and for one look after the commit. Airflow's pool
tests a connection with a statement each time, and hands out the one that has rested longest, whose caches are
cold. That and the look's BEGIN and ROLLBACK take a delivery past its target for CPU in ``make bench``.

So this pool hands out the connection that was used last, untested. If that has died, SQLAlchemy replaces
every connection, and ``in_transaction`` tries again. It also writes JSON with msgspec, as an event holds a
whole payload. All else is as Airflow's settings have it.
"""

from __future__ import annotations

import functools
import json
import os
from typing import TYPE_CHECKING, Any

import msgspec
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
        engine_args=settings.prepare_engine_args()
        | {"pool_use_lifo": True, "pool_pre_ping": False, "json_serializer": _to_json},
        connect_args=conf.getimport("database", "sql_alchemy_connect_args", fallback=None) or {},
    )
    setup_event_handlers(engine)
    os.register_at_fork(after_in_child=functools.partial(engine.dispose, close=False))
    return engine


def _to_json(value: Any) -> str:
    encoded = msgspec.json.encode(value)
    # msgspec cannot escape other characters, and escapes pass whatever encoding the database has.
    return encoded.decode() if encoded.isascii() else json.dumps(value)


@functools.cache
def _without_transactions(engine: Engine) -> Engine:
    return (
        engine.execution_options(isolation_level="AUTOCOMMIT")
        if engine.dialect.name == "postgresql"
        else engine
    )

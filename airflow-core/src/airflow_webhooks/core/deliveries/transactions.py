"""Transactions that are quick to give up on a lock, and are tried again, since most senders never are."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from airflow.utils.session import create_session
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from airflow_webhooks.core.models.locks import LOCK_WAIT_SECONDS, short_lock_waits
from airflow_webhooks.core.models.manager import NOT_MIGRATED, is_migrated

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_T = TypeVar("_T")

TRIES = 3  # With the cap on each lock wait, that fits in the ten seconds that GitHub gives.


class NotRecordedError(Exception):
    """The database did not take a delivery. The message names the cause, and holds none of the payload."""


def in_transaction(
    work: Callable[[Session], _T], *, retry_on: tuple[type[Exception], ...] = (), takes_locks: bool = True
) -> _T:
    """Run ``work`` and commit. After a deadlock, a lock time-out or a lost connection, run it again."""
    give_up_at = time.monotonic() + LOCK_WAIT_SECONDS * TRIES
    tries_left = TRIES
    while True:
        tries_left -= 1
        try:
            with create_session(scoped=False) as session:
                if not is_migrated(session=session):
                    raise NotRecordedError(NOT_MIGRATED)
                with short_lock_waits(session) if takes_locks else contextlib.nullcontext():
                    return work(session)
        except SQLAlchemyError as error:
            may_pass = isinstance(error, (OperationalError, *retry_on))
            if not may_pass or not tries_left or time.monotonic() > give_up_at:
                raise NotRecordedError(_cause(error)) from None


def _cause(error: SQLAlchemyError) -> str:
    # SQLAlchemy's own message quotes the statement's parameters, and the driver's later lines can too.
    cause = error.orig if isinstance(error, DBAPIError) else error
    return f"The database failed: {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"

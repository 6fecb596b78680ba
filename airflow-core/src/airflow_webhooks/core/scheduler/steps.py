"""The transactions that we commit between two rounds of Airflow's scheduling."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import structlog

from airflow_webhooks.core.models.locks import short_lock_waits

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.events import AfterCommit

log = structlog.get_logger(__name__)


@contextlib.contextmanager
def step(session: Session, *, patient: bool = True) -> Iterator[AfterCommit]:
    """Commit the block alone, and then make the calls that it has listed."""
    after_commit: AfterCommit = []
    try:
        with short_lock_waits(session, patient=patient):
            yield after_commit
            session.flush()
        session.commit()
        for call in after_commit:
            try:
                call()
            except Exception:
                log.exception("Announcing a committed change failed")
    finally:
        session.rollback()
        session.expunge_all()

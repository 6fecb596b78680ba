"""
The background job that writes a commit's status whenever it differs from what was last written.

One scheduler runs the job at a time. It looks for changes twice a second, and leaves the calls to the hosts
to one ``Writer`` for each connection.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.utils.sqlalchemy import UtcDateTime
from sqlalchemy import bindparam, delete, exists, func, null, select, union

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.db.statuses import forgotten_statuses
from airflow_webhooks.core.db.tables import dag_commit_status, webhook_status, webhook_status_entry
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.statuses.deriving import BATCH, changed_entries, changed_unnoticed, derive
from airflow_webhooks.core.statuses.writing import Writer, is_due

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LOOK_SECONDS = 0.5
SWEEP_SECONDS = 60.0
_LONGEST_SLEEP = 1.5

_status = webhook_status.c
_IS_NEEDED = select(
    exists().select_from(dag_commit_status)
    | exists().where(webhook_status_entry.c.is_watched.is_not(None))
    | exists().where(_status.due_at.is_not(None))
    | exists().where(_status.rerun_due.is_not(None))
)
_WORK = union(
    select(_status.conn_id, _status.team_name, null().label("rerun")).where(
        is_due(bindparam("now", type_=UtcDateTime))
    ),
    select(null(), null(), _status.id).where(_status.rerun_due.is_not(None)),
)


def has_statuses(session: Session) -> bool:
    """Tell whether a Dag reports, or one that did has left a status unfinished."""
    return bool(session.connection().scalar(_IS_NEEDED))


def gauge_failing_statuses(keep_lease: Callable[[], None]) -> None:
    """A background job. It counts the statuses whose last write failed, and that will be tried again."""
    failing = select(func.count()).where(_status.due_at.is_not(None), _status.error.is_not(None))
    count = in_transaction(lambda session: session.execute(failing).scalar_one(), takes_locks=False)
    telemetry.gauge_failing_statuses(count)


def _due(session: Session) -> Sequence[Any]:
    """Return the connections that have a write due, and the statuses that have a *Re-run* due."""
    return session.connection().execute(_WORK, {"now": timezone.utcnow()}).all()


def _find_work(session: Session) -> tuple[Sequence[int], Sequence[Any]]:
    entry_ids = changed_entries(session=session)
    return entry_ids, () if entry_ids else _due(session)


def _derive(entry_ids: Sequence[int], session: Session) -> Sequence[Any]:
    derive(entry_ids, session=session)
    return _due(session)


class Reporter:
    def __init__(self, rerun: Callable[[str], None]) -> None:
        """:param rerun: Acts on a press of *Re-run*, given the status's id."""
        self._rerun = rerun
        self._writers: dict[tuple[str, str | None], Writer] = {}
        """By connection id and team."""
        self._threads: dict[Writer, threading.Thread] = {}
        self._stopping = threading.Event()
        self._is_behind = False

    def run(self, keep_lease: Callable[[], None]) -> None:
        """Return only once there is nothing to report."""
        self._stopping, sweep_at = threading.Event(), 0.0
        try:
            while True:
                keep_lease()
                if (began := time.monotonic()) >= sweep_at:
                    if not in_transaction(has_statuses, takes_locks=False):
                        return
                    # Space slow sweeps out, so that they take at most a thousandth of the time.
                    if not self.sweep():
                        sweep_at = began + max(SWEEP_SECONDS, (time.monotonic() - began) * 1000)
                began = time.monotonic()
                self.look()
                seconds = time.monotonic() - began
                time.sleep(
                    min(seconds if self._is_behind else max(LOOK_SECONDS, seconds * 4), _LONGEST_SLEEP)
                )
        finally:
            self._stopping.set()

    def sweep(self) -> bool:
        """Read all settled entries, for what ``look`` cannot see. Return whether there is more to do."""

        def work(session: Session) -> bool:
            if entry_ids := changed_unnoticed(session=session):
                derive(entry_ids, session=session)
            for table, is_forgotten in forgotten_statuses():
                session.execute(delete(table).where(is_forgotten))
            return len(entry_ids) == BATCH

        return in_transaction(work)

    def look(self) -> list[threading.Thread]:
        """Derive what has changed, and set writers to work. Return the threads that are writing."""
        entry_ids, work = in_transaction(_find_work, takes_locks=False)
        self._is_behind = len(entry_ids) == BATCH
        if entry_ids:
            work = in_transaction(functools.partial(_derive, entry_ids))
        for conn_id, team, status_id in work:
            if conn_id:
                self._start_writer(conn_id, team)
            else:
                self._rerun(status_id)
        return [thread for thread in self._threads.values() if thread.is_alive()]

    def _start_writer(self, conn_id: str, team: str | None) -> None:
        writer = self._writers[conn_id, team] = self._writers.get((conn_id, team)) or Writer(conn_id, team)
        if writer.is_ready and not (writer in self._threads and self._threads[writer].is_alive()):
            name = f"webhooks-statuses-{conn_id}"
            thread = threading.Thread(target=writer.write_due, args=(self._stopping,), name=name, daemon=True)
            self._threads[writer] = thread
            thread.start()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

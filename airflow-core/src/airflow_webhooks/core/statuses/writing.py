"""Writing one connection's due statuses, one after another, and retrying those that fail."""

from __future__ import annotations

import functools
import threading
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from airflow.utils.sqlalchemy import UtcDateTime
from sqlalchemy import ColumnElement, case, literal, select, update

from airflow_webhooks.core.connections.hosts import RateLimitedError, SenderError
from airflow_webhooks.core.connections.loading import BackendError, WebhookError
from airflow_webhooks.core.db.statuses import uses_connection
from airflow_webhooks.core.db.tables import webhook_status, webhook_status_entry
from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.statuses.access import Access, read_access
from airflow_webhooks.core.statuses.hosts import StatusApi, Write, open_api
from airflow_webhooks.core.statuses.links import links_to
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.statuses.targets import Host, Target

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

HOLD = timedelta(seconds=60)
"""No other scheduler writes a status for this long after one has begun to."""
CONFIRM_AFTER = timedelta(seconds=60)
"""A write that got no answer can land after a later write. So the status is written again after this long."""
REREAD_AFTER = timedelta(seconds=10)
LONGEST_OUTAGE_PAUSE = 30
LONGEST_REFUSAL_PAUSE = 900
_FAILURES_OF_OUTAGE = 3
"""
When this many statuses fail in a row, the host counts as down.

Fewer may each have a fault of their own.
"""

_status, _entry = webhook_status.c, webhook_status_entry.c


def is_due(now: Any) -> ColumnElement[bool]:
    return (_status.due_at <= now) & (_status.held_until.is_(None) | (_status.held_until <= now))


class Writer:
    """Writes one connection's statuses. It has a thread while it has work, so that no host delays another."""

    def __init__(self, conn_id: str, team: str | None) -> None:
        self._conn_id, self._team = conn_id, team
        self._is_its_status = uses_connection(conn_id, team)
        self._access: Access | WebhookError | None = None
        self._apis: dict[Host, StatusApi] = {}
        self._reread_at = self._paused_until = timezone.utcnow()
        self._failed_in_a_row: set[str] = set()

    @property
    def is_ready(self) -> bool:
        """A paused writer still reads its connection now and then, as a new token ends the pause."""
        return timezone.utcnow() >= min(self._paused_until, self._reread_at)

    def close(self) -> None:
        while self._apis:
            self._apis.popitem()[1].close()

    def write_due(self, stopping: threading.Event) -> None:
        try:
            while not stopping.is_set():
                self._reread()
                if timezone.utcnow() < self._paused_until or not (row := in_transaction(self._claim)):
                    return
                in_transaction(functools.partial(_store, row, self._write(row)))
        except NotRecordedError as error:
            log.warning("Writing commit statuses was cut short", conn_id=self._conn_id, cause=str(error))
            self._pause(1)
        except Exception as error:  # Its text or its frames could hold the token.
            log.error("Writing commit statuses failed", conn_id=self._conn_id, cause=type(error).__name__)
            self._pause(1)

    def _reread(self) -> None:
        if self._access and timezone.utcnow() < self._reread_at:
            return
        self._reread_at, before = timezone.utcnow() + REREAD_AFTER, self._access
        try:
            self._access = read_access(self._conn_id, self._team)
        except WebhookError as error:
            if not (isinstance(error, BackendError) and isinstance(before, Access)):
                self._access = error
            return
        if self._access != before:
            self.close()
            self._paused_until = timezone.utcnow()
            failed = self._is_its_status & _status.due_at.is_not(None) & _status.needs_mending
            again = update(webhook_status).where(failed).values(due_at=self._paused_until)
            in_transaction(lambda session: session.execute(again))

    def _claim(self, session: Session) -> Any:
        """
        Claim the next due status, and return its row from before the claim.

        The claim marks the status as in doubt, until its write is known to have ended.
        """
        now = timezone.utcnow()
        due = select(_status.id).where(self._is_its_status, is_due(now))
        if not (status_id := session.scalar(due.order_by(_status.failures, _status.due_at).limit(1))):
            return None
        its_entry = (_entry.target, _entry.inbound_delivery_id)
        query = select(webhook_status, *its_entry).where(
            _status.id == status_id, _entry.id == _status.entry_id
        )
        row = session.execute(query).one()
        claim = {"held_until": now + HOLD, "doubted_at": now}
        # Store the App's id now, as the write's echo can arrive before the write's answer.
        if isinstance(self._access, Access) and self._access.app_id:
            claim["app_id"] = self._access.app_id  # type: ignore[assignment]
        is_unchanged = _status.written_at.is_not_distinct_from(row.written_at)
        claimed = update(webhook_status).where(_status.id == status_id, is_due(now), is_unchanged)
        return row if session.connection().execute(claimed.values(claim)).rowcount else None

    def _write(self, row: Any) -> dict[str, Any]:
        """Return the status's new values."""
        began_at, target = timezone.utcnow(), Target(**row.target)
        links = links_to(row.shown_dag_id, row.run_id, row.inbound_delivery_id)
        write = Write(target, State(row.state), links, row.handle or {}, row.doubted_at is not None)
        try:
            handle = self._api(target.host).write(write)
        except (SenderError, WebhookError) as error:
            if str(error) != row.error:
                where = {"conn_id": self._conn_id, "dag_id": row.shown_dag_id, "commit": target.head_sha}
                log.warning("A commit status was not written", **where, cause=str(error))
            return self._after_failure(row, error)
        self._failed_in_a_row.clear()
        may_be_overtaken = row.doubted_at and began_at < row.doubted_at + CONFIRM_AFTER
        return {
            "handle": handle or None,
            "written_version": row.version,
            "written_at": timezone.utcnow(),
            "doubted_at": row.doubted_at if may_be_overtaken else None,
            "due_at": row.doubted_at + CONFIRM_AFTER if may_be_overtaken else None,
            "failures": 0,
            "error": None,
            "needs_mending": None,
        }

    def _api(self, host: Host) -> StatusApi:
        if not isinstance(self._access, Access):
            raise (self._access or WebhookError()).with_traceback(None)
        if host not in self._apis:
            self._apis[host] = open_api(host, self._access)
        return self._apis[host]

    def _after_failure(self, row: Any, error: SenderError | WebhookError) -> dict[str, Any]:
        status = error.status if isinstance(error, SenderError) else None
        values = {"error": str(error), "failures": row.failures + 1, "doubted_at": row.doubted_at}
        needs_mending, wait = True, 0.0
        if error is self._access:
            self._paused_until, needs_mending = self._reread_at, not isinstance(error, BackendError)
        elif isinstance(error, SenderError) and (isinstance(error, RateLimitedError) or status == 401):
            self._pause(error.pause)
            needs_mending = status == 401
        elif isinstance(error, WebhookError) or (status and status < 500 and status not in (408, 409)):
            wait, needs_mending = _doubling(row.failures + 2, LONGEST_REFUSAL_PAUSE), status != 422
        else:  # The host may have acted all the same.
            del values["doubted_at"]
            wait, needs_mending = _doubling(row.failures, LONGEST_OUTAGE_PAUSE), bool(error.pause)
            self._failed_in_a_row.add(row.id)
            if (beyond := len(self._failed_in_a_row) - _FAILURES_OF_OUTAGE) >= 0:
                self._pause(_doubling(beyond, LONGEST_OUTAGE_PAUSE))
        now = timezone.utcnow()
        # The repository or the commit may be gone for good. Gitea answers 500 for an unknown commit.
        is_refused = wait and status and status <= 500
        is_old = (now - row.changed_at).total_seconds() > get_settings().delivery_retention
        due_at = None if is_refused and is_old else now + timedelta(seconds=wait)
        return values | {"due_at": due_at, "needs_mending": needs_mending}

    def _pause(self, seconds: float) -> None:
        self._paused_until = timezone.utcnow() + timedelta(seconds=seconds)


def _doubling(times: int, most: float) -> float:
    return min(2.0 ** min(times, 20), most)


def _store(row: Any, values: dict[str, Any], session: Session) -> None:
    """Store the result of a write. A status that has changed during its write stays due."""
    due_at: datetime | None = values["due_at"]
    if_unchanged = case((_status.version == row.version, literal(due_at, UtcDateTime)), else_=_status.due_at)
    ended = values | {"due_at": if_unchanged, "held_until": None}
    session.execute(update(webhook_status).where(_status.id == row.id).values(ended))

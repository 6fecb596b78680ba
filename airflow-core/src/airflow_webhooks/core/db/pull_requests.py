"""
The head of a pull request, as its own events have shown it.

The head is read from the stored records of those events, so a delivery needs no extra write. Only when
cleaning removes the record of an open pull request is its head copied to ``inbound_pull_request``.
"""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ColumnElement, delete, select

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import among, insert_many_missing
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_pull_request
from airflow_webhooks.shared.matching import values_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.keys import Key

COMMENT_EVENTS = ("issue_comment", "pull_request_comment")
INHERITED = ("head_sha", "branch", "base_branch", "fork", "draft")

_NEWEST_READ = 50
_PAGE = 1000

_record, _kept = inbound_delivery.c, inbound_pull_request.c
_OWN_EVENTS = select(
    *(_record.id, _record.webhook, _record.key_digest, _record.stable_digest, _record.description),
    *(_record.happened_at, _record.tiebreak_at, _record.received_at),
).where(
    _record.event.startswith("pull_request", autoescape=True),
    _record.event.not_in(COMMENT_EVENTS),
    _record.key_digest.is_not(None),
)


class Head(NamedTuple):
    happened_at: datetime
    tiebreak_at: datetime
    known_since: datetime
    """The event's time, or the time of its receipt if it has none."""
    attributes: dict[str, Any]

    @property
    def place(self) -> tuple[datetime, datetime]:
        return self.happened_at, self.tiebreak_at


def _head_in(row: Any) -> Head | None:
    held, time = row.description["attributes"], row.description["occurred_at"]
    # Skip an event without a time, which may be an old event that came late. The exception is a new commit,
    # to which Gitea gives no time at all.
    if "head_sha" not in held or not (time or "synchronize" in values_of(held, "action")):
        return None
    return Head(
        row.happened_at or row.received_at,
        row.tiebreak_at or row.received_at,
        datetime.fromisoformat(time) if time else row.received_at,
        {name: held[name] for name in (*INHERITED, "state") if name in held},
    )


def head_before(second: datetime, webhook: str, key: Key, *, session: Session) -> Head | None:
    """Return the head shown by the pull request's newest event from before the given second."""
    of_key = _record.key_digest == key.digest
    if key.stable_digest:  # It finds the events from before the repository was renamed.
        of_key = (of_key & _record.stable_digest.is_(None)) | (_record.stable_digest == key.stable_digest)
    query = _OWN_EVENTS.where(_record.webhook == webhook, of_key)
    query = query.order_by(_record.happened_at.desc(), _record.id.desc()).limit(_NEWEST_READ)
    heads = [head for head in map(_head_in, execute_sorted(query, _record.id, session=session)) if head]
    heads += _kept_heads(webhook, [key.stable_digest or key.digest], session).values()
    earlier = (head for head in heads if head.known_since < second.replace(microsecond=0))
    return max(earlier, key=lambda head: head.place, default=None)


def _are_kept(webhook: str, key_digests: list[str], session: Session) -> ColumnElement[bool]:
    return (_kept.webhook == webhook) & among(_kept.key_digest, key_digests, session=session)


def _kept_heads(webhook: str, key_digests: list[str], session: Session) -> dict[str, Head]:
    query = select(_kept.key_digest, *(_kept[name] for name in Head._fields))
    rows = session.execute(query.where(_are_kept(webhook, key_digests, session)))
    return {key_digest: Head(*fields) for key_digest, *fields in rows}


def keep_heads(going: ColumnElement[bool], *, session: Session) -> None:
    """Call this before the records that meet ``going`` are deleted."""
    query, last_id = _OWN_EVENTS.where(going).order_by(_record.id).limit(_PAGE), 0
    while rows := execute_sorted(query.where(_record.id > last_id), _record.id, session=session).all():
        by_webhook: dict[str, dict[str, Head]] = defaultdict(dict)
        for row in rows:
            newest, key_digest = by_webhook[row.webhook], row.stable_digest or row.key_digest
            if (head := _head_in(row)) and head.place >= newest.get(key_digest, head).place:
                newest[key_digest] = head
        for webhook, heads in sorted(by_webhook.items()):
            _replace_older(webhook, heads, session)
        last_id = rows[-1].id


def _replace_older(webhook: str, heads: dict[str, Head], session: Session) -> None:
    kept = _kept_heads(webhook, list(heads), session)
    newer = {digest: head for digest, head in heads.items() if kept.get(digest, head).place <= head.place}
    if outdated := sorted(newer.keys() & kept.keys()):
        session.execute(delete(inbound_pull_request).where(_are_kept(webhook, outdated, session)))
    rows = [
        {"webhook": webhook, "key_digest": digest} | head._asdict()
        for digest, head in sorted(newer.items())
        if head.attributes.get("state") != "closed"
    ]
    if rows:
        insert_many_missing(inbound_pull_request, rows, session=session)

"""
What people search deliveries by: the columns that a record is found by, and the reading of what they type.

A record has those columns from its insert on. A background job fills them in for the records of a version
that had none, a batch at a time, so that the migration rewrites no row.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from sqlalchemy import ColumnElement, bindparam, func, or_, select, update

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.shared.keys import key_digest
from airflow_webhooks.shared.matching import Attributes, values_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

NO_NUMBER = -1
"""The ``key_number`` of a key that ends in none. It is null only in a record that has yet to be indexed."""

BATCH = 500
STILL_INDEXING = (
    "A scheduler has yet to index some deliveries from before the upgrade. Until it has, those are found "
    "only by their id, their whole key or a pull request's URL."
)

_row = inbound_delivery.c

_NUMBER = r"(?P<number>[0-9]{1,9})"
_KEY_END = re.compile(rf"[#!]{_NUMBER}\Z")
_NUMBERED = re.compile(rf"(?:(?P<repository>[^\s#!]*)\s?(?P<mark>[#!]))?{_NUMBER}")
_HASH = r"(?P<hash>[0-9a-f]{7,64})"
_COMMIT = re.compile(rf"(?:\S*@)?{_HASH}")
_URL = re.compile(r"(?:https?://[^/]+|[^/\s]+\.[a-z]+(?::[0-9]+)?)(?P<path>/[^?#]*).*", re.DOTALL)
_PAGES = "pull|pulls|pull-requests|merge_requests|issues|work_items|discussions"
_NUMBERED_PAGE = re.compile(rf"(?P<repository>/.+?)(?:/-)?/(?P<page>{_PAGES})/{_NUMBER}(?:[/.].*)?")
_COMMIT_PAGE = re.compile(rf".+/commits?/{_HASH}/?")
_JIRA_PAGE = re.compile(r".*/browse/(?P<key>[^/]+)/?")
_BITBUCKET_SERVER_PATH = re.compile(r".*/projects(/[^/]+)/repos(/[^/]+)")
_DEEPEST_PATH = 24
_SHORTEST_STORED_HASH = 12  # Bitbucket's.


def search_columns(key: str | None, attributes: Attributes, actions: Actions) -> dict[str, Any]:
    """These are stored, so changing them takes a migration."""
    numbered = _KEY_END.search(key or "")
    commit = re.fullmatch(_HASH, next(iter(values_of(attributes, "head_sha")), "").lower())
    return {
        "key_number": int(numbered["number"]) if numbered else NO_NUMBER,
        "short_commit": _short(commit["hash"]) if commit else None,
        "missed_paused_dag": actions.missed_paused_dag or None,
    }


def _short(commit: str) -> int:
    return int(commit[:7], 16)


@dataclass(frozen=True)
class Search:
    """A record is found if it has this key, or meets one of the ways. Each way has its index."""

    key_digest: str
    ways: list[ColumnElement[bool]] = field(default_factory=list)

    @classmethod
    def parse(cls, typed: str) -> Search:
        """Try every reading: ``1234567`` can be an id, a key, a pull request or a commit."""
        typed = typed.strip()
        key = text = typed.lower()
        ways: list[ColumnElement[bool]] = [_row.delivery_id.in_({typed, text})]
        if url := _URL.fullmatch(text):
            path = unquote(url["path"]).replace("\0", "")
            if page := _NUMBERED_PAGE.fullmatch(path):
                ways.append(_of_page(page))
            elif page := _COMMIT_PAGE.fullmatch(path):
                ways.append(_of_commit(page["hash"]))
            elif page := _JIRA_PAGE.fullmatch(path):
                key = page["key"]
        if numbered := _NUMBERED.fullmatch(text):
            ways.append(_of_number(numbered))
        if commit := _COMMIT.fullmatch(text):
            ways.append(_of_commit(commit["hash"]))
        return cls(key_digest(key), ways)


def _of_number(typed: re.Match[str]) -> ColumnElement[bool]:
    number, key = int(typed["number"]), func.lower(_row.correlation_key)
    if not typed["mark"]:
        return _row.key_number == number
    end = f"{typed['repository']}{typed['mark']}{number}"
    ends_so = key.endswith(f"/{end}" if typed["repository"] else end, autoescape=True)
    return (_row.key_number == number) & or_(key == end, ends_so)


def _of_page(page: re.Match[str]) -> ColumnElement[bool]:
    # A host can be served under a path, so the repository is any end of what comes before the page.
    folders = _BITBUCKET_SERVER_PATH.sub(r"\1\2", page["repository"]).split("/")[1:][-_DEEPEST_PATH:]
    end = f"{'!' if page['page'] == 'merge_requests' else '#'}{int(page['number'])}"
    return _row.key_digest.in_([key_digest("/".join(folders[n:]) + end) for n in range(len(folders))])


def _of_commit(commit: str) -> ColumnElement[bool]:
    stored = func.lower(_row.description[("attributes", "head_sha")].as_string())
    return (_row.short_commit == _short(commit)) & stored.contains(commit[:_SHORTEST_STORED_HASH])


# Sorted by the index's own columns, so that no stale estimate of the nulls makes PostgreSQL scan the table.
_UNINDEXED = select(_row.id).where(_row.key_number.is_(None)).order_by(_row.key_number.desc(), _row.id.desc())
_TO_INDEX = select(_row.id, _row.correlation_key, _row.description, _row.actions)
_INDEX = update(inbound_delivery).where(_row.id == bindparam("record_id"), _row.key_number.is_(None))


def has_unindexed_records(*, session: Session) -> bool:
    return session.scalar(_UNINDEXED.limit(1)) is not None


def index_older_records(keep_lease: Callable[[], None]) -> float:
    """Fill in the columns of the records that lack them, the newest first. Then the job is idle."""
    while True:
        began = time.monotonic()
        if in_transaction(_index_batch) < BATCH:
            return math.inf
        time.sleep(2 * (time.monotonic() - began))  # Leaves most of the time to deliveries and scheduling.
        keep_lease()


def _index_batch(session: Session) -> int:
    ids = session.scalars(_UNINDEXED.limit(BATCH)).all()
    values = [
        search_columns(row.correlation_key, row.description["attributes"], Actions(**row.actions))
        | {"record_id": row.id}
        for row in session.execute(_TO_INDEX.where(_row.id.in_(ids)))
    ]
    if values:
        session.connection().execute(_INDEX, values)
    return len(values)

"""
What people search deliveries by: the columns that a record is found by, and the reading of what they type.

A record has those columns from its insert on. A push's other commits and branches are *terms*, in a table of
their own. A background job indexes the records of earlier versions, a batch at a time, so that a migration
rewrites no row.
"""

from __future__ import annotations

import functools
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from sqlalchemy import ColumnElement, bindparam, func, or_, select, update

from airflow_webhooks.core.db.statements import distinct_values, insert_many_missing
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_search_term
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.sources.fields import texts_at
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import key_digest
from airflow_webhooks.shared.matching import PUSHES, Attributes, values_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

NO_NUMBER = -1
"""The ``key_number`` of a key that does not end in a number."""
NO_REPOSITORY = -1
"""The ``repository_hash`` of a delivery that names none. It is null only until a record is indexed."""

BATCH = 500
STILL_INDEXING = (
    "A scheduler has yet to index some deliveries from before the upgrade. Until it has, a search for a "
    "number, a commit, a repository or a branch can miss them."
)

_row, _term = inbound_delivery.c, inbound_search_term.c

_NUMBER = r"(?P<number>[0-9]{1,9})"
_KEY_END = re.compile(rf"[#!]{_NUMBER}\Z")
_NUMBERED = re.compile(rf"(?:(?P<repository>[^\s#!]*)\s?(?P<mark>[#!]))?{_NUMBER}")
_KINDS = r"pr|mr|pull|pull request|merge request|issue"
_WORDED = re.compile(rf"(?:(?P<repository>[^\s#!]+)\s+)??(?:{_KINDS})[\s-]*(?P<mark>[#!])?{_NUMBER}")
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
_COMMITS_OF_PUSH = ("commits.*.id", "push.changes.*.commits.*.hash")
_SHORTEST_ID_START = 7
_IDS_READ = 100
_OWNERS = 2**32


def search_columns(key: str | None, attributes: Attributes) -> dict[str, Any]:
    """These are stored, so changing them takes a migration."""
    numbered = _KEY_END.search(key or "")
    commit = re.fullmatch(_HASH, next(iter(values_of(attributes, "head_sha")), "").lower())
    repositories, branches = values_of(attributes, "repository"), _branches(attributes)
    return {
        "key_number": int(numbered["number"]) if numbered else NO_NUMBER,
        "short_commit": _short(commit["hash"]) if commit else None,
        "repository_hash": _repository_hash(repositories[0]) if repositories else NO_REPOSITORY,
        "branch_hash": _branch_hash(branches[0]) if branches else None,
    }


def file_terms(
    record_id: int, event: str, attributes: Attributes, payload: Callable[[], Any], *, session: Session
) -> None:
    """Store what a push is found by besides its columns. Other deliveries cost no statement."""
    if event not in PUSHES:
        return
    heads, body = values_of(attributes, "head_sha"), payload()
    commits = {*heads, *(commit for path in _COMMITS_OF_PUSH for commit in texts_at(body, path))}
    others = (commit.lower() for commit in commits.difference(heads[:1]))
    terms = {_commit_term(commit) for commit in others if re.fullmatch(_HASH, commit)}
    terms.update(map(_branch_hash, _branches(attributes)[1:]))
    if rows := [{"inbound_delivery_id": record_id, "term": term} for term in sorted(terms)]:
        insert_many_missing(inbound_search_term, rows, session=session)


def _branches(attributes: Attributes) -> list[str]:
    return [*values_of(attributes, "branch"), *values_of(attributes, "tag")]


def _short(commit: str) -> int:
    return int(commit[:7], 16)


def _commit_term(commit: str, padding: str = "0") -> int:
    return int(commit[:_SHORTEST_STORED_HASH].ljust(_SHORTEST_STORED_HASH, padding), 16)


def _branch_hash(name: str) -> int:
    """It is negative, so that no commit has the same term."""
    return -1 - int(digest(name.lower())[:15], 16)


def _repository_hash(name: str) -> int:
    """Hash the bare name into the upper bits, so that one index range finds ``web`` under every owner."""
    name = name.lower()
    return int(digest(name.rpartition("/")[2])[:7], 16) * _OWNERS + int(digest(name)[:8], 16)


@dataclass(frozen=True)
class Search:
    """A record is found if it has any of the ``values``, or meets any test in ``ways``."""

    values: list[tuple[str, str | int]]
    """Pairs of a column and a value that many records can share. Each column's index lists them in order."""
    ways: list[ColumnElement[bool]]
    """Tests that few records meet. An index serves each test."""

    @classmethod
    def parse(cls, typed: str, *, session: Session) -> Search:
        """Try every reading: ``1234567`` can be an id, a key, a branch, a pull request or a commit."""
        typed = typed.strip()
        key = repository = text = typed.lower()
        branch = text.removeprefix("refs/heads/").removeprefix("refs/tags/")
        ways = _of_id(typed)
        if url := _URL.fullmatch(text):
            path = unquote(url["path"]).replace("\0", "")
            if page := _NUMBERED_PAGE.fullmatch(path):
                ways.append(_of_page(page))
            elif page := _COMMIT_PAGE.fullmatch(path):
                ways += _of_commit(page["hash"])
            elif page := _JIRA_PAGE.fullmatch(path):
                key = page["key"]
            elif (
                "://" in text or path.count("/") > 1
            ):  # Otherwise the "host" can be an owner, as in a.io/web.
                repository = path.strip("/").removesuffix(".git")
        if numbered := _WORDED.fullmatch(text) or _NUMBERED.fullmatch(text):
            ways.append(_of_number(numbered))
        if commit := _COMMIT.fullmatch(text):
            ways += _of_commit(commit["hash"])
        values: list[tuple[str, str | int]] = [
            (_row.key_digest.name, key_digest(key)),
            (_row.branch_hash.name, _branch_hash(branch)),
            *((_row.repository_hash.name, found) for found in _repositories(repository, session)),
        ]
        return cls(_in_use(values, session), [*ways, _has_term(_term.term == _branch_hash(branch))])

    @property
    def clause(self) -> ColumnElement[bool]:
        """The whole search as one test, for records that another index has narrowed down."""
        return or_(*(_row[name] == value for name, value in self.values), *self.ways)


def _in_use(values: list[tuple[str, str | int]], session: Session) -> list[tuple[str, str | int]]:
    """Leave out the values that no record has, as each of the rest costs a statement for every webhook."""
    # Asked whether a value exists, PostgreSQL may scan the table. For a minimum, it reads the index.
    nearest = (
        select(func.min(_row[name])).where(_row[name] >= value).scalar_subquery() for name, value in values
    )
    found = session.execute(select(*nearest)).one()
    return [pair for pair, least in zip(values, found, strict=True) if pair[1] == least]


def _repositories(name: str, session: Session) -> list[int]:
    """Return the hash of a whole name, or those of every owner's repository with a bare name."""
    whole = _repository_hash(name)
    if "/" in name:
        return [whole]
    first = whole - whole % _OWNERS
    has_name = _row.repository_hash.between(first, first + _OWNERS - 1)
    found = distinct_values(_row.repository_hash, has_name, session.get_bind().dialect.name)
    return [value for value in session.scalars(select(found)) if value is not None]


def _of_id(typed: str) -> list[ColumnElement[bool]]:
    ways: list[ColumnElement[bool]] = [_row.delivery_id.in_({typed, typed.lower()})]
    start = typed.rstrip(".…")  # The feed cuts a long id short.
    for spelled in {start, start.lower()} if len(start) >= _SHORTEST_ID_START else ():
        # LIKE uses the index only under some collations. But under every collation, the ids with this prefix
        # sort right after the prefix, so read those and test them.
        following = select(_row.id, _row.delivery_id).where(_row.delivery_id >= spelled)
        ids = following.order_by(_row.delivery_id).limit(_IDS_READ).subquery().c
        ways.append(_row.id.in_(select(ids.id).where(ids.delivery_id.startswith(spelled, autoescape=True))))
    return ways


def _has_term(test: ColumnElement[bool]) -> ColumnElement[bool]:
    return _row.id.in_(select(_term.inbound_delivery_id).where(test))


def _of_number(typed: re.Match[str]) -> ColumnElement[bool]:
    number, key, repository = (
        int(typed["number"]),
        func.lower(_row.correlation_key),
        typed["repository"] or "",
    )
    if not typed["mark"] and not repository:
        return _row.key_number == number
    ends = [f"{repository}{mark}{number}" for mark in typed["mark"] or "#!"]
    ends_so = (key.endswith(f"/{end}" if repository else end, autoescape=True) for end in ends)
    return (_row.key_number == number) & or_(key.in_(ends), *ends_so)


def _of_page(page: re.Match[str]) -> ColumnElement[bool]:
    # A host can be served under a path, so the repository is any end of what comes before the page.
    folders = _BITBUCKET_SERVER_PATH.sub(r"\1\2", page["repository"]).split("/")[1:][-_DEEPEST_PATH:]
    end = f"{'!' if page['page'] == 'merge_requests' else '#'}{int(page['number'])}"
    return _row.key_digest.in_([key_digest("/".join(folders[n:]) + end) for n in range(len(folders))])


def _of_commit(commit: str) -> list[ColumnElement[bool]]:
    stored = func.lower(_row.description[("attributes", "head_sha")].as_string())
    is_head = (_row.short_commit == _short(commit)) & stored.contains(commit[:_SHORTEST_STORED_HASH])
    return [is_head, _has_term(_term.term.between(_commit_term(commit), _commit_term(commit, "f")))]


_is_unindexed = _row.repository_hash.is_(None)
# Sorted by the index's own columns, so that no stale estimate of the nulls makes PostgreSQL scan the table.
_INDEX_ORDER = (_row.repository_hash, _row.webhook, _row.outcome, _row.received_at, _row.id)
_UNINDEXED = select(_row.id).where(_is_unindexed).order_by(*(column.desc() for column in _INDEX_ORDER))
_TO_INDEX = select(_row.id, _row.event, _row.correlation_key, _row.description, _row.actions)
_INDEX = update(inbound_delivery).where(_row.id == bindparam("record_id"), _is_unindexed)


def has_unindexed_records(*, session: Session) -> bool:
    return session.scalar(_UNINDEXED.limit(1)) is not None


def index_older_records(keep_lease: Callable[[], None]) -> float:
    """Fill in the columns of the records that lack them. Then the job is idle."""
    while True:
        began = time.monotonic()
        if in_transaction(_index_batch) < BATCH:
            return math.inf
        time.sleep(2 * (time.monotonic() - began))  # Leaves most of the time to deliveries and scheduling.
        keep_lease()


def _index_batch(session: Session) -> int:
    ids = session.scalars(_UNINDEXED.limit(BATCH)).all()
    values = []
    for row in session.execute(_TO_INDEX.where(_row.id.in_(ids))).all():
        attributes = row.description["attributes"]
        payload = functools.partial(read_payload, row.id, session=session)
        file_terms(row.id, row.event, attributes, payload, session=session)
        missed = {"missed_paused_dag": Actions(**row.actions).missed_paused_dag or None}
        values.append(search_columns(row.correlation_key, attributes) | missed | {"record_id": row.id})
    if values:
        session.connection().execute(_INDEX, values)
    return len(values)

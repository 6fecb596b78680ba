"""Rows of ``inbound_delivery``, written directly, where a test or benchmark needs many."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import insert, text
from sqlalchemy.orm import Session

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.core.deliveries.search import search_columns
from airflow_webhooks.core.diagnostics.feed import Cursor
from airflow_webhooks.shared.keys import key_digest

_ATTRIBUTES = {"action": "labeled", "repository": "my-org/web", "label": "deploy-preview"}
_DESCRIPTION = {
    "attributes": _ATTRIBUTES,
    "caseless_attributes": ["repository"],
    "path": "my-org/web",
    "caseless_path": True,
    "kinds": [["pull_request", "labeled", "deploy-preview"]],
    "caseless_prefix": 0,
    "occurred_at": None,
}


def _complete(row: dict[str, Any]) -> dict[str, Any]:
    """``row`` has ``webhook``, ``outcome``, ``delivery_id``, ``correlation_key`` and ``received_at``."""
    return {
        "source_type": "github",
        "event": "pull_request",
        "key_digest": row["correlation_key"] and key_digest(row["correlation_key"]),
        "description": _DESCRIPTION,
        "actions": Actions().to_json(),
        "copies": 1,
        "retain_until": row["received_at"] + timedelta(days=7),
    } | row


def insert_deliveries(rows: Iterable[dict[str, Any]], *, session: Session) -> None:
    session.execute(insert(inbound_delivery), [_complete(row) for row in rows])
    session.commit()


WEEK_START = datetime(2026, 3, 1, tzinfo=UTC)
COMMON_KEY, RARE_KEY = "my-org/web:main", "my-org/web#42"

# Of twelve webhooks, "busy" has most rows, "github" one in a hundred, and "retired" the first twenty. No row
# of "busy" is accepted, and no row of the common key is early, though each of those values is common.
_WEEK = """
INSERT INTO inbound_delivery (webhook, source_type, delivery_id, repeat_key, event, correlation_key,
    key_digest, description, outcome, actions, payload, payload_form, copies, received_at, retain_until,
    key_number, short_commit, missed_paused_dag, repository_hash, branch_hash)
SELECT webhook, 'github', 'guid-' || n, md5(n::text), 'pull_request', key,
    CASE key WHEN :common THEN :common_digest WHEN :rare THEN :rare_digest ELSE md5(key) END,
    CAST(replace(:description, 'SHA', md5((n / 5)::text)) AS json),
    CASE WHEN n <= 10 THEN 'dag_paused' WHEN webhook <> 'busy' THEN 'accepted'
        WHEN key = :common THEN 'cancel_requested' ELSE 'early' END,
    CAST(:actions AS json), '{}', 'full', 1, at, at + interval '7 days',
    CASE key WHEN :common THEN -1 ELSE n / 10 END, ('x' || left(md5((n / 5)::text), 7))::bit(28)::int,
    CASE WHEN n % 1000 = 2 THEN true END,
    CASE WHEN n <= 20 THEN :rare_repository ELSE :repository END, CASE key WHEN :common THEN :branch END
FROM generate_series(1, :count) AS n, LATERAL (SELECT
    CASE WHEN n <= 20 THEN 'retired' WHEN n % 100 = 1 THEN 'github' WHEN n % 5 = 1 THEN 'other-' || n % 9
        ELSE 'busy' END AS webhook,
    CASE WHEN n % 7 = 0 THEN :common ELSE 'my-org/web#' || n / 10 END AS key,
    :start + interval '7 days' * n / :count AS at
) AS varied
"""

# The filters that the benchmark times and the test of the plans holds to an index.
FILTERS: dict[str, dict[str, Any]] = {
    "none": {},
    "common webhook": {"webhook": "busy"},
    "rare webhook": {"webhook": "retired"},
    "common outcome": {"outcome": "early"},
    "rare outcome": {"outcome": "dag_paused"},
    "common webhook and outcome, never together": {"webhook": "busy", "outcome": "accepted"},
    "delivery id": {"delivery_id": "guid-101"},
    "delivery id, webhook and outcome": {"delivery_id": "guid-102", "webhook": "busy", "outcome": "early"},
    "common key, in capitals": {"correlation_key": COMMON_KEY.upper()},
    "rare key": {"correlation_key": RARE_KEY},
    "rare key, common webhook": {"correlation_key": RARE_KEY, "webhook": "busy"},
    "common key and outcome, never together": {"correlation_key": COMMON_KEY, "outcome": "early"},
    "search: a number": {"search": "42"},
    "search: web#42, webhook and outcome": {"search": "web#42", "webhook": "busy", "outcome": "early"},
    "search: a URL": {"search": "https://github.com/my-org/web/pull/42"},
    "search: a commit": {"search": "a1d0c6e83f02"},  # Starts the MD5 of 42.
    "search: the common repository": {"search": "web"},
    "search: a rare repository": {"search": "my-org/old"},
    "search: a branch and an outcome, never together": {"search": "main", "outcome": "early"},
    "search: the start of an id": {"search": "guid-1234"},
    "search: the common key": {"search": COMMON_KEY},
    "from the first day on": {"since": WEEK_START},
    "before the second day": {"until": WEEK_START + timedelta(days=1)},
    "an hour, a webhook and a key": {
        "since": WEEK_START + timedelta(hours=50),
        "until": WEEK_START + timedelta(hours=51),
        "webhook": "busy",
        "correlation_key": COMMON_KEY,
    },
    "a page in the middle": {"cursor": Cursor(WEEK_START + timedelta(days=3), 1)},
}


def insert_week(count: int, *, session: Session) -> None:
    """Fill PostgreSQL with a week of unevenly spread deliveries."""
    common, rare = (
        search_columns(None, {"repository": f"my-org/{name}", "branch": "main"}) for name in ("web", "old")
    )
    values = {
        "count": count,
        "repository": common["repository_hash"],
        "rare_repository": rare["repository_hash"],
        "branch": common["branch_hash"],
        "start": WEEK_START,
        "common": COMMON_KEY,
        "common_digest": key_digest(COMMON_KEY),
        "rare": RARE_KEY,
        "rare_digest": key_digest(RARE_KEY),
        "description": json.dumps(_DESCRIPTION | {"attributes": {**_ATTRIBUTES, "head_sha": "SHA"}}),
        "actions": json.dumps(Actions().to_json()),
    }
    session.execute(text(_WEEK), values)
    session.execute(text("ANALYZE inbound_delivery"))
    session.commit()

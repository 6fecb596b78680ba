"""How the pages put deliveries, outcomes and spans of time into words."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_webhooks.core.diagnostics.findings import DUE, MEANING_OF_EARLY
from airflow_webhooks.shared.naming import readable
from airflow_webhooks.shared.predicates import decode_value

if TYPE_CHECKING:
    from airflow_webhooks.core.diagnostics.findings import Finding
    from airflow_webhooks.core.rest_api.deliveries import Delivery

OUTCOMES = {
    "accepted": "It recorded events, which start runs.",
    "resumed_wait": "It went to a task that was waiting for it.",
    "cancel_requested": "It matched a cancel_on, so any runs about its key are cancelled.",
    "manual_cancel": "No sender sent it: a person cancelled the runs about a key.",
    "early": MEANING_OF_EARLY,
    "dag_paused": "A Dag that schedules on it was paused, and got no run.",
    "no_subscribers": "No Dag schedules on any of its topics.",
    "expired": "Newer deliveries pushed it out before a task waited for it.",
}
MISSED_CALL = "A job called its callback URL, and did not meet the wait's match."

PER_KEY = {
    "debouncing": "waits for its key to be quiet",
    "min_interval": "waits for min_interval",
    "awaiting_active_run": "waits for the active run about its key",
    "awaiting_other_assets": "waits for the rest of the schedule",
    "awaiting_marker": "waits for a marker",
    "awaiting_group": "waits for another Dag of its group",
    "max_active_runs": "waits for its turn under max_active_runs",
    "folded": "shares the run of a newer delivery",
    "skipped": "was skipped, as a run about its key was active",
    "superseded": "was superseded by a newer delivery",
    "dropped_by_cancel": "was cancelled while it waited",
    "never_joined": "was dropped, as the rest of the schedule never came",
    "marker_never_came": "was dropped, as no marker came",
    "topic_dropped": "was dropped with its topic",
}

_NEW_COMMIT = ("synchronize", "synchronized")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


class Headline(NamedTuple):
    action: str | None
    detail: str | None


def headline(delivery: Delivery) -> Headline:
    """Say what happened in the words of the delivery's fullest kind, which follow the event."""
    if delivery.outcome == "manual_cancel":
        return Headline(None, f"by {delivery.attributes['person']}")
    action, *details = [part for part in max(delivery.kinds, key=len, default=[])[1:] if part] or [""]
    if action in _NEW_COMMIT and (sha := delivery.attributes.get("head_sha")):
        details = [f"new commit {sha[:7]}"]
    return Headline(action or None, " / ".join(details) or None)


def outcomes(delivery: Delivery) -> list[str]:
    """The recorded outcome names only one thing, and with a key that is never the paused Dag."""
    if not delivery.actions.missed_paused_dag:
        return [delivery.outcome]
    is_idle = delivery.outcome in ("early", "expired", "dag_paused")
    return ["dag_paused"] if is_idle else [delivery.outcome, "dag_paused"]


def how_live(findings: list[Finding]) -> str | None:
    """Tell how often a delivery's page is to refresh, if anything is still to come of it."""
    pending = {finding.reason for finding in findings if finding.is_pending}
    return "busy" if pending & DUE else "idle" if pending else None


def badge(finding: Finding) -> tuple[str, str]:
    """Return the words and the tone that mark a finding."""
    if finding.is_pending:
        return "waiting", "pending"
    kind: str = "gate" if finding.reason.startswith("gate_") else finding.kind
    kind = "child run" if finding.reason == "child_started" else kind
    return (kind, "success") if finding.happened else (f"no {finding.kind}", "none")


def wanted(values: list[Any]) -> str:
    """Spell the stored values of a match as their author wrote them."""
    return " or ".join(map(str, decode_value(values)))


def topic(name: str) -> str:
    return readable(name)


def task_name(task_id: str, map_index: int | None) -> str:
    return task_id if map_index is None or map_index < 0 else f"{task_id} [{map_index}]"


def duration(span: timedelta) -> str:
    seconds = max(span.total_seconds(), 0)
    for unit, size in _UNITS:
        if seconds >= size:
            return f"{round(seconds / size, 1 if seconds < 10 * size else None):g} {unit}"
    return f"{seconds * 1000:.0f} ms"

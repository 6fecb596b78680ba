"""
What a gate's condition asks about, in a sender's terms: which attributes and events give a result.

The engine in ``waits`` knows no sender's attributes or events. It calls these functions instead.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from airflow_webhooks.shared.matching import Facts, Found, Miss, Pattern
from airflow_webhooks.shared.paths import is_path

LABELS = frozenset({"label", "labels"})

# These say which thing a delivery is about or who sent it, and not how that thing stands.
_TELL_WHICH = frozenset(
    {"event", "repository", "repository_id", "organization", "number", "branch", "base_branch", "tag"}
    | {"head_sha", "workflow", "environment", "label", "command", "sender", "association", "bot", "fork"}
)
# A review that only comments, and actions that only say that something else has changed.
_NO_ANSWERS = {
    "review_state": {"commented"},
    "action": {"edited", "update", "updated", "synchronize", "requested_action"},
}
_CHECK_ANSWERS = frozenset({"action", "conclusion", "state", "status", "build_status"})
_GITLAB_REVIEW_ACTIONS = frozenset({"approval", "approved", "unapproval", "unapproved"})

_BITBUCKET_STATUSES = frozenset({"repo:commit_status_created", "repo:commit_status_updated"})
_CHECK_EVENTS = _BITBUCKET_STATUSES.union(
    {"check_run", "check_suite", "workflow_run", "workflow_job", "status", "pipeline", "build"}
)
# Each host's events of reviews, and those that bring a pull request a new commit.
_REVIEWS = {
    frozenset({"pull_request_review"}): {"pull_request"},
    frozenset({"pull_request_approved", "pull_request_rejected"}): {"pull_request", "pull_request_sync"},
    frozenset(
        f"pullrequest:{action}"
        for action in ("approved", "unapproved", "changes_request_created", "changes_request_removed")
    ): {"pullrequest:updated"},
    frozenset(
        f"pr:reviewer:{action}" for action in ("approved", "unapproved", "needs_work", "changes_requested")
    ): {"pr:from_ref_updated"},
}
_FAMILIES = {event: family for family in (_BITBUCKET_STATUSES, *_REVIEWS) for event in family}


def commit_of(facts: Facts) -> str | None:
    commits = list(facts["head_sha"].values)
    return commits[0] if len(commits) == 1 else None


def is_same_commit(one: str, other: str) -> bool:
    return Found("head_sha", [one], is_present=True).meets(other)


def family_of(event: str) -> Collection[str]:
    """Return the events that report on the same things as this one, which is among them."""
    return _FAMILIES.get(event, (event,))


def events_heard(pattern: Pattern) -> tuple[str, ...] | None:
    """Return the events that can meet a condition, or withdraw a delivery that met it. None means all."""
    if pattern.events is None:
        return None
    families = [frozenset(family_of(event)) for event in pattern.events]
    return tuple(sorted({event for family in families for event in (*family, *_REVIEWS.get(family, ()))}))


def asks_of_reviews(pattern: Pattern) -> bool:
    tests = dict(pattern.match)
    return (
        "review_state" in tests
        or any(_FAMILIES.get(event) in _REVIEWS for event in pattern.events or ())
        or any(
            _last_word(name) == "action" and not _GITLAB_REVIEW_ACTIONS.isdisjoint(tests[name])
            for name in tests
        )
        or any("review" in re.findall(r"\w+", path) for path in pattern.paths)
    )


def hears_reports(pattern: Pattern) -> bool:
    """Tell whether a condition can be about checks, reviews or labels."""
    is_of_checks = pattern.events is None or not _CHECK_EVENTS.isdisjoint(pattern.events)
    return is_of_checks or asks_of_reviews(pattern) or not LABELS.isdisjoint(dict(pattern.match))


def may_ask_of_check(pattern: Pattern, misses: Collection[Miss]) -> bool:
    """Tell whether another attempt at a check could meet a condition, as when somebody else reran it."""
    is_of_checks = pattern.events is not None or any(
        _last_word(n) in _CHECK_ANSWERS for n, _ in pattern.match
    )
    return is_of_checks and all(miss.attribute != "workflow" for miss in misses)


def is_other_result(miss: Miss, event: str) -> bool:
    """
    Tell whether a check misses a condition only in its result, so the condition is still about that check.
    """
    if miss.attribute == "event":
        return any(wanted in family_of(event) for wanted in miss.wanted)
    return _last_word(miss.attribute) in _CHECK_ANSWERS


def is_other_answer(miss: Miss, facts: Facts) -> bool:
    """Like ``is_other_result``, for a delivery without a report. Only the attributes' names can tell."""
    return (
        miss.attribute not in _TELL_WHICH
        and facts[miss.attribute].is_present
        and _NO_ANSWERS.get(miss.attribute, set()).isdisjoint(miss.found)
    )


def _last_word(name: str) -> str:
    return "".join(re.findall(r"\w+", name)[-1:]) if is_path(name) else name

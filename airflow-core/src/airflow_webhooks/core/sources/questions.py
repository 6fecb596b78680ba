"""
What a gate's condition asks of a sender: which of its names say how a thing stands, and in which events.

The engine in ``waits`` names no attribute and no event, and asks here.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from airflow_webhooks.shared.matching import Facts, Miss, Pattern
from airflow_webhooks.shared.paths import is_path

COMMIT = "head_sha"
LABELS = frozenset({"label", "labels"})
CHECK_NAME = "workflow"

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


def family_of(event: str) -> Collection[str]:
    """Return the events that report on the same things as this one, which is among them."""
    return _FAMILIES.get(event, (event,))


def events_heard(pattern: Pattern) -> tuple[str, ...] | None:
    """Return the events that can meet a condition, or withdraw a delivery that did. None is all."""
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


def is_other_result(miss: Miss, event: str) -> bool:
    """Tell whether a check that misses a condition here is still one that the condition asks about."""
    if miss.attribute == "event":
        return any(wanted in family_of(event) for wanted in miss.wanted)
    return _last_word(miss.attribute) in _CHECK_ANSWERS


def is_other_answer(miss: Miss, facts: Facts) -> bool:
    """The same for a delivery that comes with no report, where the names alone have to tell."""
    return (
        miss.attribute not in _TELL_WHICH
        and facts[miss.attribute].is_present
        and _NO_ANSWERS.get(miss.attribute, set()).isdisjoint(miss.found)
    )


def _last_word(name: str) -> str:
    return "".join(re.findall(r"\w+", name)[-1:]) if is_path(name) else name

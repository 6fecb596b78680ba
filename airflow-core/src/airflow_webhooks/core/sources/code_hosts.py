"""What GitHub, GitLab, Gitea and Bitbucket have in common."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

from pydantic import Field

from airflow_webhooks.core.sources.base import Options
from airflow_webhooks.core.sources.description import Description, Subject
from airflow_webhooks.core.sources.fields import list_at, text_at, texts_at, value_at
from airflow_webhooks.core.sources.known import BOOLEANS, Values
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import MalformedError
from airflow_webhooks.shared.keys import CorrelationKey, Key
from airflow_webhooks.shared.matching import Attributes

Facts = dict[str, str | bool | list[str] | None]
"""Attributes, with None for what the payload lacks."""

COMMON_ATTRIBUTES = frozenset(
    {"action", "repository", "repository_id", "organization", "number", "sender"}
    | {"branch", "base_branch", "head_sha", "merged", "deleted", "conclusion", "tag"}
    | {"draft", "fork", "bot", "review_state", "command", "files", "state", "workflow"}
)
COMMON_VALUES: dict[str, Values] = {
    **dict.fromkeys(["merged", "deleted", "draft", "fork", "bot"], BOOLEANS),
    "review_state": ("approved", "changes_requested", "commented", "dismissed"),
    "state": ("open", "closed"),
    "files": (),
}
CASELESS = frozenset({"repository", "organization", "association", "review_state", "command"})

# Editors leave invisible characters in blank lines.
_COMMAND = re.compile(r"[\s\u200b\u200c\ufeff]*+(/[^\s\u200b\u200c\ufeff]+)")
_CHANGES = ("added", "modified", "removed")
_COMMITS_READ = 2048


class HookOptions(Options):
    """The options for recovery. Only recovery checks them, so that a mistake in them refuses no delivery."""

    hook_url: Any = Field(None, repr=False)
    hook_token: Any = Field(None, repr=False)


def describe_repository_event(
    event: str,
    held: Attributes,
    kinds: Iterable[tuple[str, ...]],
    key_end: str | None,
    occurred_at: datetime | None,
    revisions: tuple[str, str] | None = None,
    subject: Subject | None = None,
    *,
    lacks_files: bool = False,
    has_exact_time: bool = False,
) -> Description:
    """Describe an event whose ``key_end``, such as ``#42``, follows the repository in its key."""
    repository, organization = held.get("repository"), held.get("organization")
    return Description(
        event=event,
        attributes=held,
        caseless_attributes=CASELESS,
        partial_attributes=frozenset({"files"} if lacks_files else ()),
        path=str(repository) if repository else f"{organization}/*" if organization else None,
        caseless_path=True,
        kinds=tuple(kinds),
        correlation_key=_key(held, key_end),
        occurred_at=occurred_at,
        has_exact_time=has_exact_time,
        revisions=revisions,
        subject=subject,
    )


def _key(held: Attributes, key_end: str | None) -> Key | None:
    repository, repository_id = text_at(held, "repository"), text_at(held, "repository_id")
    if not repository or not key_end:
        return None
    # Gitea writes 0 for an id that it has not filled in.
    stable = f"{repository_id}{key_end}" if repository_id not in (None, "0") else None
    return CorrelationKey(f"{repository}{key_end}", len(repository), stable)


def check_subject(event: str, check_id: str | None, held: Attributes) -> Subject | None:
    """
    Return the subject that ties one check's deliveries together, so that they can share a key.

    Each delivery names the pull requests that are open as it is sent, and that list can change during a
    check.
    """
    if not check_id:
        return None
    return Subject(f"{event} {held.get('repository_id')} {check_id}", key_is_fallback="number" not in held)


def revisions_at(payload: object, before: str = "before", after: str = "after") -> tuple[str, str] | None:
    old, new = text_at(payload, before), text_at(payload, after)
    return (old, new) if old and new else None


def marked(mark: str, name: str | None) -> str | None:
    return f"{mark}{name}" if name else None


def ref_key_end(branch: str | None, tag: str | None) -> str | None:
    return marked(":", branch) or marked("/tags/", tag)


def ref_name(payload: Payload, folder: str) -> str | None:
    """Return the name of the pushed ref if it is in this folder, ``heads`` or ``tags``."""
    before, _, name = (text_at(payload, "ref") or "").partition(f"refs/{folder}/")
    return name if name and not before else None


def pushed_ref(payload: Payload) -> tuple[str | None, Facts]:
    """Return the end of a push's key, and its attributes."""
    branch, tag = ref_name(payload, "heads"), ref_name(payload, "tags")
    deleted = _deletes_ref(payload)
    return ref_key_end(branch, tag), {
        "branch": branch,
        "tag": tag,
        "head_sha": None if deleted else text_at(payload, "after"),
        "deleted": deleted,
        "files": [
            path
            for commit in list_at(payload, "commits")[:_COMMITS_READ]
            for change in _CHANGES
            for path in texts_at(commit, change)
        ],
    }


def _deletes_ref(payload: Payload) -> bool:
    after = text_at(payload, "after")
    return payload.get("deleted") is True or (after is not None and not after.strip("0"))


def push_lacks_files(payload: Payload, most_commits: int, total: object = None) -> bool:
    """Tell whether a push may have changed files that it does not list. ``total`` counts its commits."""
    if _deletes_ref(payload):
        return False
    commits = list_at(payload, "commits")
    is_counted = isinstance(total, int) and total >= len(commits)
    return (
        (total != len(commits) if is_counted else len(commits) >= most_commits)
        or len(commits) > _COMMITS_READ
        # The ref was made at, or moved to, a commit that the host had already.
        or not commits
        # A forced push undoes the changes of the commits that it drops, and those files are listed nowhere.
        or payload.get("forced") is True
        or any(all(value_at(commit, change) is None for change in _CHANGES) for commit in commits)
    )


def command_in(comment: str | None) -> str | None:
    """
    Return the ``/command`` that starts a comment. Pass only new comments, so an edit does not act again.
    """
    found = _COMMAND.match(comment or "")
    return found[1] if found else None


def is_fork(source: object, field: str, source_id: str | None, target_id: str | None) -> bool | None:
    """A fork that has been deleted leaves a null in the ``field`` that named it."""
    if source_id and target_id:
        return source_id != target_id
    return True if isinstance(source, dict) and source.get(field, "") is None else None


def body_shape(payload: Payload, shapes: Mapping[str, Collection[str]]) -> str | None:
    """Return the first shape all of whose fields the payload has."""
    present = {name for name, value in payload.items() if value is not None}
    return next((shape for shape, fields in shapes.items() if present.issuperset(fields)), None)


def contradiction(event: str, found: str) -> MalformedError:
    """
    Make the error for an event header that does not fit the body.

    These senders do not sign that header, so whoever captured a delivery could change it.
    """
    return MalformedError(f"The event header says {event!r}, but the signed body is that of {found}.")


def with_github_name(action: str | None, github_names: Mapping[str, str]) -> list[str]:
    """Return a word as sent and as GitHub calls it, so that ``{"action": "closed"}`` works everywhere."""
    return list(dict.fromkeys([action, github_names.get(action, action)])) if action else []


def snake_case_event(typed: str) -> str:
    """Make ``pull_request`` of ``Pull request`` or ``pull_request.closed``."""
    return re.sub("[ -]", "_", re.split("[./:]", typed.strip().lower())[0]) or typed

"""Bitbucket Cloud."""

from __future__ import annotations

from airflow_webhooks.core.sources import code_hosts
from airflow_webhooks.core.sources.base import Header, Source
from airflow_webhooks.core.sources.code_hosts import Facts, marked
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import (
    attributes,
    kind,
    list_at,
    text_at,
    texts_at,
    time_at,
    value_at,
)
from airflow_webhooks.core.sources.host_reports import with_reports
from airflow_webhooks.core.sources.known import Known, Values, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.signatures import BodySignature

_KEYED = ("pullrequest:", "issue:", "repo:push", "repo:commit_status", "repo:commit_comment")
_SHAPES = {
    "pullrequest:comment": ("pullrequest", "comment"),
    "pullrequest": ("pullrequest",),
    "issue": ("issue",),
    "repo:push": ("push",),
    "repo:commit_status": ("commit_status",),
}
# These events have bodies of one shape, so only the pull request's state can expose a false event header.
_STATES = {
    "pullrequest:created": "OPEN",
    "pullrequest:fulfilled": "MERGED",
    "pullrequest:rejected": "DECLINED",
}
_ALL_STATES = ("OPEN", "MERGED", "DECLINED", "SUPERSEDED")
_GITHUB_ACTIONS = {"created": "opened", "fulfilled": "closed", "rejected": "closed"}
_TIMES = {
    **dict.fromkeys([*_STATES, "pullrequest:updated"], "pullrequest.updated_on"),
    **dict.fromkeys(["pullrequest:comment_created", "pullrequest:comment_updated"], "comment.updated_on"),
    **dict.fromkeys(["repo:commit_status_created", "repo:commit_status_updated"], "commit_status.updated_on"),
    "pullrequest:approved": "approval.date",
}
_REVIEW_STATES = {
    "pullrequest:approved": "approved",
    "pullrequest:changes_request_created": "changes_requested",
    **dict.fromkeys(["pullrequest:unapproved", "pullrequest:changes_request_removed"], "dismissed"),
}
_GITHUB_STATES = {"OPEN": "open", **dict.fromkeys(_ALL_STATES[1:], "closed")}
_GITHUB_STATUSES = {"INPROGRESS": "pending", "SUCCESSFUL": "success", "FAILED": "failure", "STOPPED": "error"}

_ACTIONS = {
    "pullrequest": "created updated fulfilled rejected approved unapproved changes_request_created push "
    "changes_request_removed comment_created comment_updated comment_deleted comment_resolved "
    "comment_reopened",
    "repo": "push fork created updated deleted imported transfer commit_comment_created "
    "commit_status_created commit_status_updated",
    "issue": "created updated comment_created",
    "project": "updated",
}


def _actions(thing: str, action: str) -> list[str]:
    return code_hosts.with_github_name(action, _GITHUB_ACTIONS if thing == "pullrequest" else {})


def _known() -> Known:
    states = {
        "pullrequest": (*_ALL_STATES, "open", "closed"),
        "repo": (*_GITHUB_STATUSES, *_GITHUB_STATUSES.values()),
        "issue": ("on hold", *words("submitted new open resolved invalid duplicate wontfix closed")),
    }
    events: dict[str, dict[str, Values]] = {
        f"{thing}:{action}": {"action": _actions(thing, action), "state": states.get(thing, ())}
        for thing, actions in _ACTIONS.items()
        for action in words(actions)
    }
    things = {
        thing: [name for action in words(actions) for name in _actions(thing, action)]
        for thing, actions in _ACTIONS.items()
    }
    return Known(
        values={
            **code_hosts.COMMON_VALUES,
            "review_state": set(_REVIEW_STATES.values()),
            "conclusion": tuple(_GITHUB_STATUSES),
        },
        events=events,
        caseless=code_hosts.CASELESS,
        kinds={**things, **dict.fromkeys(events, ()), "repo:push": None},
        path_lengths=range(2, 3),
        pathless=("project", "project:updated"),
    )


class Bitbucket(Source):
    signature = BodySignature("X-Hub-Signature", "sha256=")
    event_at = Header("X-Event-Key")
    delivery_id_at = Header("X-Request-UUID")
    attribute_names = code_hosts.COMMON_ATTRIBUTES
    known = _known()
    summary_fields = (
        *(
            "repository.uuid",
            "repository.full_name",
            "actor.nickname",
            "issue.id",
            "issue.title",
            "comment.id",
        ),
        *(f"pullrequest.{name}" for name in ("id", "title", "state", "links.html.href")),
        *(f"pullrequest.{side}.branch.name" for side in ("source", "destination")),
        *("pullrequest.source.commit.hash", "commit_status.name", "commit_status.state"),
    )

    def can_have_key(self, event: str | None) -> bool:
        return event is None or event.startswith(_KEYED)

    def describe(self, event: str, payload: Payload) -> Description:
        _refuse_contradiction(event, payload)
        thing, _, action = event.partition(":")
        actions = _actions(thing, action)
        key_end, facts = _key_end_and_facts(event, payload)
        repository = text_at(payload, "repository.full_name")
        comment = text_at(payload, "comment.content.raw") if action.endswith("comment_created") else None
        held = attributes(
            **facts,
            action=actions,
            repository=repository,
            repository_id=text_at(payload, "repository.uuid"),
            organization=(repository or "").rpartition("/")[0] or None,
            sender=text_at(payload, "actor.nickname"),
            bot=text_at(payload, "actor.type") == "app_user" if payload.get("actor") else None,
            review_state=_REVIEW_STATES.get(event),
            command=code_hosts.command_in(comment),
        )
        branches = texts_at(facts, "branch") if event == "repo:push" else []
        # A topic can spell the event as ``events`` does, or as a thing and an action.
        names = [*(kind(thing, name) for name in actions), (event,)]
        kinds = [kind(*name, branch) for branch in branches or [""] for name in names]
        occurred_at = time_at(payload, _TIMES[event]) if event in _TIMES else None
        revisions = _revisions(list_at(payload, "push.changes")) if event == "repo:push" and key_end else None
        # Bitbucket never lists files.
        lacks = thing == "pullrequest" or (event == "repo:push" and facts["deleted"] is not True)
        about = code_hosts.describe_repository_event(
            event, held, kinds, key_end, occurred_at, revisions, lacks_files=lacks, has_exact_time=True
        )
        return with_reports(about, payload)


def _refuse_contradiction(event: str, payload: Payload) -> None:
    shape = code_hosts.body_shape(payload, _SHAPES)
    named = next((name for name in _SHAPES if event.startswith(name)), None)
    if shape and named not in (shape, None):
        raise code_hosts.contradiction(event, f"{shape!r}")
    state = text_at(payload, "pullrequest.state")
    if state in _ALL_STATES and _STATES.get(event, state) != state:
        raise code_hosts.contradiction(event, f"a pull request that is {state}")


def _key_end_and_facts(event: str, payload: Payload) -> tuple[str | None, Facts]:
    if event.startswith("pullrequest:"):
        number, source = text_at(payload, "pullrequest.id"), value_at(payload, "pullrequest.source")
        target_id = text_at(payload, "pullrequest.destination.repository.uuid", "repository.uuid")
        return marked("#", number), {
            "number": number,
            "branch": text_at(payload, "pullrequest.source.branch.name"),
            "base_branch": text_at(payload, "pullrequest.destination.branch.name"),
            "head_sha": text_at(payload, "pullrequest.source.commit.hash"),
            "merged": event == "pullrequest:fulfilled" or text_at(payload, "pullrequest.state") == "MERGED",
            "draft": value_at(payload, "pullrequest.draft") is True,
            "fork": code_hosts.is_fork(source, "repository", text_at(source, "repository.uuid"), target_id),
            "state": code_hosts.with_github_name(text_at(payload, "pullrequest.state"), _GITHUB_STATES),
        }
    if event.startswith("issue:"):
        # Issues are numbered apart from pull requests, so "#" would confuse the two.
        number = text_at(payload, "issue.id")
        return marked("/issues/", number), {"number": number, "state": text_at(payload, "issue.state")}
    if event.startswith("repo:commit_status"):
        sha = text_at(payload, "commit_status.commit.hash")
        state, branch = text_at(payload, "commit_status.state"), text_at(payload, "commit_status.refname")
        return marked("@", sha), {
            "head_sha": sha,
            "conclusion": state,
            "branch": branch,
            "state": code_hosts.with_github_name(state, _GITHUB_STATUSES),
            "workflow": text_at(payload, "commit_status.key"),
        }
    if event.startswith("repo:commit_comment"):
        sha = text_at(payload, "commit.hash")
        return marked("@", sha), {"head_sha": sha}
    return _push(list_at(payload, "push.changes")) if event == "repo:push" else (None, {})


def _push(listed: list[object]) -> tuple[str | None, Facts]:
    changes, is_of_branches = _counted(listed)
    names = [name for change in changes if (name := text_at(change, "new.name", "old.name"))]
    only = names[0] if len(names) == 1 else None
    deleted = {text_at(change, "new.name") is None for change in changes}
    # A push of branches can also hold tags. Keep a tag only if a branch was likewise deleted, or likewise
    # not.
    tags = [
        name
        for change in _changes_of("tag", listed)
        if (name := text_at(change, "new.name", "old.name"))
        and (text_at(change, "new.name") is None) in deleted
    ]
    return marked(":" if is_of_branches else "/tags/", only), {
        "branch": names if is_of_branches else None,
        "tag": tags,
        "head_sha": texts_at(changes, "*.new.target.hash"),
        # Left out if the push deletes some refs and not others, or a match would take one branch's deletion
        # for another branch's.
        "deleted": deleted.pop() if len(deleted) == 1 else None,
    }


def _revisions(changes: list[object]) -> tuple[str, str] | None:
    """A ref that is created or deleted has no commit on one side, which other hosts spell with zeros."""
    change = next(change for change in _counted(changes)[0] if text_at(change, "new.name", "old.name"))
    old, new = (text_at(change, f"{side}.target.hash") for side in ("old", "new"))
    return (old or "0", new or "0") if old or new else None


def _counted(changes: list[object]) -> tuple[list[object], bool]:
    """Return a push's changes of branches, or else those of tags, and whether they are of branches."""
    branches = _changes_of("branch", changes)
    return branches or _changes_of("tag", changes), bool(branches)


def _changes_of(ref_type: str, changes: list[object]) -> list[object]:
    return [change for change in changes if ref_type in (text_at(change, "new.type", "old.type") or "")]

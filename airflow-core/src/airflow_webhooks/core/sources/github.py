"""GitHub.com and GitHub Enterprise Server."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import Field

from airflow_webhooks.core.sources import code_hosts, github_events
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
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.signatures import BodySignature

# The fields by which each event's body is recognised. The first entry that fits wins.
_SHAPES = {
    "pull_request_review_comment": ("pull_request", "comment"),
    "pull_request_review_thread": ("pull_request", "thread"),
    "pull_request_review": ("pull_request", "review"),
    "pull_request": ("pull_request",),
    "issue_comment": ("issue", "comment"),
    "issues": ("issue",),
    "check_run": ("check_run",),
    "check_suite": ("check_suite",),
    "workflow_run": ("workflow_run",),
    "workflow_job": ("workflow_job",),
    "status": ("sha", "state"),
    "release": ("release",),
    "push": ("ref", "after"),
    "create": ("ref_type", "master_branch"),
    "delete": ("ref_type", "pusher_type"),
    "repository_dispatch": ("client_payload",),
    "ping": ("zen",),
}
_RUNS = ("check_run", "check_suite", "workflow_run", "workflow_job")
# A deployment's body names its workflow run, so ``_SHAPES`` would take it for a run's body. A delivery whose
# body does not fit these shapes gets no key.
_FURTHER_SHAPES = {
    "deployment_status": ("deployment_status",),
    "deployment_protection_rule": ("deployment_callback_url",),
    "deployment_review": ("workflow_run", "since"),
    "deployment": ("deployment",),
    "merge_group": ("merge_group",),
    "discussion_comment": ("discussion", "comment"),
    "discussion": ("discussion",),
    "commit_comment": ("comment",),
    "milestone": ("milestone",),
    "alert": ("alert",),
}
_ALERTS = ("code_scanning_alert", "dependabot_alert", "secret_scanning_alert")
_DEPLOYMENTS = ("deployment", "deployment_status", "deployment_protection_rule")
_KEYED = {*_SHAPES, *_FURTHER_SHAPES, *_ALERTS} - {"alert", "ping", "repository_dispatch"}
# The events that list pull requests, each with the payload field that holds the list.
_CHECKS = {run: run for run in ("check_run", "check_suite", "workflow_run")}
_CHECKS["deployment_review"] = "workflow_run"
_MOST_COMMITS = 2048
_ENVIRONMENT = ("deployment.environment", "check_run.deployment.environment", "environment")
_DETAILS = {"push": "branch", "workflow_run": "workflow"}

_ISSUE_CHANGES = {"opened", "edited", "closed", "reopened", "labeled", "unlabeled", "assigned", "unassigned"}
_ISSUE_CHANGES |= {"milestoned", "demilestoned", "locked", "unlocked"}
_PULL_CHANGES = _ISSUE_CHANGES | {"synchronize", "ready_for_review", "converted_to_draft"}
_PULL_CHANGES |= {"review_requested", "review_request_removed"}

# Where each event has its time, and the actions that update that field.
_TIMES: dict[str, tuple[str, set[str] | set[None]]] = {
    "pull_request": ("pull_request.updated_at", _PULL_CHANGES),
    "pull_request_review": ("review.submitted_at", {"submitted"}),
    "pull_request_review_comment": ("comment.updated_at", {"created", "edited"}),
    "issues": ("issue.updated_at", _ISSUE_CHANGES),
    "issue_comment": ("comment.updated_at", {"created", "edited"}),
    "check_run": ("check_run.completed_at", {"completed"}),
    "check_suite": ("check_suite.updated_at", {"completed"}),
    "workflow_run": ("workflow_run.updated_at", {"requested", "in_progress", "completed"}),
    "workflow_job": ("workflow_job.completed_at", {"completed"}),
    "deployment": ("deployment.created_at", {"created"}),
    "deployment_status": ("deployment_status.created_at", {"created"}),
    "discussion": ("discussion.updated_at", {"created", "edited", "closed", "reopened"}),
    "discussion_comment": ("comment.updated_at", {"created", "edited"}),
    "status": ("updated_at", {None}),
    "push": ("repository.pushed_at", {None}),
}


class GitHubOptions(code_hosts.HookOptions):
    app_id: Any = None
    app_private_key: Any = Field(None, repr=False)


class GitHub(Source):
    options_model = GitHubOptions
    signature = BodySignature("X-Hub-Signature-256", "sha256=")
    event_at = Header("X-GitHub-Event")
    delivery_id_at = Header("X-GitHub-Delivery")
    attribute_names = code_hosts.COMMON_ATTRIBUTES | {"label", "labels", "association", "environment"}
    known = github_events.KNOWN
    secret_fields = ("hook.config.secret", "hook.config.url")
    summary_fields = (
        *("action", "number", "ref", "ref_type", "before", "after", "deleted", "sha", "state", "label.name"),
        *("repository.id", "repository.full_name", "organization.login", "sender.login", "review.state"),
        *(f"pull_request.{name}" for name in ("number", "title", "state", "draft", "merged", "html_url")),
        *(f"pull_request.{side}.{name}" for side in ("head", "base") for name in ("ref", "sha")),
        *(f"issue.{name}" for name in ("number", "title", "state", "html_url")),
        *(f"{run}.{name}" for run in _RUNS for name in ("id", "name", "head_sha", "conclusion", "html_url")),
        *("comment.id", "comment.html_url", "release.tag_name", "release.html_url"),
        *("release.id", "deployment.id", "deployment.environment", "deployment_status.state", "reason"),
        *("merge_group.head_sha", "merge_group.base_ref", "discussion.number", "discussion.title"),
    )

    def spell_event(self, event: str) -> str:
        return code_hosts.snake_case_event(event)

    def can_have_key(self, event: str | None) -> bool:
        return event is None or event in _KEYED

    def describe(self, event: str, payload: Payload) -> Description:
        shape = code_hosts.body_shape(payload, _SHAPES)
        if event in _SHAPES and shape not in (event, None):
            raise code_hosts.contradiction(event, f"{shape!r}")
        action = text_at(payload, "action")
        # An unknown event gets no key: its header could have been put on any captured body.
        is_known = event in _SHAPES or _has_further_shape(event, shape, payload)
        key_end, facts = key_end_and_facts(event, payload) if is_known else (None, {})
        label = text_at(payload, "label.name")
        held = attributes(
            **repository_facts(payload),
            **facts,
            action=action,
            label=label,
            labels=_labels(payload, action, label),
            bot=_is_bot(payload),
            association=_association(payload),
            review_state=_review_state(payload, action),
            command=command(payload),
        )
        kinds = [kind(event, action, label if action in ("labeled", "unlabeled") else detail(event, facts))]
        occurred_at, revisions = _event_time(event, payload), code_hosts.revisions_at(payload)
        check = _CHECKS.get(event) if is_known else None
        subject = code_hosts.check_subject(check, text_at(payload, f"{check}.id"), held) if check else None
        lacks = lacks_files(event, payload, _MOST_COMMITS)
        about = code_hosts.describe_repository_event(
            event, held, kinds, key_end, occurred_at, revisions, subject, lacks_files=lacks
        )
        return with_reports(about, payload)


def _labels(payload: Payload, action: str | None, changed: str | None) -> list[str]:
    """Return the labels after the change. The payload's own list can lag behind the change."""
    listed = listed_labels(payload)
    if changed and action == "labeled":
        return [*listed, changed]
    return [label for label in listed if action != "unlabeled" or label != changed]


def listed_labels(payload: Payload) -> list[str]:
    things = ("pull_request", "issue", "discussion")
    return [label for thing in things for label in texts_at(payload, f"{thing}.labels.*.name")]


def _is_bot(payload: Payload) -> bool | None:
    login, user_type = text_at(payload, "sender.login"), text_at(payload, "sender.type")
    return user_type == "Bot" or (login or "").endswith("[bot]") if login or user_type else None


def _association(payload: Payload) -> str | None:
    """Use the comment's or review's own author, so that a commenter never gets the opener's association."""
    things = ("comment", "review", "thread", "pull_request", "issue", "discussion")
    written = next((payload[thing] for thing in things if payload.get(thing) is not None), None)
    return text_at(written, "author_association")


def _review_state(payload: Payload, action: str | None) -> str | None:
    """Return None for an edited review, as editing an old approval's text is not a new approval."""
    state = text_at(payload, "review.state")
    if not state or action == "edited":
        return None
    return "dismissed" if action == "dismissed" else state.lower()


def command(payload: Payload) -> str | None:
    is_new = payload.get("action") == "created"
    return code_hosts.command_in(text_at(payload, "comment.body")) if is_new else None


def lacks_files(event: str, payload: Payload, most_commits: int) -> bool:
    if event == "push":
        return code_hosts.push_lacks_files(payload, most_commits, payload.get("total_commits"))
    return event.startswith(("pull_request", "merge_group"))


def _has_further_shape(event: str, shape: str | None, payload: Payload) -> bool:
    if event not in _KEYED or shape not in (None, "check_run", "workflow_run"):
        return False
    return code_hosts.body_shape(payload, _FURTHER_SHAPES) == ("alert" if event in _ALERTS else event)


def repository_facts(payload: Payload) -> Facts:
    return {
        "repository": text_at(payload, "repository.full_name"),
        "repository_id": text_at(payload, "repository.id"),
        "organization": text_at(payload, "organization.login", "repository.owner.login"),
        "sender": text_at(payload, "sender.login"),
    }


def detail(event: str, facts: Facts) -> str | None:
    """Return what ends the kind of an event that is not about a label."""
    return text_at(facts, _DETAILS[event]) if event in _DETAILS else None


def _event_time(event: str, payload: Payload) -> datetime | None:
    path, actions = _TIMES.get(event, ("", set()))
    return time_at(payload, path) if text_at(payload, "action") in actions else None


def key_end_and_facts(event: str, payload: Payload) -> tuple[str | None, Facts]:
    """Return what follows the repository in the key, and the attributes that depend on the event."""
    if event.startswith(("pull_request", "issue")):
        number = text_at(payload, "pull_request.number", "issue.number", "number")
        return marked("#", number), {
            "number": number,
            "branch": text_at(payload, "pull_request.head.ref"),
            "base_branch": text_at(payload, "pull_request.base.ref"),
            "head_sha": text_at(payload, "pull_request.head.sha"),
            "merged": text_at(payload, "pull_request.merged"),
            "draft": text_at(payload, "pull_request.draft", "issue.draft", "issue.pull_request.draft"),
            "fork": _is_from_fork(payload, payload.get("pull_request")),
            "state": text_at(payload, "pull_request.state", "issue.state"),
        }
    if event in _RUNS or event in _CHECKS:
        return _run(payload, payload.get(_CHECKS.get(event, event)))
    if event == "status":
        sha, state, context = (text_at(payload, name) for name in ("sha", "state", "context"))
        return marked("@", sha), {"head_sha": sha, "conclusion": state, "state": state, "workflow": context}
    if event == "push":
        return code_hosts.pushed_ref(payload)
    if event in ("create", "delete"):
        ref, ref_type = text_at(payload, "ref") or "", payload.get("ref_type")
        branch = ref.removeprefix("refs/heads/") or None if ref_type == "branch" else None
        tag = ref.removeprefix("refs/tags/") or None if ref_type == "tag" else None
        return code_hosts.ref_key_end(branch, tag), {
            "branch": branch,
            "tag": tag,
            "deleted": event == "delete",
        }
    if event == "merge_group":  # The queue's checks are about this commit too.
        sha, base = text_at(payload, "merge_group.head_sha"), text_at(payload, "merge_group.base_ref")
        return marked("@", sha), {"head_sha": sha, "base_branch": base and base.removeprefix("refs/heads/")}
    if event == "commit_comment":
        sha = text_at(payload, "comment.commit_id")
        return marked("@", sha), {"head_sha": sha}
    if event == "release":  # By its id, as its tag can be edited.
        return marked("/releases/", text_at(payload, "release.id")), {
            "tag": text_at(payload, "release.tag_name"),
            "draft": text_at(payload, "release.draft"),
        }
    if event in _DEPLOYMENTS:
        return marked("/deployments/", text_at(payload, "deployment.id")), {
            "head_sha": text_at(payload, "deployment.sha"),
            "environment": text_at(payload, "deployment_status.environment", *_ENVIRONMENT),
            "state": text_at(payload, "deployment_status.state"),
        }
    if event.startswith("discussion"):  # Numbered together with issues and pull requests.
        number = text_at(payload, "discussion.number")
        return marked("#", number), {"number": number}
    if event == "milestone":
        return marked("/milestones/", text_at(payload, "milestone.number")), {}
    if event in _ALERTS:
        return marked(f"/{event}s/", text_at(payload, "alert.number")), {}
    return None, {}


def _is_from_fork(payload: Payload, pull: object) -> bool | None:
    source_id = text_at(pull, "head.repo.id", "head.repo_id")
    target_id = text_at(pull, "base.repo.id", "base.repo_id") or text_at(payload, "repository.id")
    return code_hosts.is_fork(value_at(pull, "head"), "repo", source_id, target_id)


def _run(payload: Payload, run: object) -> tuple[str | None, Facts]:
    # ``pull_requests`` is empty for a pull request that comes from a fork. And for a run inside a fork, it
    # names pull requests of other repositories, so we check each one's base repository.
    repository_id = value_at(payload, "repository.id")
    listed = list_at(run, "pull_requests") if repository_id is not None else []
    pulls = [pull for pull in listed if value_at(pull, "base.repo.id") == repository_id]
    pull = pulls[0] if len(pulls) == 1 else None
    number, sha = text_at(pull, "number"), text_at(run, "head_sha")
    ids = text_at(run, "head_repository.id"), text_at(payload, "repository.id")
    fork = code_hosts.is_fork(run, "head_repository", *ids)
    return marked("#", number) or marked("@", sha), {
        "fork": _is_from_fork(payload, pull) if fork is None else fork,
        "environment": text_at(payload, *_ENVIRONMENT),
        "number": number,
        "branch": text_at(run, "head_branch", "check_suite.head_branch"),
        "base_branch": text_at(pull, "base.ref"),
        "head_sha": sha,
        "conclusion": text_at(run, "conclusion"),
        "workflow": text_at(payload, "workflow.name", "workflow_job.workflow_name") or text_at(run, "name"),
    }

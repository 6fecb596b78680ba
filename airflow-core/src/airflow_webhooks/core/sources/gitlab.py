"""GitLab.com and self-managed GitLab, with a secret token or a signing token."""

from __future__ import annotations

import re
from datetime import datetime

from airflow_webhooks.core.sources import code_hosts
from airflow_webhooks.core.sources.base import Field, Header, Source
from airflow_webhooks.core.sources.code_hosts import Facts, marked
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, kind, text_at, texts_at, time_at
from airflow_webhooks.core.sources.host_reports import with_reports
from airflow_webhooks.core.sources.known import Known, Values, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import NotVerifiedError, Request
from airflow_webhooks.core.sources.signatures import StandardSignature, Token

_GITHUB_ACTIONS = {"open": "opened", "reopen": "reopened", "close": "closed", "merge": "closed"}
_GITHUB_RELEASE_ACTIONS = {"create": "created", "update": "edited", "delete": "deleted"}
# What follows the project in the key, and the field that ends it.
_NUMBERED = {
    "release": ("/releases/", "id"),
    "deployment": ("/deployments/", "deployment_id"),
    "milestone": ("/milestones/", "object_attributes.iid"),
}
_KEYED = {"merge_request", "issue", "work_item", "note", "emoji", "push", "tag_push", "pipeline", "build"}
_FINISHED = ("success", "failed", "canceled", "skipped")
_MOST_COMMITS = 20
_GITHUB_STATES = {"opened": "open", "merged": "closed", "failed": "failure", "running": "in_progress"}
_REVIEW_STATES = {
    **dict.fromkeys(["approval", "approved"], "approved"),
    **dict.fromkeys(["unapproval", "unapproved"], "dismissed"),
}
_LABELS = ("labels", "object_attributes.labels", "merge_request.labels", "issue.labels", "work_item.labels")
# The names that GitLab gives to the users of access tokens, and to service accounts.
_BOT = re.compile(r"(project|group)_[0-9]+_bot([0-9]*$|_)|service_account_")
# An e-mail address in JSON text: a whole value, or a word of one. ``git@`` starts a repository's SSH URL.
_ADDRESS = re.compile(
    rb"""(?: (?<=") [\w.!#$%&'*+/=?^`{|}~-]{1,64}+ @ [\w.-]++ (?=")
           | (?: (?<![\w.%+\\-]) | (?<=\\[nrt]) | (?<=\\u[0-9a-f]{4}) )
             (?!git@) [\w.%+-]{1,64}+ @ [\w-]++ (?:\.[\w-]++)++ )""",
    re.VERBOSE,
)

_ISSUE_ACTIONS = "open opened close closed reopen reopened update labeled"
_STATUSES = (
    *_FINISHED,
    *words("created waiting_for_resource preparing waiting_for_callback pending running canceling manual"),
    "scheduled",
)
_DEPLOYMENT_STATUSES = (*_FINISHED, *words("created running blocked approved rejected"))
_ACTIONS = {
    **dict.fromkeys(words("push tag_push pipeline build deployment feature_flag vulnerability"), ""),
    **dict.fromkeys(["issue", "work_item"], _ISSUE_ACTIONS),
    "merge_request": f"{_ISSUE_ACTIONS} merge synchronize {' '.join(_REVIEW_STATES)}",
    "note": "create update",
    "emoji": "award revoke",
    "release": "create created update edited delete deleted",
    "milestone": "create close closed reopen reopened delete",
    "wiki_page": "create update delete",
}
# Events of groups and of the whole instance, which have no project to be their path.
_PATHLESS = words(
    "access_token repository_update project_create project_destroy project_rename project_transfer "
    "project_update group_create group_destroy group_rename subgroup_create subgroup_destroy key_create "
    "key_destroy user_create user_destroy user_rename user_failed_login user_add_to_group "
    "user_update_for_group user_remove_from_group user_add_to_team user_update_for_team "
    "user_remove_from_team user_access_request_to_group user_access_request_denied_for_group "
    "user_access_request_to_project user_access_request_revoked_for_group "
    "user_access_request_revoked_for_project"
)
_EVENTS: dict[str, dict[str, Values]] = {
    event: {"action": words(_ACTIONS.get(event, ""))} for event in (*_ACTIONS, *_PATHLESS)
}
_EVENTS["push"]["files"] = _EVENTS["tag_push"]["files"] = None
_EVENTS["deployment"] |= {
    "status": _DEPLOYMENT_STATUSES,
    "state": (*_DEPLOYMENT_STATUSES, "failure", "in_progress"),
}
_KNOWN = Known(
    values={
        **code_hosts.COMMON_VALUES,
        "review_state": ("approved", "dismissed"),
        "state": words("opened open closed merged locked"),
        "status": _STATUSES,
        "conclusion": _FINISHED,
    },
    events=_EVENTS,
    caseless=code_hosts.CASELESS,
    kinds={
        **{event: own["action"] for event, own in _EVENTS.items()},
        **dict.fromkeys(["push", "tag_push"]),
        **dict.fromkeys(["pipeline", "build"], _STATUSES),
        "deployment": _DEPLOYMENT_STATUSES,
    },
    path_lengths=range(2, 33),
    pathless=(*_PATHLESS, "work_item", "milestone", "wiki_page"),
)


class _SecretOrSigningToken:
    _token = Token("X-Gitlab-Token")
    _signing = StandardSignature()

    def verify(self, request: Request, secret: str) -> None:
        # A hook can have both a secret token and a signing token, and our connection can hold either.
        try:
            self._token.verify(request, secret)
        except NotVerifiedError:
            if not self._signing.is_signing_secret(secret):
                raise
            self._signing.verify(request, secret)

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return (self._signing if self._signing.is_signing_secret(secret) else self._token).sign(
            request, secret
        )


class GitLab(Source):
    options_model = code_hosts.HookOptions
    signature = _SecretOrSigningToken()
    event_at = Field("object_kind", "event_name")
    delivery_id_at = Header("webhook-id", "Idempotency-Key")
    attribute_names = code_hosts.COMMON_ATTRIBUTES.union(
        {"label", "labels", "removed_label", "status", "environment"}
    )
    known = _KNOWN
    secret_fields = ("object_attributes.variables.*.value",)
    summary_fields = (
        *("object_kind", "event_name", "ref", "before", "after", "sha", "user.username", "user_username"),
        *("project.id", "project.path_with_namespace", "merge_request.iid", "issue.iid", "changes.labels"),
        *("build_id", "build_name", "build_status", "pipeline_id"),
        *("id", "action", "tag", "deployment_id", "environment", "status"),
        *(f"object_attributes.{name}" for name in ("id", "iid", "title", "action", "state", "status", "url")),
        *(f"object_attributes.{name}" for name in ("source_branch", "target_branch", "ref", "sha", "oldrev")),
        "object_attributes.last_commit.id",
    )

    def signs_delivery_id(self, request: Request) -> bool:
        return bool(request.header("webhook-signature"))

    def as_resent(self, document: bytes) -> bytes:
        # A resend is the copy in GitLab's log, which has no e-mail addresses.
        return _ADDRESS.sub(b"[REDACTED]", document)

    def spell_event(self, event: str) -> str:
        return code_hosts.snake_case_event(event.removesuffix(" Hook"))  # As X-Gitlab-Event has it.

    def can_have_key(self, event: str | None) -> bool:
        return event is None or event in _KEYED or event in _NUMBERED

    def describe(self, event: str, payload: Payload) -> Description:
        key_end, facts = _key_end_and_facts(event, payload)
        before = texts_at(payload, "changes.labels.previous.*.title")
        after = texts_at(payload, "changes.labels.current.*.title")
        added, removed = _without(after, before), _without(before, after)
        action = text_at(payload, "object_attributes.action", "action")
        github_names = _GITHUB_RELEASE_ACTIONS if event == "release" else _GITHUB_ACTIONS
        actions = code_hosts.with_github_name(action, github_names)
        if action == "update" and text_at(payload, "object_attributes.oldrev"):
            actions.append("synchronize")
        status = text_at(payload, "object_attributes.status", "build_status", "status")
        repository, sender = _repository(payload), text_at(payload, "user.username", "user_username")
        held = attributes(
            **facts,
            action=[*actions, "labeled"] if added else actions,
            label=added,
            removed_label=removed,
            status=status,
            conclusion=status if status in _FINISHED else None,
            repository=repository,
            repository_id=text_at(payload, "project.id", "project_id", "object_attributes.project_id"),
            organization=(repository or "").rpartition("/")[0] or None,
            sender=sender,
            bot=sender and bool(_BOT.match(sender)),
            labels=[label for path in _LABELS for label in texts_at(payload, f"{path}.*.title")],
            review_state=_REVIEW_STATES.get(action or "") if event == "merge_request" else None,
            command=_command(payload, action) if event == "note" else None,
            environment=text_at(payload, "environment", "environment.name"),
            state=code_hosts.with_github_name(_state(event, payload), _GITHUB_STATES),
        )
        ref = text_at(facts, "branch", "tag") if event in ("push", "tag_push") else None
        kinds = [kind(event, name, ref) for name in actions or [status or ""]]
        kinds += [(event, "labeled", label) for label in added]
        occurred_at = _event_time(event, action, status, payload)
        revisions = code_hosts.revisions_at(payload) or code_hosts.revisions_at(
            payload.get("object_attributes"), "oldrev", "last_commit.id"
        )
        pipeline_id = text_at(payload, "object_attributes.id") if event == "pipeline" else None
        subject = code_hosts.check_subject(event, pipeline_id, held)
        lacks = _lacks_files(event, payload)
        about = code_hosts.describe_repository_event(
            event, held, kinds, key_end, occurred_at, revisions, subject, lacks_files=lacks
        )
        return with_reports(about, payload)


def _command(payload: Payload, action: str | None) -> str | None:
    # Versions of GitLab that name no action do not send edits. A system note is written by GitLab itself.
    is_new = action in (None, "create") and text_at(payload, "object_attributes.system") != "true"
    return code_hosts.command_in(text_at(payload, "object_attributes.note")) if is_new else None


def _state(event: str, payload: Payload) -> str | None:
    if event in ("merge_request", "issue", "work_item"):
        return text_at(payload, "object_attributes.state")
    if event in ("note", "emoji"):
        return text_at(payload, "merge_request.state", "issue.state", "work_item.state")
    return text_at(payload, "status") if event == "deployment" else None


def _lacks_files(event: str, payload: Payload) -> bool:
    if event in ("push", "tag_push"):
        return code_hosts.push_lacks_files(payload, _MOST_COMMITS, payload.get("total_commits_count"))
    return event == "merge_request"


def _without(labels: list[str], others: list[str]) -> list[str]:
    unwanted = set(others)
    return [label for label in labels if label not in unwanted]


def _repository(payload: Payload) -> str | None:
    # A job event of an older GitLab has no project, and its project_name can be "Group / Project".
    name = text_at(payload, "project_name") or " "
    return text_at(payload, "project.path_with_namespace") or (None if " " in name else name)


def _event_time(event: str, action: str | None, status: str | None, payload: Payload) -> datetime | None:
    if event == "note" or action in (*_GITHUB_ACTIONS, "update"):
        return time_at(payload, "object_attributes.updated_at")
    if event == "deployment":
        return time_at(payload, "status_changed_at")
    if status in _FINISHED:
        return time_at(payload, "object_attributes.finished_at", "build_finished_at")
    return None


def _key_end_and_facts(event: str, payload: Payload) -> tuple[str | None, Facts]:
    if event == "merge_request":
        return _merge_request(payload.get("object_attributes"))
    if event in ("note", "emoji"):
        if payload.get("merge_request"):
            return _merge_request(payload["merge_request"])
        number, sha = text_at(payload, "issue.iid", "work_item.iid"), text_at(payload, "commit.id")
        return marked("#", number) or marked("@", sha), {"number": number, "head_sha": sha}
    if event in ("issue", "work_item"):
        number = text_at(payload, "object_attributes.iid")
        return marked("#", number), {"number": number}
    if event in _NUMBERED:
        mark, path = _NUMBERED[event]
        return marked(mark, text_at(payload, path)), {"tag": text_at(payload, "tag")}
    if event in ("push", "tag_push"):
        return code_hosts.pushed_ref(payload)
    if event in ("pipeline", "build"):
        run = payload if event == "build" else payload.get("object_attributes")
        sha = text_at(run, "sha")
        ref: Facts = {"tag" if text_at(run, "tag") == "true" else "branch": text_at(run, "ref")}
        # A fork's pipeline names a merge request of the project that it was forked from.
        ours = text_at(payload, "merge_request.target_project_id") == text_at(payload, "project.id")
        key_end, facts = _merge_request(payload.get("merge_request") if ours else None)
        facts = (facts if key_end else ref) | {
            "head_sha": sha,
            "workflow": text_at(run, "name", "build_name"),
            "fork": _is_from_fork(payload.get("merge_request")),
        }
        return key_end or marked("@", sha), facts
    return None, {}


def _merge_request(request: object) -> tuple[str | None, Facts]:
    number, state = text_at(request, "iid"), text_at(request, "state")
    return marked("!", number), {
        "number": number,
        "branch": text_at(request, "source_branch"),
        "base_branch": text_at(request, "target_branch"),
        "head_sha": text_at(request, "last_commit.id"),
        "merged": True if text_at(request, "action") == "merge" else state and state == "merged",
        "draft": text_at(request, "draft", "work_in_progress"),
        "fork": _is_from_fork(request),
    }


def _is_from_fork(request: object) -> bool | None:
    ids = text_at(request, "source_project_id"), text_at(request, "target_project_id")
    return code_hosts.is_fork(request, "source_project_id", *ids)

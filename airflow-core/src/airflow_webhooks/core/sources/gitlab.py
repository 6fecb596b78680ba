"""GitLab.com and self-managed GitLab, with a secret token or a signing token."""

from __future__ import annotations

from datetime import datetime

from airflow_webhooks.core.sources import code_hosts
from airflow_webhooks.core.sources.base import Field, Header, Source
from airflow_webhooks.core.sources.code_hosts import Facts, marked
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, kind, text_at, texts_at, time_at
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


class _SecretOrSigningToken:
    _token = Token("X-Gitlab-Token")
    _signing = StandardSignature()

    def verify(self, request: Request, secret: str) -> None:
        # A hook can have both tokens, and the connection either of them.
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
    signature = _SecretOrSigningToken()
    event_at = Field("object_kind", "event_name")
    delivery_id_at = Header("webhook-id", "Idempotency-Key")
    attribute_names = code_hosts.COMMON_ATTRIBUTES | {"label", "removed_label", "status", "workflow"}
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
        repository = _repository(payload)
        held = attributes(
            **facts,
            action=[*actions, "labeled"] if added else actions,
            label=added,
            removed_label=removed,
            status=status,
            conclusion=status if status in _FINISHED else None,
            repository=repository,
            repository_id=text_at(payload, "project.id", "project_id"),
            organization=(repository or "").rpartition("/")[0] or None,
            sender=text_at(payload, "user.username", "user_username"),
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
        return code_hosts.describe_repository_event(
            event, held, kinds, key_end, occurred_at, revisions, subject
        )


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
    }

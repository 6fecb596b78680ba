"""Bitbucket Data Center, once called Bitbucket Server."""

from __future__ import annotations

from typing import Any

from airflow_webhooks.core.sources import code_hosts
from airflow_webhooks.core.sources.base import SENDERS_TEST, Field, Handshake, Header, Source
from airflow_webhooks.core.sources.code_hosts import Facts, marked
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, kind, list_at, text_at, time_at, value_at
from airflow_webhooks.core.sources.host_reports import with_reports
from airflow_webhooks.core.sources.known import Known, words
from airflow_webhooks.core.sources.payloads import Payload, events_from
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import BodySignature

_HEADER = "X-Hub-Signature"
_PUSH = "repo:refs_changed"
_GITHUB_ACTIONS = {
    "from_ref_updated": "synchronize",
    "modified": "edited",
    **dict.fromkeys(["merged", "declined", "deleted"], "closed"),
}
_GITHUB_STATES = {"OPEN": "open", "MERGED": "closed", "DECLINED": "closed"}
_REVIEW_STATES = {
    "pr:reviewer:approved": "approved",
    "pr:reviewer:needs_work": "changes_requested",
    "pr:reviewer:changes_requested": "changes_requested",
    "pr:reviewer:unapproved": "dismissed",
}
_EVENTS = (
    *(f"pr:{action}" for action in ("opened", "to_ref_updated", "reviewer:updated", *_GITHUB_ACTIONS)),
    *_REVIEW_STATES,
    *(f"{thing}:comment:{action}" for thing in ("pr", "repo") for action in ("added", "edited", "deleted")),
    *words(
        f"{_PUSH} repo:modified repo:forked repo:secret_detected mirror:repo_synchronized project:modified"
    ),
)


def _actions(event: str) -> list[str]:
    thing, _, action = event.partition(":")
    return code_hosts.with_github_name(action, _GITHUB_ACTIONS if thing == "pr" else {})


def _known() -> Known:
    following: dict[str, set[str]] = {}
    for event in _EVENTS:
        words_after = (action.partition(":")[0] for action in _actions(event))
        following.setdefault(event.partition(":")[0], set()).update(words_after)
    return Known(
        values={**code_hosts.COMMON_VALUES, "state": (*_GITHUB_STATES, "open", "closed")},
        events={event: {"action": _actions(event)} for event in _EVENTS},
        caseless=code_hosts.CASELESS,
        kinds={**following, **dict.fromkeys(_EVENTS, ()), _PUSH: None},
        path_lengths=range(2, 3),
        pathless=("project", "project:modified"),
    )


class BitbucketServer(Source):
    signature = BodySignature(_HEADER, "sha256=")
    event_at = Field("eventKey")
    delivery_id_at = Header("X-Request-Id")
    attribute_names = code_hosts.COMMON_ATTRIBUTES - {"conclusion", "workflow"}
    known = _known()
    summary_fields = (
        *("eventKey", "date", "actor.name", "repository.slug", "repository.project.key", "changes"),
        *(f"pullRequest.{name}" for name in ("id", "title", "state", "toRef.repository.slug")),
        *("pullRequest.fromRef.displayId", "pullRequest.fromRef.latestCommit", "pullRequest.toRef.displayId"),
    )

    def is_unsigned_test(self, request: Request) -> bool:
        return _is_ping(request) and not request.header(_HEADER)

    def unpack(self, request: Request) -> Payload | list[Payload] | Handshake:
        payload = self.parse(request) if request.body or not _is_ping(request) else {}
        if "eventKey" not in payload and (_is_ping(request) or payload.get("test") is True):
            return SENDERS_TEST
        changes = list_at(payload, "changes")
        if payload.get("eventKey") != _PUSH or len(changes) < 2:
            return payload
        # Make a delivery for each ref, as each has its own key. The list of commits belongs to the whole
        # push, so it is left out.
        shared = {
            name: payload[name] for name in ("eventKey", "date", "actor", "repository") if name in payload
        }
        return [shared | {"changes": [change]} for change in events_from(changes)]

    def can_have_key(self, event: str | None) -> bool:
        return event is None or event.startswith(("pr:", "repo:comment:", _PUSH))

    def describe(self, event: str, payload: Payload) -> Description:
        repository = value_at(payload, "pullRequest.toRef.repository") or payload.get("repository")
        repository = repository or (payload.get("new") if event == "repo:modified" else None)
        project, slug = text_at(repository, "project.key"), text_at(repository, "slug")
        change, actions = value_at(payload, "changes.0"), _actions(event)
        key_end, facts = _push(change) if event == _PUSH else _key_end_and_facts(event, payload)
        comment = text_at(payload, "comment.text") if event.endswith(":comment:added") else None
        held = attributes(
            **facts,
            action=actions,
            repository=project and slug and f"{project}/{slug}",
            repository_id=text_at(repository, "id"),
            organization=project or (text_at(payload, "new.key") if event == "project:modified" else None),
            sender=text_at(payload, "actor.name"),
            bot=text_at(payload, "actor.type") == "SERVICE" if payload.get("actor") else None,
            review_state=_REVIEW_STATES.get(event),
            command=code_hosts.command_in(comment),
        )
        branch = text_at(facts, "branch") if event == _PUSH else None
        # A topic can spell the event as ``events`` does, or in segments.
        names = [*((event.partition(":")[0], *action.split(":")) for action in actions), (event,)]
        about = code_hosts.describe_repository_event(
            event,
            held,
            [kind(*name, branch) for name in names],
            key_end,
            time_at(payload, "date"),
            code_hosts.revisions_at(change, "fromHash", "toHash") if event == _PUSH else None,
            lacks_files=event.startswith("pr:") or (event == _PUSH and facts["deleted"] is not True),
        )
        return with_reports(about, payload)


def _is_ping(request: Request) -> bool:
    return request.header("X-Event-Key") == "diagnostics:ping"


def _push(change: Any) -> tuple[str | None, Facts]:
    ref = {"ref": text_at(change, "refId", "ref.id"), "after": text_at(change, "toHash")}
    return code_hosts.pushed_ref(ref | {"deleted": text_at(change, "type") == "DELETE"})


def _key_end_and_facts(event: str, payload: Payload) -> tuple[str | None, Facts]:
    if event.startswith("repo:comment:"):
        sha = text_at(payload, "commit")
        return marked("@", sha), {"head_sha": sha}
    if not event.startswith("pr:"):
        return None, {}
    pull = payload.get("pullRequest")
    number, source = text_at(pull, "id"), value_at(pull, "fromRef")
    ids = text_at(source, "repository.id"), text_at(pull, "toRef.repository.id")
    return marked("#", number), {
        "number": number,
        "branch": text_at(source, "displayId"),
        "base_branch": text_at(pull, "toRef.displayId"),
        "head_sha": text_at(source, "latestCommit"),
        "merged": event == "pr:merged" or text_at(pull, "state") == "MERGED",
        "draft": value_at(pull, "draft") is True,
        "fork": code_hosts.is_fork(source, "repository", *ids),
        "state": code_hosts.with_github_name(text_at(pull, "state"), _GITHUB_STATES),
    }

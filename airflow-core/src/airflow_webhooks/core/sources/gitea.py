"""Gitea and Forgejo, whose payloads are modelled on GitHub's."""

from __future__ import annotations

from airflow_webhooks.core.sources import code_hosts, github, github_events
from airflow_webhooks.core.sources.base import Header, Source
from airflow_webhooks.core.sources.description import Description, Subject
from airflow_webhooks.core.sources.fields import attributes, kind, text_at, time_at
from airflow_webhooks.core.sources.host_reports import with_reports
from airflow_webhooks.core.sources.known import Known, Values, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request
from airflow_webhooks.core.sources.signatures import hmac_sha256, require_match, required_header

_SHAPES = {
    "issue_comment": ("issue", "comment"),
    "review": ("pull_request", "review"),
    "pull_request": ("pull_request",),
    "issues": ("issue",),
    "workflow_run": ("workflow_run",),
    "workflow_job": ("workflow_job",),
    "status": ("sha", "state"),
    "release": ("release",),
    "push": ("ref", "after"),
    "create": ("ref_type", "sha"),
    "delete": ("ref_type", "pusher_type"),
}
_PULL_REQUEST_TYPES = ("label", "sync", "assign", "milestone", "review_request")
# Senders put the finer names of X-Gitea-Event-Type in the event header too.
_SHAPES_OF_EVENT = {
    **{shape: {shape} for shape in _SHAPES},
    **{f"pull_request_{name}": {"pull_request"} for name in _PULL_REQUEST_TYPES},
    **{f"issue_{name}": {"issues"} for name in ("label", "assign", "milestone")},
    "pull_request_approved": {"review"},
    "pull_request_rejected": {"review"},
    "pull_request_comment": {"review", "issue_comment"},
}
_GITHUB_ACTIONS = {"synchronized": "synchronize"}
_TIMED_ACTIONS = ("opened", "created", "edited", "closed", "reopened", "label_updated", "label_cleared")
_MOST_COMMITS = 5
_ACTIONS_USER_ID = "-2"
_DRAFT_MARKS = ("WIP:", "[WIP]")
# By the last word of a review's type.
_REVIEW_STATES = {"approved": "approved", "rejected": "changes_requested", "comment": "commented"}

_ISSUE_ACTIONS = (
    "opened edited closed reopened deleted assigned unassigned label_updated label_cleared milestoned "
    "demilestoned"
)
_PULL_ACTIONS = f"{_ISSUE_ACTIONS} synchronized synchronize review_requested review_request_removed"
_ACTIONS_OF_SHAPE = {
    "issue_comment": "created edited deleted",
    "review": "reviewed",
    "pull_request": _PULL_ACTIONS,
    "issues": _ISSUE_ACTIONS,
    "workflow_run": "requested queued waiting in_progress completed",
    "workflow_job": "queued waiting in_progress completed",
    "release": "published updated deleted",
}
_ACTIONS = {
    **{
        event: " ".join(_ACTIONS_OF_SHAPE.get(shape, "") for shape in shapes)
        for event, shapes in _SHAPES_OF_EVENT.items()
        if event != "review"
    },
    **dict.fromkeys(["repository", "package"], "created deleted"),
    **{f"action_run_{end}": end for end in ("failure", "recover", "success")},
    "wiki": "created edited renamed deleted",
    "fork": "",
}
_STATUSES = words("pending success failure error warning skipped")
_EVENTS: dict[str, dict[str, Values]] = {event: {"action": words(text)} for event, text in _ACTIONS.items()}
_EVENTS["push"]["files"] = None
_EVENTS["status"] |= {"state": _STATUSES, "conclusion": _STATUSES}
_KNOWN = Known(
    values={
        **code_hosts.COMMON_VALUES,
        "review_state": tuple(_REVIEW_STATES.values()),
        "conclusion": github_events.CONCLUSIONS,
    },
    events=_EVENTS,
    caseless=code_hosts.CASELESS,
    kinds={event: own["action"] for event, own in _EVENTS.items()} | {"push": None},
    path_lengths=range(2, 3),
    pathless=("package", "action_run_failure", "action_run_recover", "action_run_success"),
)


class _Signature:
    """Covers the JSON, also when that comes in a form."""

    def verify(self, request: Request, secret: str) -> None:
        offered = required_header(request, "X-Gitea-Signature", "X-Forgejo-Signature")
        try:
            expected = hmac_sha256(secret, request.document_pieces()).hex()
        except MalformedError:
            raise NotVerifiedError("The form that holds the signed JSON is broken.") from None
        require_match(expected, [offered.lower()])

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return {"X-Gitea-Signature": hmac_sha256(secret, request.document_pieces()).hex()}


class Gitea(Source):
    signature = _Signature()
    event_at = Header("X-Gitea-Event", "X-Forgejo-Event")
    delivery_id_at = Header("X-Gitea-Delivery", "X-Forgejo-Delivery")
    attribute_names = code_hosts.COMMON_ATTRIBUTES | {"label", "labels"}
    known = _KNOWN
    secret_fields = ("secret",)
    summary_fields = (*github.GitHub.summary_fields, "is_pull", "review.type")

    def spell_event(self, event: str) -> str:
        return code_hosts.snake_case_event(event)

    def repeat_marks(self, request: Request) -> tuple[str, ...]:
        # A redelivery has a new id. Bodies say when their repository or issue last changed, so events differ.
        return ()

    def can_have_key(self, event: str | None) -> bool:
        return event is None or event in _SHAPES_OF_EVENT

    def describe(self, event: str, payload: Payload) -> Description:
        shape = code_hosts.body_shape(payload, _SHAPES)
        known = event in _SHAPES_OF_EVENT
        if known and shape and shape not in _SHAPES_OF_EVENT[event]:
            raise code_hosts.contradiction(event, f"{shape!r}")
        key_end, facts = github.key_end_and_facts(event, payload) if known else (None, {})
        action = text_at(payload, "action")
        actions = code_hosts.with_github_name(action, _GITHUB_ACTIONS)
        labels = [] if action == "label_cleared" else github.listed_labels(payload)
        # Gitea does not say which label changed, only which there are now.
        added = labels if action == "label_updated" else []
        # Older versions of Gitea send no ``draft``, and mark a draft in its title.
        if facts.get("draft") is None and (title := text_at(payload, "pull_request.title")):
            facts["draft"] = title[:5].upper().startswith(_DRAFT_MARKS)
        facts.pop("environment", None)
        sender_id = text_at(payload, "sender.id")
        held = attributes(
            **github.repository_facts(payload),
            **facts,
            action=actions,
            label=added,
            labels=labels,
            bot=sender_id and sender_id == _ACTIONS_USER_ID,
            review_state=_REVIEW_STATES.get((text_at(payload, "review.type") or "").rpartition("_")[2]),
            command=github.command(payload),
        )
        details = [github.detail(event, facts), *added]
        kinds = [kind(event, name, detail) for name in actions or [""] for detail in details]
        occurred_at = None
        if known and action in _TIMED_ACTIONS:
            occurred_at = time_at(
                payload, "comment.updated_at", "pull_request.updated_at", "issue.updated_at"
            )
        elif event == "status":
            occurred_at = time_at(payload, "created_at")
        subject = None
        # Only label events are compared with each other. Another event can list a new label before the
        # label's own event arrives, and the label would then not count as added.
        if key_end and action in ("label_updated", "label_cleared"):
            repository = text_at(held, "repository_id", "repository")
            subject = Subject(f"labels {repository}{key_end}", lists_labels=True)
        revisions, lacks = code_hosts.revisions_at(payload), github.lacks_files(event, payload, _MOST_COMMITS)
        about = code_hosts.describe_repository_event(
            event, held, kinds, key_end, occurred_at, revisions, subject, lacks_files=lacks
        )
        return with_reports(about, payload)

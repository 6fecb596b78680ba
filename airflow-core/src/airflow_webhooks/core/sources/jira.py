"""Jira Cloud and Data Center, for webhooks that an administrator made with a secret."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import Field, Header, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, kind, list_at, text_at, time_at
from airflow_webhooks.core.sources.known import Known, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.signatures import BodySignature
from airflow_webhooks.shared.keys import CorrelationKey

_ABOUT_NO_ISSUE = ("project_", "version_", "sprint_", "board_", "user_", "option_", "issuelink_", "worklog_")
_EDITS = "created updated deleted"
_CHANGES = {
    **dict.fromkeys(words("issue comment worklog user filter issuetype component"), _EDITS),
    **dict.fromkeys(words("attachment issuelink"), "created deleted"),
    "issue_property": "set deleted",
    "project": f"{_EDITS} soft_deleted restored_deleted archived restored_archived",
    "version": f"{_EDITS} released unreleased moved merged",
    "sprint": f"{_EDITS} started closed",
    "board": f"{_EDITS} configuration_changed",
    "option": "voting_changed watching_changed unassigned_issues_changed subtasks_changed "
    "attachments_changed issuelinks_changed timetracking_changed timetracking_provider_changed",
}
_EVENTS = [f"{thing}_{change}" for thing, changes in _CHANGES.items() for change in words(changes)]


class Jira(Source):
    signature = BodySignature("X-Hub-Signature", "sha256=")
    event_at = Field("webhookEvent")
    delivery_id_at = Header("X-Atlassian-Webhook-Identifier")
    attribute_names = frozenset(
        {"project", "issue", "issue_id", "issue_type", "status", "status_category", "resolution"}
        | {"changed", "new_status", "label", "user"}
    )
    known = Known(
        values={"status_category": words("new indeterminate done undefined")},
        events={event: {} for event in _EVENTS},
        kinds=dict.fromkeys(_EVENTS),
        path_lengths=range(1, 2),
        pathless=[event for event in _EVENTS if event not in ("issue_created", "issue_updated")],
    )
    summary_fields = (
        *("webhookEvent", "issue_event_type_name", "timestamp", "user", "changelog", "comment"),
        *("project", "version", "sprint", "worklog", "issue.id", "issue.key", "issue.self"),
        *(f"issue.fields.{name}" for name in ("summary", "project", "issuetype", "status", "resolution")),
        *(f"issue.fields.{name}" for name in ("priority", "labels", "assignee", "parent", "fixVersions")),
    )

    def spell_event(self, event: str) -> str:
        return event.removeprefix("jira:")

    def can_have_key(self, event: str | None) -> bool:
        return not (event or "").startswith(_ABOUT_NO_ISSUE)

    def describe(self, event: str, payload: Payload) -> Description:
        event = self.spell_event(event)
        changes = {
            field: item for item in list_at(payload, "changelog.items") if (field := text_at(item, "field"))
        }
        new_status = text_at(changes, "status.toString")
        # Labels hold no spaces, and the changelog lists them with spaces between.
        before = set((text_at(changes, "labels.fromString") or "").split())
        added = [
            label for label in (text_at(changes, "labels.toString") or "").split() if label not in before
        ]
        project = text_at(payload, "issue.fields.project.key", "project.key")
        issue, issue_type = text_at(payload, "issue.key"), text_at(payload, "issue.fields.issuetype.name")
        return Description(
            event=event,
            attributes=attributes(
                project=project,
                issue=issue,
                issue_id=text_at(payload, "issue.id"),
                issue_type=issue_type,
                status=text_at(payload, "issue.fields.status.name"),
                status_category=text_at(payload, "issue.fields.status.statusCategory.key"),
                resolution=text_at(payload, "issue.fields.resolution.name"),
                changed=list(changes),
                new_status=new_status,
                label=added,
                user=text_at(payload, "user.accountId", "user.name", "comment.author.accountId"),
            ),
            path=project,
            kinds=(
                kind(event, issue_type if event == "issue_created" else None),
                *(kind(event, field, new_status if field == "status" else None) for field in changes),
                *((event, "labeled", label) for label in added),
            ),
            correlation_key=CorrelationKey(issue, stable=text_at(payload, "issue.id")) if issue else None,
            occurred_at=time_at(payload, "timestamp"),
            has_exact_time=True,
        )

"""The events that GitHub is known to send, with their actions and states."""

from __future__ import annotations

from airflow_webhooks.core.sources import code_hosts
from airflow_webhooks.core.sources.known import Known, Values, words

_EDITS = "created edited deleted"
_OF_ISSUES = (
    "opened edited closed reopened labeled unlabeled assigned unassigned milestoned demilestoned locked "
    "unlocked"
)
_ACTIONS = {
    **dict.fromkeys(words("create delete fork gollum page_build ping public push repository_import"), ""),
    **dict.fromkeys(words("security_and_analysis status team_add workflow_dispatch"), ""),
    **dict.fromkeys(words("branch_protection_rule discussion_comment label"), _EDITS),
    **dict.fromkeys(
        words("projects_v2_status_update pull_request_review_comment repository_ruleset"), _EDITS
    ),
    "branch_protection_configuration": "enabled disabled",
    "check_run": "created completed rerequested requested_action",
    "check_suite": "requested rerequested completed",
    "code_scanning_alert": "created fixed reopened appeared_in_branch closed_by_user reopened_by_user",
    "commit_comment": "created",
    "custom_property": "created updated deleted promote_to_enterprise",
    "custom_property_values": "updated",
    "dependabot_alert": "created fixed dismissed reopened reintroduced auto_dismissed auto_reopened",
    "deploy_key": "created deleted",
    "deployment": "created",
    "deployment_protection_rule": "requested",
    "deployment_review": "requested approved rejected",
    "deployment_status": "created",
    "discussion": f"{_EDITS} closed reopened answered unanswered category_changed labeled unlabeled locked "
    "unlocked pinned unpinned transferred",
    "github_app_authorization": "revoked",
    "installation": "created deleted suspend unsuspend new_permissions_accepted",
    "installation_repositories": "added removed",
    "installation_target": "renamed",
    "issue_comment": f"{_EDITS} pinned unpinned",
    "issue_dependencies": "blocked_by_added blocked_by_removed blocking_added blocking_removed",
    "issues": f"{_OF_ISSUES} deleted pinned unpinned transferred typed untyped",
    "marketplace_purchase": "purchased changed cancelled pending_change pending_change_cancelled",
    "member": "added edited removed",
    "membership": "added removed",
    "merge_group": "checks_requested destroyed",
    "meta": "deleted",
    "milestone": f"{_EDITS} opened closed",
    "org_block": "blocked unblocked",
    "organization": "deleted renamed member_added member_invited member_removed",
    "package": "published updated",
    "personal_access_token_request": "created approved denied cancelled",
    "project": f"{_EDITS} closed reopened",
    "project_card": f"{_EDITS} converted moved",
    "project_column": f"{_EDITS} moved",
    "projects_v2": f"{_EDITS} closed reopened",
    "projects_v2_item": f"{_EDITS} archived restored converted reordered",
    "pull_request": f"{_OF_ISSUES} synchronize ready_for_review converted_to_draft review_requested "
    "review_request_removed auto_merge_enabled auto_merge_disabled enqueued dequeued",
    "pull_request_review": "submitted edited dismissed",
    "pull_request_review_thread": "resolved unresolved",
    "registry_package": "published updated",
    "release": f"{_EDITS} published unpublished released prereleased",
    "repository": f"{_EDITS} archived unarchived privatized publicized renamed transferred",
    "repository_advisory": "published reported",
    "repository_vulnerability_alert": "create dismiss reopen resolve",
    "secret_scanning_alert": "created resolved reopened validated publicly_leaked assigned unassigned",
    "secret_scanning_alert_location": "created",
    "secret_scanning_scan": "completed",
    "security_advisory": "published updated withdrawn",
    "sponsorship": "created edited cancelled tier_changed pending_cancellation pending_tier_change",
    "star": "created deleted",
    "sub_issues": "parent_issue_added parent_issue_removed sub_issue_added sub_issue_removed",
    "team": f"{_EDITS} added_to_repository removed_from_repository",
    "watch": "started",
    "workflow_job": "queued waiting in_progress completed",
    "workflow_run": "requested in_progress completed",
}

CONCLUSIONS = words(
    "success failure neutral cancelled skipped timed_out action_required stale startup_failure"
)
_STATUSES = words("pending success failure error")
_EVENTS: dict[str, dict[str, Values]] = {event: {"action": words(text)} for event, text in _ACTIONS.items()}
_EVENTS["repository_dispatch"] = {"action": None}
_EVENTS["push"]["files"] = None
_EVENTS["status"] |= {"state": _STATUSES, "conclusion": _STATUSES}
_EVENTS["deployment_status"]["state"] = (*_STATUSES, *words("queued waiting in_progress inactive"))

KNOWN = Known(
    values={
        **code_hosts.COMMON_VALUES,
        "conclusion": CONCLUSIONS,
        "association": words(
            "OWNER MEMBER COLLABORATOR CONTRIBUTOR FIRST_TIME_CONTRIBUTOR FIRST_TIMER MANNEQUIN NONE"
        ),
    },
    events=_EVENTS,
    caseless=code_hosts.CASELESS,
    kinds={event: own["action"] for event, own in _EVENTS.items()} | {"push": None},
    path_lengths=range(2, 3),
    pathless=words(
        "github_app_authorization installation installation_repositories installation_target "
        "marketplace_purchase meta ping security_advisory sponsorship"
    ),
)

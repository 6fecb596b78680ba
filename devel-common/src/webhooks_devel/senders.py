"""One typical delivery for each source, and a way to read any payload as the endpoint would."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from webhooks_devel import github
from webhooks_devel.github import REPOSITORY, Json

if TYPE_CHECKING:
    from airflow_webhooks.core.connections.webhook import Webhook
    from airflow_webhooks.core.deliveries.delivery import Delivery

TIME = "2026-03-04T05:06:07Z"
MOMENT = datetime.fromisoformat(TIME)
SIGNING_SECRET = "whsec_YSBzZWNyZXQgZm9yIHRlc3Rz"

_PLACES = {
    "event_field": "kind",
    "path_field": "service",
    "delivery_id_field": "id",
    "correlation_key_field": "job.id",
    "occurred_at_field": "at",
    "attribute_paths": {"status": "job.status", "tag": "job.tags"},
}
EXTRAS: dict[str, Json] = {
    "hmac_json": {"signature_header": "X-Signature", **_PLACES},
    "token_header": {"token_header": "Authorization", "token_prefix": "Bearer ", **_PLACES},
    "standard_webhooks": {"correlation_key_field": "data.id", "attribute_paths": {"plan": "data.plan"}},
}


def gitlab_merge_request(action: str = "open", number: int = 7, *, time: str = TIME, **fields: Any) -> Json:
    return {
        "object_kind": "merge_request",
        "user": {"username": "ada"},
        "project": {"id": 3, "path_with_namespace": "My-Group/tools/web"},
        "object_attributes": {
            "id": 9000 + number,
            "iid": number,
            "action": action,
            "state": {"close": "closed", "merge": "merged"}.get(action, "opened"),
            "source_branch": "search",
            "target_branch": "main",
            "last_commit": {"id": "abc123"},
            "updated_at": time,
            **fields,
        },
    }


def bitbucket_pull_request(state: str = "OPEN", number: int = 7, *, time: str = TIME) -> Json:
    return {
        "actor": {"nickname": "ada"},
        "repository": {"uuid": "{1}", "full_name": REPOSITORY},
        "pullrequest": {
            "id": number,
            "state": state,
            "source": {"branch": {"name": "search"}, "commit": {"hash": "abc123"}},
            "destination": {"branch": {"name": "main"}},
            "updated_on": time,
        },
    }


def gitea_pull_request(action: str = "opened", number: int = 7, *, time: str = TIME, **fields: Any) -> Json:
    return github.pull_request(action, number, updated_at=time, **fields) | {"review": None}


class Typical(NamedTuple):
    payload: Json
    event_header: str | None = None


_JOB = {"kind": "job.done", "id": 17, "service": "eu/billing", "at": TIME}
_JOB["job"] = {"id": 99, "status": "ok", "tags": ["a", "b"]}

TYPICAL = {
    "github": Typical(github.pull_request("labeled", 7, label="preview", updated_at=TIME), "pull_request"),
    "gitlab": Typical(gitlab_merge_request()),
    "bitbucket": Typical(bitbucket_pull_request(), "pullrequest:created"),
    "gitea": Typical(gitea_pull_request(), "pull_request"),
    "jira": Typical(
        {
            "webhookEvent": "jira:issue_updated",
            "timestamp": int(MOMENT.timestamp()) * 1000,
            "user": {"accountId": "u1"},
            "issue": {
                "id": "10001",
                "key": "OPS-7",
                "fields": {
                    "project": {"key": "OPS"},
                    "issuetype": {"name": "Bug"},
                    "status": {"name": "In Review", "statusCategory": {"key": "indeterminate"}},
                    "resolution": None,
                    "description": "The search box is missing.",
                },
            },
            "changelog": {
                "items": [
                    {"field": "status", "fromString": "Open", "toString": "In Review"},
                    {"field": "labels", "fromString": "old", "toString": "old urgent web"},
                ]
            },
        }
    ),
    "slack": Typical(
        {
            "type": "event_callback",
            "token": "a verification token",
            "team_id": "T1",
            "event_id": "Ev1",
            "event": {
                "type": "message",
                "channel": "C1",
                "user": "U1",
                "text": "ship it",
                "thread_ts": "1772600000.000100",
                "ts": "1772600767.000000",
                "event_ts": "1772600767.000000",
            },
        }
    ),
    "stripe": Typical(
        {
            "id": "evt_1",
            "object": "event",
            "type": "payment_intent.succeeded",
            "created": int(MOMENT.timestamp()),
            "livemode": False,
            "data": {
                "object": {
                    "id": "pi_1",
                    "object": "payment_intent",
                    "status": "succeeded",
                    "client_secret": "s",
                }
            },
        }
    ),
    "dbt_cloud": Typical(
        {
            "accountId": 1,
            "eventId": "wev_1",
            "eventType": "job.run.completed",
            "timestamp": "2026-03-04T05:06:07.000000123Z",
            "data": {"jobId": "12", "jobName": "Nightly", "runId": "345", "runStatus": "Errored"},
        }
    ),
    "standard_webhooks": Typical(
        {"type": "user.created", "timestamp": TIME, "data": {"id": "u1", "plan": "pro"}}
    ),
    "hmac_json": Typical(_JOB),
    "token_header": Typical(_JOB),
}


def secret_of(source_type: str) -> str:
    return SIGNING_SECRET if source_type == "standard_webhooks" else github.SECRET


def make_webhook(source_type: str, secret: str | None = None, **extra: Any) -> Webhook:
    """Return a webhook that is named after its source."""
    from airflow_webhooks.core.connections.loading import build_webhook

    return build_webhook(source_type, secret or secret_of(source_type), EXTRAS.get(source_type, {}) | extra)


def read(
    webhook: Webhook | str,
    payload: Json | bytes,
    event: str | None = None,
    *,
    delivery_id: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Delivery:
    """Sign, verify and read a delivery."""
    from airflow_webhooks.core.connections.webhook import read_delivery
    from airflow_webhooks.core.deliveries.delivery import Delivery

    webhook = make_webhook(webhook) if isinstance(webhook, str) else webhook
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    request = webhook.signed_request(body, event=event, delivery_id=delivery_id, headers=headers)
    webhook.verify(request)
    delivery = read_delivery(webhook, request, datetime.now(UTC))
    assert isinstance(delivery, Delivery)
    return delivery

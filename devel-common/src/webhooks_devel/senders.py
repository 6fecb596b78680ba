"""One typical delivery for each source, and a way to read any payload as the endpoint would."""

from __future__ import annotations

import base64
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
TOPIC_ARN = "arn:aws:sns:eu-west-1:123456789012:uploads"
SERVICE_ACCOUNT = "pusher@example.iam.gserviceaccount.com"
AUDIENCE = "https://hooks.example.com/webhooks/pubsub"
EXTRAS: dict[str, Json] = {
    "sns": {"topic_arns": TOPIC_ARN},
    "pubsub": {"service_account": SERVICE_ACCOUNT, "audience": AUDIENCE},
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


def s3_record(
    key: str = "in/a+b.csv", name: str = "ObjectCreated:Put", sequencer: str = "0A", time: str = TIME
) -> Json:
    about = {"bucket": {"name": "lake"}, "object": {"key": key, "size": 12, "sequencer": sequencer}}
    return {"eventName": name, "eventTime": time, "s3": about}


def sns_message(message: str | Json, **fields: Any) -> Json:
    text = message if isinstance(message, str) else json.dumps(message)
    return {
        "Type": "Notification",
        "MessageId": "m1",
        "TopicArn": TOPIC_ARN,
        "Message": text,
        "Timestamp": TIME,
    } | fields


def storage_message(event: str = "OBJECT_FINALIZE", generation: int = 5, **more: str) -> Json:
    about = {"bucketId": "lake", "objectId": "in/a b.csv", "objectGeneration": str(generation)}
    message = {
        "messageId": f"{event}-{generation}",
        "attributes": {"eventType": event, "eventTime": TIME, **about, **more},
        "data": base64.b64encode(b'{"size": "12"}').decode(),
    }
    return {"subscription": "projects/p/subscriptions/to-airflow", "message": message}


def blob_event(name: str = "in/a b.csv", account: str = "acme", **data: Any) -> Json:
    return {
        "id": "e1",
        "topic": f"/subscriptions/1/resourceGroups/g/providers/Microsoft.Storage/storageAccounts/{account}",
        "subject": f"/blobServices/default/containers/lake/blobs/{name}",
        "eventType": "Microsoft.Storage.BlobCreated",
        "eventTime": "2026-03-04T05:06:07.0000000Z",
        "data": {"api": "PutBlob", "contentLength": 12, "sequencer": "0A", **data},
    }


def alert(fingerprint: str = "f1", status: str = "firing", **fields: Any) -> Json:
    labels = {"alertname": "DiskFull", "severity": "page", "host": "db1"}
    times = {"startsAt": TIME, "endsAt": "0001-01-01T00:00:00Z"}
    return {"status": status, "fingerprint": fingerprint, "labels": labels, **times, **fields}


def _data_center_ref(branch: str) -> Json:
    repository = {"id": 1, "slug": "web", "project": {"key": "MY-ORG"}}
    return {"displayId": branch, "latestCommit": "abc123", "repository": repository}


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
    "bitbucket_server": Typical(
        {
            "eventKey": "pr:opened",
            "date": "2026-03-04T06:06:07+0100",
            "actor": {"name": "ada", "type": "NORMAL"},
            "pullRequest": {
                "id": 7,
                "state": "OPEN",
                "fromRef": _data_center_ref("search"),
                "toRef": _data_center_ref("main"),
            },
        }
    ),
    "sns": Typical(sns_message({"Records": [s3_record()]})),
    "s3": Typical({"Records": [s3_record("in%2Fa+b.csv", "s3:ObjectCreated:Put")]}),
    "pubsub": Typical(storage_message()),
    "event_grid": Typical(blob_event()),
    "cloudevents": Typical(
        {
            "specversion": "1.0",
            "id": "e1",
            "source": "/shop",
            "type": "order.paid",
            "subject": "o7",
            "time": TIME,
        }
    ),
    "fivetran": Typical(
        {
            "event": "sync_end",
            "created": TIME,
            "connector_id": "crm",
            "sync_id": "s1",
            "data": {"status": "SUCCESSFUL"},
        }
    ),
    "airbyte": Typical(
        {
            "text": "Done",
            "data": {"connection": {"id": "c1"}, "jobId": 9, "success": False, "finishedAt": TIME},
        }
    ),
    "databricks": Typical(
        {"event_type": "jobs.on_success", "workspace_id": 1, "job": {"job_id": 12}, "run": {"run_id": 345}}
    ),
    "alertmanager": Typical({"receiver": "airflow", "status": "firing", "alerts": [alert()]}),
    "grafana": Typical({"orgId": 1, "status": "firing", "alerts": [alert()]}),
    "pagerduty": Typical(
        {
            "event": {
                "id": "e1",
                "event_type": "incident.triggered",
                "occurred_at": TIME,
                "data": {"id": "Q1", "urgency": "high", "service": {"id": "P1"}},
            }
        }
    ),
    "linear": Typical(
        {
            "type": "Issue",
            "action": "update",
            "createdAt": TIME,
            "webhookTimestamp": 1,
            "updatedFrom": {"stateId": "s0"},
            "data": {"id": "i1", "identifier": "ENG-7", "team": {"key": "ENG"}, "state": {"name": "Done"}},
        }
    ),
    "shopify": Typical(
        {"id": 7, "updated_at": TIME, "cancelled_at": None, "tags": "gift, rush"}, "orders/paid"
    ),
    "hmac_json": Typical(_JOB),
    "token_header": Typical(_JOB),
}


WITH_SECRET = [source for source in TYPICAL if source not in ("sns", "pubsub")]


def secret_of(source_type: str) -> str:
    return SIGNING_SECRET if source_type == "standard_webhooks" else github.SECRET


def make_webhook(source_type: str, secret: str | None = None, **extra: Any) -> Webhook:
    """Return a webhook that is named after its source."""
    from airflow_webhooks.core.connections.loading import build_webhook

    return build_webhook(source_type, secret or secret_of(source_type), EXTRAS.get(source_type, {}) | extra)


def read_all(
    webhook: Webhook | str,
    payload: Json | list[Json] | bytes,
    event: str | None = None,
    *,
    delivery_id: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> list[Delivery]:
    """Sign and verify a request, if that takes only a secret, and read its deliveries."""
    from airflow_webhooks.core.connections.webhook import read_delivery
    from airflow_webhooks.core.sources.base import Handshake

    webhook = make_webhook(webhook) if isinstance(webhook, str) else webhook
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    request = webhook.signed_request(body, event=event, delivery_id=delivery_id, headers=headers)
    if webhook.secrets:
        webhook.verify(request)
    found = read_delivery(webhook, request, datetime.now(UTC))
    return [] if isinstance(found, Handshake) else found if isinstance(found, list) else [found]


def read(webhook: Webhook | str, payload: Json | bytes, event: str | None = None, **options: Any) -> Delivery:
    [delivery] = read_all(webhook, payload, event, **options)
    return delivery

"""S3's events, as MinIO and EventBridge post them. ``sns`` reads them with this too."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote_plus

from airflow_webhooks.core.sources import object_stores
from airflow_webhooks.core.sources.base import SENDERS_TEST, Field, Fields, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import kind, list_at, text_at, time_at
from airflow_webhooks.core.sources.known import Known, words
from airflow_webhooks.core.sources.payloads import MAX_EVENTS, Payload, events_from
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.sources.signatures import Password

# S3 can tell of one change twice, in two messages. MinIO's sequencer has the nanosecond.
_RECORD_ID = Fields(
    *("s3.bucket.name", "s3.object.key", "eventName", "eventTime"),
    optional=("s3.object.sequencer", "s3.object.versionId"),
)
# EventBridge's words, and those of S3's own notifications.
_EVENTS = {
    "Object Deleted": "ObjectRemoved",
    "Object Tags Added": "ObjectTagging:Put",
    "Object Tags Deleted": "ObjectTagging:Delete",
    "Object ACL Updated": "ObjectAcl:Put",
    "Object Restore Initiated": "ObjectRestore:Post",
    "Object Restore Completed": "ObjectRestore:Completed",
    "Object Restore Expired": "ObjectRestore:Delete",
    "Object Storage Class Changed": "LifecycleTransition",
    "Object Access Tier Changed": "IntelligentTiering",
}
_ACTIONS = {
    "PutObject": "Put",
    "POST Object": "Post",
    "CopyObject": "Copy",
    "CompleteMultipartUpload": "CompleteMultipartUpload",
    "Permanently Deleted": "Delete",
    "Delete Marker Created": "DeleteMarkerCreated",
}
# MinIO reports these as creations, so tagging a file would load it again.
_NO_CREATIONS = {
    "ObjectCreated:PutTagging": "ObjectTagging:Put",
    "ObjectCreated:DeleteTagging": "ObjectTagging:Delete",
    "ObjectCreated:PutRetention": "ObjectRetention:Put",
    "ObjectCreated:PutLegalHold": "ObjectLegalHold:Put",
}
_REMOVALS = ("ObjectRemoved:Delete", "LifecycleExpiration:Delete")
KINDS = {
    "ObjectCreated": words("Put Post Copy CompleteMultipartUpload"),
    **dict.fromkeys(words("ObjectRemoved LifecycleExpiration ObjectRestore ObjectTagging ObjectAcl")),
    **dict.fromkeys(words("ObjectRetention ObjectLegalHold ObjectAccessed ObjectTransition Replication")),
    **dict.fromkeys(words("LifecycleTransition IntelligentTiering ReducedRedundancyLostObject")),
}


def events_in(document: Any) -> list[Payload] | Handshake | None:
    """Return None if it is nothing that S3 sends."""
    if text_at(document, "Event") == "s3:TestEvent":
        return SENDERS_TEST
    if text_at(document, "source") == "aws.s3" and text_at(document, "detail.bucket.name"):
        return [document]
    records = list_at(document, "Records")
    is_of_s3 = records and all(text_at(record, "s3.bucket.name") for record in records[:MAX_EVENTS])
    return events_from(records) if is_of_s3 else None


class S3(Source):
    signature = Password()
    event_at = Field("eventName", "detail-type")
    delivery_id_at = _RECORD_ID
    attribute_names = object_stores.ATTRIBUTES | {"action", "version"}
    known = Known(
        values=object_stores.VALUES,
        events={event: {"action": actions} for event, actions in KINDS.items()},
        kinds=KINDS,
        path_lengths=object_stores.PATH_LENGTHS,
    )
    summary_fields = (
        *("eventName", "eventTime", "s3.bucket.name", "s3.object"),
        *("id", "detail-type", "time", "detail.bucket", "detail.object"),
    )

    def unpack(self, request: Request) -> list[Payload] | Handshake:
        if (events := events_in(self.parse(request))) is None:
            raise MalformedError(
                "The body is no S3 event: it has neither Records nor the source aws.s3. "
                "In EventBridge, send the matched event without an input transformer."
            )
        return events

    def pack(self, payload: Payload) -> Payload:
        return {"Records": [payload]} if text_at(payload, "s3.bucket.name") else payload

    def delivery_id(self, request: Request, payload: Payload) -> str | None:
        return _RECORD_ID.read(request, payload) if "s3" in payload else text_at(payload, "id")

    def spell_event(self, event: str) -> str:
        return _EVENTS.get(event, event).removeprefix("s3:").replace(" ", "").partition(":")[0] or event

    def describe(self, event: str, payload: Payload) -> Description:
        is_record = "s3" in payload
        about = payload.get("s3" if is_record else "detail")
        name = event.removeprefix("s3:") if is_record else _name_from_event_bridge(event, about)
        thing, _, action = _NO_CREATIONS.get(name, name).partition(":")
        key, version = text_at(about, "object.key"), text_at(about, "object.versionId", "object.version-id")
        sequence = object_stores.from_hex(text_at(about, "object.sequencer"))
        return object_stores.describe_object(
            kind(thing or event, action),
            text_at(about, "bucket.name"),
            unquote_plus(key) if key and is_record else key,  # EventBridge does not encode names.
            size=text_at(about, "object.size"),
            occurred_at=time_at(payload, "eventTime", "time"),
            sequence=object_stores.AFTER_ITS_VERSION if version and name in _REMOVALS else sequence,
            action=action or None,
            version=version,
        )


def _name_from_event_bridge(detail_type: str, detail: Any) -> str:
    name = _EVENTS.get(detail_type) or detail_type.replace(" ", "")
    if name not in ("ObjectCreated", "ObjectRemoved"):
        return name
    if text_at(detail, "reason") == "Lifecycle Expiration":
        name = "LifecycleExpiration"
    return f"{name}:{_ACTIONS.get(text_at(detail, 'deletion-type', 'reason') or '', '')}"

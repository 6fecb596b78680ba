"""Linear's data change events."""

from __future__ import annotations

import re
import time

import msgspec

from airflow_webhooks.core.sources.base import Field, Header, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import (
    attributes,
    key_from,
    kind,
    text_at,
    texts_at,
    time_at,
    value_at,
)
from airflow_webhooks.core.sources.payloads import Payload, parse_json
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import BodySignature, require_fresh

_RETRY_SECONDS = 8 * 3600
"""A retry can keep the time of the first try, and the last retry comes after some seven hours."""
_SENT_AT = "webhookTimestamp"
_SENT_AT_IN_BODY = re.compile(rb'("webhookTimestamp"\s*:\s*)[0-9]+')


class _Stamp(msgspec.Struct, rename="camel"):
    webhook_timestamp: int | None = None


class _Signature(BodySignature):
    def verify(self, request: Request, secret: str) -> None:
        super().verify(request, secret)
        try:
            milliseconds = msgspec.json.decode(request.body, type=_Stamp).webhook_timestamp
        except (ValueError, RecursionError):
            # The body is signed, so parse it as usual, which mends it or says what is wrong.
            milliseconds = parse_json(request.document).get(_SENT_AT)
        if milliseconds is not None:
            require_fresh(str(milliseconds)[:-3], max_age=_RETRY_SECONDS)


class Linear(Source):
    signature = _Signature("Linear-Signature")
    event_at = Field("type")
    delivery_id_at = Header("Linear-Delivery")
    attribute_names = frozenset(
        {"action", "team", "issue", "issue_id", "state", "state_type", "labels", "changed", "actor"}
    )
    summary_fields = (
        *("type", "action", "createdAt", "url", "actor.id"),
        *(f"data.{name}" for name in ("id", "identifier", "title", "state.name", "issueId")),
    )
    success_status = 200

    def as_sent_now(self, body: bytes) -> bytes:
        return _SENT_AT_IN_BODY.sub(rb"\g<1>%d" % (time.time() * 1000), body)

    def unpack(self, request: Request) -> list[Payload]:
        # Without the time of sending, a retry has the same content as its first copy.
        return [{name: value for name, value in self.parse(request).items() if name != _SENT_AT}]

    def describe(self, event: str, payload: Payload) -> Description:
        data = value_at(payload, "issueData") or value_at(payload, "data")
        is_issue = event == "Issue" or "issueData" in payload
        issue = data if is_issue else value_at(data, "issue")
        issue_id = text_at(issue, "id") or text_at(data, "issueId")
        action, team = text_at(payload, "action"), text_at(issue, "team.key") or text_at(data, "team.key")
        before = value_at(payload, "updatedFrom")
        changed = list(before) if isinstance(before, dict) else []
        state = text_at(issue, "state.name")
        return Description(
            event=event,
            attributes=attributes(
                action=action,
                team=team,
                issue=text_at(issue, "identifier"),
                issue_id=issue_id,
                state=state,
                state_type=text_at(issue, "state.type"),
                labels=texts_at(issue, "labels.*.name"),
                changed=changed,
                actor=text_at(payload, "actor.id"),
            ),
            path=team or "*",
            kinds=(kind(event, action, state if "stateId" in changed else None),),
            correlation_key=key_from(issue_id or text_at(data, "id")),
            occurred_at=time_at(payload, "createdAt"),
            has_exact_time=True,
        )

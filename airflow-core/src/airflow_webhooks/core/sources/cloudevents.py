"""CloudEvents over HTTP, in the binary, structured and batched modes."""

from __future__ import annotations

import base64
import re
from urllib.parse import unquote

from airflow_webhooks.core.sources.base import Field, Fields, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_within, text_at, time_at
from airflow_webhooks.core.sources.payloads import Payload, events_from, parse_events, parse_inner, safe_text
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.sources.signatures import Password

_REQUIRED = ("specversion", "id", "source", "type")
_HEADER = re.compile("ce-([a-z0-9]+)")


class UnknownFormatError(MalformedError):
    status = 415


def _from_binary(request: Request, media_type: str) -> Payload:
    event: Payload = {
        found[1]: _header_value(value)
        for name, value in request.headers.items()
        if (found := _HEADER.fullmatch(name))
    }
    if content_type := request.header("Content-Type"):
        event["datacontenttype"] = safe_text(content_type)
    if not request.body:
        return event
    try:
        text = request.body.decode()
    except UnicodeDecodeError:
        return event | {"data_base64": base64.b64encode(request.body).decode()}
    is_json = not media_type or media_type.endswith(("/json", "+json"))
    return event | {"data": parse_inner(request.body) if is_json else safe_text(text)}


def _header_value(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = re.sub(r"\\(.)", r"\1", value[1:-1])
    return safe_text(unquote(value))


class CloudEvents(Source):
    signature = Password(in_url=("access_token", "token"))
    event_at = Field("type")
    delivery_id_at = Fields("source", "id")
    attribute_names = frozenset({"source", "subject"})
    consents_to_origins = True

    def unpack(self, request: Request) -> list[Payload]:
        media_type = (request.header("Content-Type") or "").partition(";")[0].strip().lower()
        is_labelled = media_type.startswith("application/cloudevents")
        if is_labelled and media_type.partition("+")[2] not in ("json", ""):
            raise UnknownFormatError("Of the formats of CloudEvents, only JSON is taken.")
        if not is_labelled and request.header("ce-specversion", "ce-id", "ce-type"):
            events = [_from_binary(request, media_type)]
        else:
            events = events_from(parse_events(request.document))
        for number, event in enumerate(events, 1):
            if missing := [name for name in _REQUIRED if not text_at(event, name)]:
                raise MalformedError(
                    f"A CloudEvent lacks a required attribute: {missing[0]}, in event {number}."
                )
        return events

    def describe(self, event: str, payload: Payload) -> Description:
        source, subject = text_at(payload, "source"), text_at(payload, "subject")
        return Description(
            event=event,
            attributes=attributes(source=source, subject=subject),
            kinds=((event,),),
            correlation_key=key_within(source, subject),
            occurred_at=time_at(payload, "time"),
            has_exact_time=True,
        )

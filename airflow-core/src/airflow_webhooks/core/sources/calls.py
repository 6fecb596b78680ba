"""Reading the body of a call to a callback's URL. Services send whatever they like there."""

from __future__ import annotations

import base64
import contextlib
import json
from collections import defaultdict
from typing import Any

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from airflow_webhooks.core.sources.fields import shorten
from airflow_webhooks.core.sources.payloads import (
    MAX_FORM_FIELDS,
    json_or_text,
    parse_events,
    parse_form,
    parse_json,
    safe_text,
)
from airflow_webhooks.core.sources.request import MalformedError

_MULTIPART = "multipart/form-data"


def parse_call(body: bytes, content_type: str) -> Any:
    """Return its JSON, a form's fields or its text, and None if it is empty. Raises ``MalformedError``."""
    media_type = content_type.partition(";")[0].strip().lower()
    if not body or body.isspace():
        return None
    if media_type == _MULTIPART:
        return _parse_multipart(body, content_type)
    # Clients label JSON as a form or as text unless told otherwise, so JSON is tried first.
    parsed = json_or_text(body)
    if isinstance(parsed, dict | list):
        return parsed
    if media_type.endswith(("/json", "+json")):
        # If what starts like an object or an array was not parsed, it is broken or past a limit. Parsing it
        # again raises the cause.
        return parse_events(body) if body.lstrip()[:1] in b"{[" else parsed
    if media_type == "application/x-www-form-urlencoded":
        with contextlib.suppress(MalformedError):
            return parse_form(body)
    try:
        return safe_text(body.decode())
    except UnicodeDecodeError:
        return {"data_base64": base64.b64encode(body).decode()}


def _parse_multipart(body: bytes, content_type: str) -> Any:
    parts: list[Field | File] = []
    ends: list[bool] = []

    def keep(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > MAX_FORM_FIELDS:
            raise ValueError

    with contextlib.suppress(ValueError):
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        FormParser(_MULTIPART, keep, keep, lambda: ends.append(True), boundary, config=in_memory).write(body)
    if not ends:
        raise MalformedError(
            f"The multipart form is broken, cut short, or has over {MAX_FORM_FIELDS:,} fields."
        )
    fields = defaultdict(list)
    for part in parts:
        fields[(part.field_name or b"").decode(errors="replace")].append(_as_text(_content(part)))
    # As JSON, to be made safe like any payload.
    return parse_json(
        json.dumps({name: held if held[1:] else held[0] for name, held in fields.items()}).encode()
    )


def _content(part: Field | File) -> bytes:
    if isinstance(part, Field):
        return part.value or b""
    part.file_object.seek(0)
    return part.file_object.read()


def _as_text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return base64.b64encode(content).decode()


def summarize_call(payload: Any) -> Any:
    """Keep the top level, without objects and lists."""
    if isinstance(payload, dict):
        flat = ((name, held) for name, held in payload.items() if not isinstance(held, dict | list))
        return shorten({shorten(name): held for name, held in flat})
    if isinstance(payload, list):
        return shorten([held for held in payload if not isinstance(held, dict | list)])
    return shorten(payload)

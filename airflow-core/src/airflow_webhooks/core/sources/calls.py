"""Reading the body of a call to a callback's URL. Services send whatever they like there."""

from __future__ import annotations

import base64
import contextlib
import email.policy
from email.parser import BytesParser
from typing import Any
from urllib.parse import urlencode

from airflow_webhooks.core.sources.fields import shorten
from airflow_webhooks.core.sources.payloads import (
    MAX_FORM_FIELDS,
    parse_events,
    parse_form,
    parse_inner,
    safe_text,
)
from airflow_webhooks.core.sources.request import MalformedError


def parse_call(body: bytes, content_type: str) -> Any:
    """Return its JSON, a form's fields or its text, and None if it is empty. Raises ``MalformedError``."""
    media_type = content_type.partition(";")[0].strip().lower()
    if not body or body.isspace():
        return None
    if media_type == "multipart/form-data":
        return _parse_multipart(body, content_type)
    # Clients label JSON as a form or as text unless told otherwise, so JSON is tried first.
    parsed = parse_inner(body)
    if isinstance(parsed, dict | list):
        return parsed
    if media_type.endswith(("/json", "+json")):
        # An object or an array that was not read is broken or past a limit, and this raises the cause.
        return parse_events(body) if body.lstrip()[:1] in b"{[" else parsed
    if media_type == "application/x-www-form-urlencoded":
        with contextlib.suppress(MalformedError):
            return parse_form(body)
    try:
        return safe_text(body.decode())
    except UnicodeDecodeError:
        return {"data_base64": base64.b64encode(body).decode()}


def _parse_multipart(body: bytes, content_type: str) -> Any:
    if body.lower().count(b"content-disposition:") > MAX_FORM_FIELDS:
        raise MalformedError(f"A form has at most {MAX_FORM_FIELDS:,} fields.")
    head = f"Content-Type: {content_type}\r\n\r\n".encode()
    form: Any = BytesParser(policy=email.policy.HTTP).parsebytes(head + body)
    if not form.is_multipart():
        raise MalformedError("The form does not have the boundary that Content-Type names.")
    fields = [
        (safe_text(str(name)), _as_text(part.get_payload(decode=True) or b""))
        for part in form.iter_parts()
        if (name := part.get_param("name", header="content-disposition"))
    ]
    return parse_form(urlencode(fields).encode()) if fields else {}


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

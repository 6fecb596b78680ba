"""
From a body's bytes to a payload that every database and each of Airflow's serializers can carry.

This is the one place where payloads are made safe. Everything after it may assume that they are.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import re
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from airflow_webhooks.core.sources.request import MalformedError

Payload = dict[str, Any]

MAX_DEPTH = 40
KEPT_DEPTH = 28
"""Deeper levels become JSON text. MariaDB stores 31 levels, and an event or an XCom adds some of its own."""
MAX_FORM_FIELDS = 1000
MAX_EVENTS = 5000
MAX_CONTAINERS = 1_000_000
"""The most objects and lists in a body. Each takes some 70 bytes, and parsing blocks all other threads."""

# Airflow's serializer refuses the first two, and reads a dict with "__var" and "__type" as an object.
_RESERVED_KEYS = frozenset({"__classname__", "__id__", "__var"})
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_INTEGERS = range(-(2**63), 2**64)  # What MessagePack carries to a task, and MySQL keeps exactly.

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_CONTAINERS = frozenset({dict, list})
_NEITHER_QUOTE_NOR_OPENING = bytes(set(range(256)) - set(b'"{['))
_SLICE_BYTES = 256 * 1024


def safe_text(text: str) -> str:
    """Replace NUL and halves of surrogate pairs with U+FFFD."""
    return _UNSTORABLE.sub("\ufffd", text)


class TooLargeError(MalformedError):
    status = 413


def _parse(document: bytes) -> Any:
    if not document or document.isspace():
        raise MalformedError("The body is empty. Send a JSON object.")
    _refuse_too_many_containers(document)
    payload = _parse_clean(document)
    return _parse_and_mend(document) if payload is None else payload


def _refuse_too_many_containers(document: bytes) -> None:
    """Count the opening brackets that are in no string, without parsing."""
    if len(document) <= MAX_CONTAINERS or document.count(b"{") + document.count(b"[") <= MAX_CONTAINERS:
        return
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = quotes = 0
    for start in range(0, len(unescaped), _SLICE_BYTES):
        marks = unescaped[start : start + _SLICE_BYTES].translate(None, _NEITHER_QUOTE_NOR_OPENING)
        between_quotes = marks.split(b'"')
        count += sum(map(len, between_quotes[quotes % 2 :: 2]))
        quotes += len(between_quotes) - 1
    if count > MAX_CONTAINERS:
        raise TooLargeError(
            f"A body holds at most {MAX_CONTAINERS:,} JSON objects and lists. Send less in one request."
        )


def parse_json(document: bytes) -> Payload:
    if not isinstance(payload := _parse(document), dict):
        raise MalformedError("The body is JSON, but not an object. Send one event as a JSON object.")
    return payload


def parse_events(document: bytes) -> Payload | list[Payload]:
    """Read one event, or an array of them."""
    parsed = _parse(document)
    return parsed if isinstance(parsed, dict) else events_from(parsed)


def events_from(value: Any) -> list[Payload]:
    events = value if isinstance(value, list) else [value]
    if len(events) > MAX_EVENTS:
        raise TooLargeError(f"A request holds at most {MAX_EVENTS:,} events. Send smaller batches.")
    if not all(isinstance(event, dict) for event in events):
        raise MalformedError("An event is JSON, but not an object. Send each event as a JSON object.")
    return events


def parse_inner(message: bytes) -> Any:
    """Read what an envelope carries, to be a field of a payload."""
    # Refuse an oversized message here. ``json_or_text`` would accept it as text, and it would then silently
    # match no filter or condition on its fields.
    _refuse_too_many_containers(b"[%s]" % message)
    return json_or_text(message)


def json_or_text(message: bytes) -> Any:
    """Return the message's JSON, or else its text, or else None."""
    with contextlib.suppress(MalformedError):
        # Wrap the message in an array, so that it is nested as deep as it will be in the payload.
        if len(parsed := _parse(b"[%s]" % message.removeprefix(codecs.BOM_UTF8))) == 1:
            return parsed[0]
    try:
        return safe_text(message.decode()) or None
    except UnicodeDecodeError:
        return None


def parse_form(body: bytes) -> Payload:
    """Read a flat form, such as a Slack command."""
    try:
        fields = parse_qsl(body.decode(), True, True, errors="strict", max_num_fields=MAX_FORM_FIELDS)
    except ValueError:
        raise MalformedError(
            f"The body is neither JSON nor a UTF-8 form of at most {MAX_FORM_FIELDS:,} fields."
        ) from None
    values: dict[str, list[str]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return _mend({name: held if held[1:] else held[0] for name, held in values.items()}, 0)


def _integer(text: str) -> int | str:
    return int(text) if len(text) <= 20 and int(text) in _INTEGERS else text


def _float(text: str) -> float | str:
    # PostgreSQL hands 1e30 back as an integer of 31 digits.
    return number if abs(number := float(text)) < 2**63 else text


_decode = msgspec.json.Decoder(float_hook=_float).decode


def _parse_clean(document: bytes) -> Any:
    """Parse without rebuilding anything in Python, or return None if something may need mending."""
    if (b"\\" in document and b"\\u0000" in document) or b"0" * 19 in document.translate(_DIGITS_AS_ZERO):
        return None
    try:
        parsed = _decode(document)
    except (ValueError, RecursionError):  # Also a BOM, NaN and lone surrogates, which ``json`` reads.
        return None
    return parsed if _has_clean_structure(parsed) else None


def _has_clean_structure(parsed: Any) -> bool:
    level: list[Any] = [[parsed]]
    for _ in range(KEPT_DEPTH + 1):
        level = [
            item
            for held in level
            for item in (held.values() if isinstance(held, dict) else held)
            if type(item) in _CONTAINERS
        ]
        if not level:
            return True
        if any(isinstance(held, dict) and not held.keys().isdisjoint(_RESERVED_KEYS) for held in level):
            return False
    return False


def _parse_and_mend(document: bytes) -> Any:
    try:
        parsed = json.loads(document, parse_int=_integer, parse_float=_float, parse_constant=str)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        raise MalformedError(f"The body is not valid JSON. {error}.") from None
    except UnicodeDecodeError as error:
        raise MalformedError(f"The body is not valid UTF-8, at byte {error.start}.") from None
    return _mend(parsed, 0)


def _mend(value: Any, levels_above: int) -> Any:
    if isinstance(value, str):
        return safe_text(value)
    if not isinstance(value, dict | list):
        return value
    if levels_above == MAX_DEPTH:
        raise _too_deep()
    mended = _mend_items(value, levels_above + 1)
    return json.dumps(mended, ensure_ascii=False) if levels_above == KEPT_DEPTH else mended


def _mend_items(value: Payload | list[Any], level: int) -> Payload | list[Any]:
    if isinstance(value, list):
        return [_mend(item, level) for item in value]
    mended: Payload = {}
    for key, item in value.items():
        name = f"{key}_" if key in _RESERVED_KEYS else safe_text(key)
        while name != key and (name in value or name in mended):
            name += f"_{len(mended)}"
        mended[name] = _mend(item, level)
    return mended


def _too_deep() -> MalformedError:
    return MalformedError(f"The JSON nests more than {MAX_DEPTH} levels deep.")

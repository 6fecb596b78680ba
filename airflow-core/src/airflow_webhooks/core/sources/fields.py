"""
Reading a payload by dotted paths, such as ``pull_request.head.sha``.

Senders leave fields out, set them to null and change their types, so what does not fit reads as absent.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Any

from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.shared.digests import DIGEST_LENGTH, digest
from airflow_webhooks.shared.keys import CorrelationKey, Key
from airflow_webhooks.shared.limits import TEXT_LENGTH
from airflow_webhooks.shared.paths import compile_path, nodes_at
from airflow_webhooks.shared.predicates import as_text

MASK = "***"
SUMMARY_TEXT_LENGTH = 1024
SUMMARY_ITEMS = 100

_INDEX = re.compile(r"[0-9]{1,9}")
_EPOCH = re.compile(r"[0-9]{9,}(\.[0-9]+)?")
_LEAST_MILLISECONDS = 1e11  # As seconds, this is the year 5138.


def is_json_path(path: str) -> bool:
    """Tell a JSONPath from a dotted path. ``$`` alone will not do, as a field can be named ``$type``."""
    return path.startswith(("$.", "$["))


def keys_of(path: str) -> list[str]:
    """Return the names that a path starts with, up to any index or wildcard."""
    if not is_json_path(path):
        return path.split(".")
    selectors = (segment.selectors[0] for segment in compile_path(path).segments)
    return list(takewhile(bool, (getattr(selector, "name", "") for selector in selectors))) or [""]


def value_at(payload: Any, path: str) -> Any:
    """Return the value at a path, or None. A number picks an item of a list."""
    if is_json_path(path):
        return next((node.value for node in nodes_at(payload, path)), None)
    for key in path.split("."):
        if isinstance(payload, dict):
            payload = payload.get(key)
        elif isinstance(payload, list) and _INDEX.fullmatch(key) and int(key) < len(payload):
            payload = payload[int(key)]
        else:
            return None
    return payload


def list_at(payload: Any, path: str) -> list[Any]:
    return items if isinstance(items := value_at(payload, path), list) else []


def _spell(value: Any) -> str | None:
    return as_text(value) or None if isinstance(value, str | int | float) else None


def text_at(payload: Any, *paths: str) -> str | None:
    """Return the first of these fields that holds text, a number or a boolean, as ``match`` spells it."""
    for path in paths:
        if text := _spell(value_at(payload, path)):
            return text
    return None


def _values_at(payload: Any, path: str) -> list[Any]:
    if is_json_path(path):
        return [node.value for node in nodes_at(payload, path)]
    before, star, after = f".{path}.".partition(".*.")
    if not star:
        return [value_at(payload, path)]
    items = list_at({"": payload}, before)  # So that a path can start at a list.
    return [value for item in items for value in _values_at(item, after[:-1])] if after else items


def texts_at(payload: Any, path: str) -> list[str]:
    """Return every value at a path, which may end at a list. ``*`` stands for each item of a list."""
    found = (value if isinstance(value, list) else [value] for value in _values_at(payload, path))
    return [text for values in found for text in map(_spell, values) if text]


def pairs_at(payload: Any, path: str) -> list[str]:
    """Return an object's fields as ``name=value``."""
    held = value_at(payload, path)
    return [f"{name}={_spell(value) or ''}" for name, value in held.items()] if isinstance(held, dict) else []


def time_at(payload: Any, *paths: str) -> datetime | None:
    """Read ISO 8601, GitLab's ``2016-08-12 15:26:29 UTC``, or seconds or milliseconds since 1970."""
    text = text_at(payload, *paths) or ""
    try:
        if _EPOCH.fullmatch(text):
            number = float(text)
            return datetime.fromtimestamp(number / 1000 if number >= _LEAST_MILLISECONDS else number, UTC)
        moment = datetime.fromisoformat(text.removesuffix(" UTC").replace(" +", "+").replace(" -", "-"))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError, OSError):
        return None


def mask(payload: Payload, paths: Iterable[str]) -> None:
    """Overwrite the fields at these paths, in which ``*`` stands for each item of a list."""
    for path in paths:
        parents, _, name = path.rpartition(".")
        for parent in _values_at(payload, parents) if parents else [payload]:
            if isinstance(parent, dict) and parent.get(name) not in (None, ""):
                parent[name] = MASK


def pick(payload: Payload, paths: Iterable[str]) -> Payload:
    """Copy these fields, shortened, to the same places in a new payload."""
    picked: Payload = {}
    for path in paths:
        *parents, name = keys_of(path)
        source: Any = payload
        for key in parents:
            source = source.get(key) if isinstance(source, dict) else None
        if isinstance(source, dict) and name in source:
            target = picked
            for key in parents:
                target = target.setdefault(key, {})
            target[name] = shorten(source[name])
    return picked


def shorten(value: Any) -> Any:
    if isinstance(value, str):
        return value[:SUMMARY_TEXT_LENGTH]
    if isinstance(value, list):
        return [shorten(item) for item in value[:SUMMARY_ITEMS]]
    if isinstance(value, dict):
        return {key: shorten(item) for key, item in islice(value.items(), SUMMARY_ITEMS)}
    return value


def attributes(**values: str | bool | list[str] | None) -> dict[str, str | list[str]]:
    """Leave out what is absent, and give one value as text and several as a list."""
    held: dict[str, str | list[str]] = {}
    for name, value in values.items():
        if isinstance(value, list):
            if distinct := list(dict.fromkeys(value)):
                held[name] = distinct if distinct[1:] else distinct[0]
        elif value is not None:
            held[name] = as_text(value)
    return held


def key_from(text: str | None) -> Key | None:
    return CorrelationKey(text) if text else None


def fitted(text: str, length: int) -> str:
    """End text that is too long with its digest, so that it still stands for one thing."""
    return text if len(text) <= length else f"{text[: length - DIGEST_LENGTH - 1]}~{digest(text)}"


def key_of_any_length(text: str | None) -> Key | None:
    """
    Make a key of a name that the sender's users choose, shortening the name if it is too long.

    Refusing a long name would lose the request's other events too.
    """
    return key_from(text and fitted(text, TEXT_LENGTH))


def key_within(scope: str | None, text: str | None) -> Key | None:
    """
    Make a key of a name that is unique only within a scope, such as a publisher or a workspace.

    The key still reads as the bare name. So a run's conf, or a record without the scope, matches by name.
    """
    key = key_of_any_length(text)
    return replace(key, stable=digest(scope, key.text)) if key and scope else key


def kind(*segments: str | None) -> tuple[str, ...]:
    """Join the segments of a kind that the payload has."""
    return tuple(filter(None, segments))

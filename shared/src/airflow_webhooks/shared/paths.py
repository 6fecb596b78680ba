"""Paths into a payload. Only a part of JSONPath (RFC 9535) is allowed, so no payload makes a path slow."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow_webhooks.shared.limits import TEXT_LENGTH

if TYPE_CHECKING:
    from jsonpath_rfc9535 import JSONPathNode, JSONPathQuery

_EXAMPLES = "$.pull_request.draft, $.commits[*].author.email or $.labels['app.kubernetes.io/name']"


def is_path(name: str) -> bool:
    return name.startswith("$")


@functools.lru_cache(maxsize=4096)
def compile_path(path: str) -> JSONPathQuery:
    """Raises ``ValueError``, which says how to mend it."""
    import jsonpath_rfc9535  # Slow to import, and most processes never need it.
    from jsonpath_rfc9535.segments import JSONPathChildSegment
    from jsonpath_rfc9535.selectors import IndexSelector, NameSelector, WildcardSelector

    if len(path) > TEXT_LENGTH:  # Following it takes a level of recursion for each step.
        raise ValueError(
            f"A path has at most {TEXT_LENGTH:,} characters, and {path[:60]}… has {len(path):,}."
        )
    try:
        query = jsonpath_rfc9535.compile(path)
    except jsonpath_rfc9535.JSONPathError as error:
        raise ValueError(f"{path!r} is no path: {error}. Write it like {_EXAMPLES}.") from None
    allowed = NameSelector | IndexSelector | WildcardSelector
    for segment in query.segments:
        if not isinstance(segment, JSONPathChildSegment) or not all(
            isinstance(selector, allowed) for selector in segment.selectors
        ):
            raise ValueError(
                f"The path {path!r} has '..', a filter or a slice. Use only names, indexes and *, as in "
                f"{_EXAMPLES}, and put the test in the value."
            )
    return query


def nodes_at(payload: Any, path: str) -> Iterator[JSONPathNode]:
    return iter(compile_path(path).finditer(payload))

"""Each sender's typical payload, with arbitrary JSON in the places that a source reads."""

from __future__ import annotations

import copy
import json
from typing import Any

from hypothesis import strategies as st

from webhooks_devel.senders import TYPICAL

any_text = st.text(st.characters(codec=None, categories=["L", "N", "P", "Z", "Cc", "Cs"]), max_size=12)
_any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(any_text, inner, max_size=2),
    max_leaves=4,
)
_EVENTS = (
    *("pull_request", "issues", "issue", "push", "delete", "status", "check_run", "workflow_run", "note"),
    *(
        "merge_request",
        "pipeline",
        "build",
        "repo:push",
        "pullrequest:rejected",
        "repo:commit_status_created",
    ),
)
_READ_FIELDS = (
    *("action", "ref", "ref_type", "after", "label", "changes", "push", "actions", "command", "check_run"),
    *("workflow_run", "merge_request", "issue", "commit_status", "response_urls", "related_object", "hook"),
)


def _places_in(value: Any) -> list[tuple[Any, Any]]:
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *_places_in(value[key])]]


@st.composite
def mangled(draw: st.DrawFn, source: str) -> tuple[bytes, str | None]:
    """Give a body and the event to send it as."""
    payload = copy.deepcopy(TYPICAL[source].payload)
    places = _places_in(payload) + [(payload, name) for name in _READ_FIELDS]
    for index in draw(st.lists(st.integers(0, len(places) - 1), max_size=6)):
        holder, key = places[index]
        holder[key] = draw(_any_json)
    event = draw(st.just(TYPICAL[source].event_header) | st.sampled_from(_EVENTS) | any_text)
    if event:
        for name in ("object_kind", "webhookEvent", "type", "eventType", "kind"):
            payload.pop(name, None)
    return json.dumps(payload).encode(), event

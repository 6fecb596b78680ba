"""Finding events and values that a sender is not known to use. Senders add some, so these are warnings."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.sources.known import Known, Values

_CLOSE = 0.6
_MOST_LISTED = 25


def doubtful_values(
    events: Collection[str] | None, equalities: Mapping[str, Collection[str]], webhook: Webhook
) -> list[str]:
    """
    Say which of a match's events and plain values are unknown. ``events`` is None for any event.

    A name with no values is only checked for whether these events have it.
    """
    known, spell = webhook.source.known, webhook.source.spell_event
    named = list(dict.fromkeys([*(events or ()), *equalities.get("event", ())]))
    doubts = [
        f"{webhook.name!r} is not known to send the event {event!r}.{_hint(event, known.events)}"
        for event in named
        # An event that the source spells differently can never match. ``validation`` reports that.
        if known.events and event not in known.events and spell(event) == event
    ]
    for name, values in equalities.items():
        if name not in webhook.attribute_names or (usual := _values(known, named, name)) is None:
            continue
        fold = str.lower if name in known.caseless else str
        folded = set(map(fold, usual))
        where = f" in {' or '.join(map(repr, named))} events" if named else ""
        if not usual:
            doubts.append(f"{webhook.name!r} is not known to send any {name}{where}.")
            continue
        doubts += [
            f"{webhook.name!r} is not known to send the {name} {value!r}{where}.{_hint(value, usual)}"
            for value in values
            if fold(value) not in folded
        ]
    return doubts


def _values(known: Known, events: Collection[str], name: str) -> Values:
    if events:
        sets = [known.values_of(e, name) if e in known.events else known.values.get(name) for e in events]
        if None in sets:
            return None
    else:
        sets = [known.values_of(event, name) for event in known.events] or [known.values.get(name)]
        # Some events allow any value, as ``repository_dispatch`` does for ``action``. Still check against the
        # other events' values, since the author probably means one of those events.
        if not any(sets) and None in sets:
            return None
    return {value for values in sets for value in values or ()}


def doubtful_topic(name: str, webhook: Webhook) -> list[str]:
    """Say if a topic's event, or what follows it, is unknown. A path, branch or label is never judged."""
    known, segments = webhook.source.known, name.split("/")[1:]
    if not known.kinds:
        return []
    # Without a star nothing marks the path's end, so each place where it can end is tried.
    if "*" in segments:
        starts = [segments.index("*") + 1]
    else:
        starts = [length for length in known.path_lengths if length < len(segments)]
    readings = [segments[start:] for start in starts if segments[start:]]
    if "*" not in segments and segments[0] in known.pathless:
        readings.append(segments)
    of_events = [kind for kind in readings if kind[0] in known.kinds]
    if any(_is_known(kind, known) for kind in of_events):
        return []
    lack = f"{webhook.name!r} is not known to send"
    if of_events:
        event, word, *_ = max(of_events, key=lambda kind: _nearest(kind[1], known.kinds[kind[0]] or ())[0])
        hint = _hint(word, known.kinds[event] or ()) or " End the topic at the event, and use match."
        return [f"{lack} {word!r} after {event!r}, as the topic {name!r} has it.{hint}"]
    likeness, event = max(((_nearest(k[0], known.kinds)[0], k[0]) for k in readings), default=(0, ""))
    misplaced = next((n for n, segment in enumerate(segments) if segment in known.kinds), None)
    if misplaced is not None and likeness < 0.8 and "*" not in segments:
        mended = "/".join([webhook.name, "*", *segments[misplaced:]])
        return [f"the topic {name!r} has no whole path before its event. For any path, write {mended!r}."]
    if not event or (likeness < _CLOSE and len(readings) > 1):
        return [f"the topic {name!r} has no event that {webhook.name!r} is known to send after its path."]
    return [f"{lack} the event {event!r}, which the topic {name!r} has.{_hint(event, known.kinds)}"]


def _is_known(kind: list[str], known: Known) -> bool:
    following = known.kinds[kind[0]]
    return following is None or len(kind) == 1 or kind[1] in following


def _nearest(word: str, usual: Collection[str]) -> tuple[float, str]:
    ratios = ((difflib.SequenceMatcher(None, word.lower(), u.lower()).ratio(), u) for u in usual)
    return max(ratios, default=(0, ""))


def _hint(word: str, usual: Collection[str]) -> str:
    likeness, nearest = _nearest(word, usual)
    if likeness >= _CLOSE:
        return f" Did you mean {nearest!r}?"
    if len(usual) > _MOST_LISTED:
        return f" The nearest is {nearest!r}."
    return f" It sends {', '.join(sorted(usual))}." if usual else ""

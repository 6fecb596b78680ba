"""Finding a ``PerKey`` that is well formed and cannot do its job, for Dag warnings and for ``check``."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations, product
from typing import TYPE_CHECKING

from airflow_webhooks.core.connections.validation import never_given
from airflow_webhooks.core.connections.vocabulary import doubtful_values
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.db.tables import dag_topic
from airflow_webhooks.core.per_key.groups import others_in_group
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.shared.keys import differ_in_kind
from airflow_webhooks.shared.matching import Found, Pattern
from airflow_webhooks.shared.naming import readable
from airflow_webhooks.shared.per_key import AssetId, Schedule, WebhookRuns
from airflow_webhooks.shared.predicates import Glob, Not, Wanted
from airflow_webhooks.shared.topics import TopicFilter

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_WILDCARDS = re.compile(r"[*?]+")
_SEVERAL_VALUES = ("label", "labels", "files", "attributes")
_TOP_FOLDER = re.compile(r"[^/]+/[^/*]+/([\w.=-]+)/(?:[^/]+/)*\*/")  # Webhook, bucket, folders and a star.


def _joined(schedule: Schedule) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the names on the two sides of each ``&``."""
    sides = [list(part.assets()) if isinstance(part, Schedule) else [part] for part in schedule.parts]
    if schedule.needs_all:
        yield from combinations(([name for _, name in side] for side in sides if side), 2)
    for part in schedule.parts:
        if isinstance(part, Schedule):
            yield from _joined(part)


def _kinds_of_keys(topics: list[str], filters: Collection[TopicFilter]) -> set[int | str]:
    """
    Return the kinds of key that these topics can have. Keys of different kinds are never equal.

    The kind of a ``key=`` is its number of parts, and the kind of a correlation key is its webhook.
    """
    return {
        len(key) if key else topic.partition("/")[0]
        for topic in topics
        for key in [way.key for way in filters if way.topic == topic] or [None]
    }


def why_idle(
    schedule: Schedule,
    uris: Mapping[str, str],
    topics: Collection[str],
    filters: Collection[TopicFilter],
    webhooks: Mapping[str, Webhook | None],
    team: str | None = None,
) -> str | None:
    """Return a warning if no deliveries can ever meet the schedule. ``uris`` has its assets' URIs by name."""
    heard = (webhook for webhook in webhooks.values() if webhook and webhook.audience.includes(team))
    routed = {route.asset for webhook in heard for route in webhook.asset_routes}

    def gets_deliveries(asset: AssetId) -> bool:
        name = asset[1]
        return name in topics or name.partition("/")[0] in webhooks or bool(routed & {name, uris.get(name)})

    if not any(map(gets_deliveries, schedule.assets())):
        return (
            "webhook_runs does nothing, as the schedule has no topic and no asset route leads to its assets. "
            "Schedule the Dag on a WebhookTopic, or add a route to a webhook's asset_routes."
        )
    if unreached := [asset for asset in schedule.assets(only_joined=True) if not gets_deliveries(asset)]:
        return (
            f"With webhook_runs, & joins only one key's deliveries, and none reaches {unreached[0][1]!r}. "
            "Deliveries that wait for this asset get no run. Add an asset route to it, or remove "
            "webhook_runs."
        )
    for one, other in _joined(schedule):
        are_topics = all(name in topics for name in (*one, *other))
        if are_topics and _kinds_of_keys(one, filters).isdisjoint(_kinds_of_keys(other, filters)):
            return (
                f"With webhook_runs, & joins only one key's deliveries, and those of {one[0]!r} and "
                f"{other[0]!r} never have the same key. Give both topics a key, with as many parts in each."
            )
    return None


def ways_of(
    runs: WebhookRuns, filters: Collection[TopicFilter], webhooks: Collection[str]
) -> list[TopicFilter]:
    """
    Return the filters by which a Dag takes deliveries, or none if an asset route may bring it others too.
    """
    names = sorted({name for _, name in runs.schedule.assets()})
    if not all(name.partition("/")[0] in webhooks for name in names):
        return []
    return [w for name in names for w in [f for f in filters if f.topic == name] or [TopicFilter.plain(name)]]


def on_until(
    marker: Pattern | None, ways: Collection[TopicFilter], webhooks: Mapping[str, Webhook | None]
) -> list[str]:
    """Return a warning if no topic can bring a marker that other deliveries wait for."""
    if not marker or not ways:
        return []
    causes = [(hook := webhooks[way.webhook]) and next(_no_marker(marker, way, hook), None) for way in ways]
    return [f"webhook_runs waits in vain for a marker: {causes[0]}"] if all(causes) else []


def _no_marker(marker: Pattern, way: TopicFilter, webhook: Webhook) -> Iterator[str]:
    topic = readable(way.topic)
    yield from never_given(marker, webhook)
    events = set(way.topic.split("/")[1:]).intersection(webhook.source.known.events)
    yield from doubtful_values(events if len(events) == 1 else None, marker.plain_values, webhook)
    if marker.paths and webhook.store_payload != "full":
        yield (
            f"until tests {marker.paths[0]}, and the webhook's store_payload is {webhook.store_payload!r}. "
            "Test an attribute, or store 'full'."
        )
    wanted, filtered = dict(marker.match), dict(way.pattern.match)
    if len(events) == 1 and _are_disjoint(wanted.get("event", ()), events):
        yield f"{topic} has no event that until wants. Add the marker's topic to the schedule, with |."
    for name in sorted(wanted.keys() & filtered.keys() - {*_SEVERAL_VALUES}):
        if name not in webhook.source.known.caseless and _are_disjoint(wanted[name], filtered[name]):
            yield f"the match of {topic} turns away every {name} that until wants. Let the marker through."
    if "folder" not in webhook.attribute_names:
        return
    top = found[1] if (found := _TOP_FOLDER.match(way.topic)) else None
    if top and _are_disjoint(wanted.get("object", ()), [Glob(f"{top}/**")]):
        yield (
            f"object is the whole name, which under {topic} starts with '{top}/'. For a name in any folder, "
            "write Glob('**/_SUCCESS')."
        )
    if "object" in wanted and "object" in (way.key or ["object"]):
        yield f"under {topic} each object is a key of its own. Give the topic key=['bucket', 'folder']."


def _are_disjoint(ones: Collection[Wanted], others: Collection[Wanted]) -> bool:
    """Tell whether it is plain that no value meets both lists."""
    return bool(ones) and all(_exclude(a, b) or _exclude(b, a) for a, b in product(ones, others))


def _exclude(one: Wanted, other: Wanted) -> bool:
    if isinstance(one, str):
        return not Found("", [one], is_present=True).meets(other)
    if isinstance(other, Not):
        return one in other.values
    if not isinstance(one, Glob) or not isinstance(other, Glob):
        return False
    if "/" in other.pattern and not re.search(r"/|\?|\*\*", one.pattern):
        return True
    # What precedes the first wildcard has to agree, and so has what follows the last.
    mine, theirs = _WILDCARDS.split(one.pattern), _WILDCARDS.split(other.pattern)
    ends = (mine[0], theirs[0]), (mine[-1][::-1], theirs[-1][::-1])
    return any(not a.startswith(b) and not b.startswith(a) for a, b in ends)


def on_group(
    dag_id: str,
    runs: WebhookRuns,
    ways: Collection[TopicFilter],
    webhooks: Collection[str],
    *,
    parsed: Mapping[str, tuple[WebhookRuns | None, Collection[TopicFilter]]] | None = None,
    session: Session,
) -> list[str]:
    """
    Return a warning if the group has other Dags, and none of them can ever have one of this Dag's keys.

    :param parsed: The policies and filters of the Dags that are about to be stored with this one.
    """
    if not (name := runs.per_key.group) or not ways:
        return []
    stored = others_in_group(dag_id, name, session=session)
    filters = read_filters(dag_topic.c.dag_id.in_(stored), session=session)
    known = {
        other: (
            its,
            [way for (of_dag, _), its_ways in filters.items() if of_dag == other for way in its_ways],
        )
        for other, its in stored.items()
    }
    others = [
        ways_of(its, its_filters, webhooks)
        for other, (its, its_filters) in {**known, **(parsed or {})}.items()
        if other != dag_id and its and its.per_key.group == name
    ]
    if not others or any(not its or any(map(_can_be_equal, product(ways, its))) for its in others):
        return []
    return [
        f"The group {name!r} orders nothing here, as no key of this Dag can equal one of the group's other "
        "Dags. Give all their topics the same key, or none if they have one webhook."
    ]


def _can_be_equal(ways: tuple[TopicFilter, TopicFilter]) -> bool:
    one, other = ways
    if one.key and other.key:
        return len(one.key) == len(other.key) and not differ_in_kind(one.key, other.key)
    return not one.key and not other.key and one.webhook == other.webhook

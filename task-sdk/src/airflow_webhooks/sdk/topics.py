"""The asset that a Dag schedules on to be started by deliveries."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Asset, AssetAll

from airflow_webhooks.shared.features import TOPICS
from airflow_webhooks.shared.keys import KeyArgument, check_key
from airflow_webhooks.shared.matching import Match, validate_match
from airflow_webhooks.shared.naming import TOPIC_GROUP, topic_from_name, topic_from_parts
from airflow_webhooks.shared.seams import require
from airflow_webhooks.shared.topics import TopicFilter

if TYPE_CHECKING:
    from airflow.sdk import DAG


class _Extra(dict[str, Any]):
    """Carries a topic's filter in ``extra``, as core's timetables copy only an asset's standard fields."""

    filter: TopicFilter


class WebhookTopic(Asset):
    """
    A kind of delivery to schedule a Dag on. Experimental.

    Give the whole name or its parts. These are the same::

        WebhookTopic("github/my-org/web/pull_request/labeled/deploy-preview")
        WebhookTopic(webhook="github", path="my-org/web", event="pull_request", action="labeled",
                     detail="deploy-preview")

    ``path`` may end in ``*``, as in ``my-org/*``. Leave out ``detail`` to take any detail, and ``action`` too
    to take any action.

    :param match: What a delivery must have to start this Dag, as in ``WebhookMatch``.
    :param key: What the runs are about, for conditions that have a ``key``: an attribute such as
        ``"head_sha"``, a payload path, a ``Prefix``, or a list of them.
    """

    asset_type: ClassVar[str] = TOPIC_GROUP

    def __init__(
        self,
        name: str | None = None,
        uri: str | None = None,
        *,
        webhook: str | None = None,
        path: str | None = None,
        event: str | None = None,
        action: str | None = None,
        detail: str | None = None,
        match: Match | None = None,
        key: KeyArgument = None,
        **asset_arguments: Any,
    ) -> None:
        require(TOPICS)
        parts = [part for part in (webhook, path, event, action, detail) if part is not None]
        for text in (name or "", *parts):
            if not isinstance(text, str):
                raise TypeError(f"WebhookTopic takes strings, not {text!r}.")
        if name is not None and not parts:
            name = topic_from_name(name)
        elif name is None and webhook is not None and event is not None:
            name = topic_from_parts(webhook, path, [p for p in (event, action, detail) if p is not None])
        else:
            raise TypeError(
                "WebhookTopic takes either a whole name, or webhook= and event= with other parts."
            )
        # Airflow passes these back when it copies an asset.
        if uri not in (None, name) or asset_arguments.get("watchers"):
            raise ValueError(f"The topic {name!r} cannot have a uri or watchers. Remove them.")
        super().__init__(name, name, **asset_arguments)
        self.filter = TopicFilter(name, validate_match(None, match), check_key(key))
        if not self.filter.is_plain:
            self.extra = extra = _Extra(self.extra)
            extra.filter = self.filter

    # An asset's pickled state has only the asset's own fields. A copy without the filter would take every
    # delivery.
    def __getstate__(self) -> Any:
        return super().__getstate__(), self.filter

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])  # type: ignore[misc]
        self.filter = state[1]


def gather_filters(dag: DAG) -> list[TopicFilter]:
    """Return every filter of each topic that the Dag schedules on with a ``match`` or a ``key``."""
    ways = set(_ways(getattr(dag.timetable, "asset_condition", None)))
    listed = {way.topic for way in ways if not way.is_plain}
    return sorted((way for way in ways if way.topic in listed), key=TopicFilter.to_text)


def _ways(condition: Any) -> list[TopicFilter]:
    if isinstance(condition, WebhookTopic):
        return [condition.filter]
    if hasattr(condition, "extra"):  # An asset, of the SDK or of the core.
        return [getattr(condition.extra, "filter", None) or TopicFilter.plain(condition.name)]
    ways = [way for part in getattr(condition, "objects", ()) for way in _ways(part)]
    if _joins(condition):
        for topic, count in Counter(way.topic for way in set(ways)).items():
            if count > 1:
                raise ValueError(
                    f"The schedule has {topic!r} with two different filters or keys, and uses & or a list. "
                    "Airflow sees one asset, so a delivery that passes either filter would count for both. "
                    "Join them with | alone, or use two topics."
                )
    return ways


def _joins(condition: Any) -> bool:
    parts = getattr(condition, "objects", ())
    is_all = isinstance(condition, AssetAll) or getattr(condition, "agg_func", None) is all
    return (is_all and len(parts) > 1) or any(map(_joins, parts))


def refuse_topic_outlets(dag: DAG) -> None:
    for task in dag.task_dict.values():
        for outlet in task.outlets:
            if isinstance(outlet, WebhookTopic):
                raise ValueError(
                    f"Task {task.task_id!r} has the topic {outlet.name!r} in outlets, but only deliveries "
                    "record events on a topic. Use an Asset, and schedule on `topic | asset`."
                )

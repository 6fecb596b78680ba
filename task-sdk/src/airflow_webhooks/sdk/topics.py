"""The asset that a Dag schedules on to be started by deliveries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Asset

from airflow_webhooks.shared.features import TOPICS
from airflow_webhooks.shared.naming import TOPIC_GROUP, topic_from_name, topic_from_parts
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk import DAG


class WebhookTopic(Asset):
    """
    A kind of delivery to schedule a Dag on. Experimental.

    Give the whole name or its parts. These are the same::

        WebhookTopic("github/my-org/web/pull_request/labeled/deploy-preview")
        WebhookTopic(webhook="github", path="my-org/web", event="pull_request", action="labeled",
                     detail="deploy-preview")

    ``path`` may end in ``*``. Leave out ``detail``, or ``action`` too, to take any.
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


def refuse_topic_outlets(dag: DAG) -> None:
    for task in dag.task_dict.values():
        for outlet in task.outlets:
            if isinstance(outlet, WebhookTopic):
                raise ValueError(
                    f"Task {task.task_id!r} has the topic {outlet.name!r} in outlets, but only deliveries "
                    "record events on a topic. Use an Asset, and schedule on `topic | asset`."
                )

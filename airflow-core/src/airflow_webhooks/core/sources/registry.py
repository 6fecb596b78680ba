"""Finding a source by its name. A connection only ever gives a name, never a class path."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_webhooks.core.sources.base import Source

ENTRY_POINT_GROUP = "airflow_webhooks.sources"

BUILT_IN = {
    "github": "GitHub",
    "gitlab": "GitLab",
    "bitbucket": "Bitbucket",
    "bitbucket_server": "BitbucketServer",
    "gitea": "Gitea",
    "jira": "Jira",
    "slack": "Slack",
    "stripe": "Stripe",
    "dbt_cloud": "DbtCloud",
    "sns": "Sns",
    "s3": "S3",
    "pubsub": "PubSub",
    "event_grid": "EventGrid",
    "cloudevents": "CloudEvents",
    "fivetran": "Fivetran",
    "airbyte": "Airbyte",
    "databricks": "Databricks",
    "alertmanager": "Alertmanager",
    "grafana": "Grafana",
    "pagerduty": "PagerDuty",
    "linear": "Linear",
    "shopify": "Shopify",
    "standard_webhooks": "StandardWebhooks",
    "hmac_json": "HmacJson",
    "token_header": "TokenHeader",
}
"""Each name is also that of the module which holds the class."""


class SourceLookupError(LookupError):
    """No usable source has this name."""


@functools.cache
def _entry_points() -> list[EntryPoint]:
    ours = [
        EntryPoint(name, f"{__package__}.{name}:{cls}", ENTRY_POINT_GROUP) for name, cls in BUILT_IN.items()
    ]
    return [*ours, *entry_points(group=ENTRY_POINT_GROUP)]


def source_names() -> list[str]:
    return sorted({entry.name for entry in _entry_points()})


def source_class(name: str) -> type[Source]:
    from airflow_webhooks.core.sources.base import Source

    entries = [entry for entry in _entry_points() if entry.name == name]
    if not entries:
        raise SourceLookupError(
            f"there is no source {name!r}. Set the extra source_type to one of {', '.join(source_names())}"
        )
    if entries[1:]:
        classes = " and ".join(entry.value for entry in entries)
        raise SourceLookupError(f"{classes} both claim the source {name!r}. Uninstall or rename one")
    try:
        found = entries[0].load()
    except Exception as error:
        raise SourceLookupError(f"the source {entries[0].value} fails to load ({error!r})") from error
    if not (isinstance(found, type) and issubclass(found, Source)):
        raise SourceLookupError(f"the source {entries[0].value} is not a subclass of Source")
    return found

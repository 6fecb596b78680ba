"""What a source says about a delivery."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from airflow_webhooks.core.sources.reports import Report
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.matching import Attributes, Facts
from airflow_webhooks.shared.naming import offered_topics


@dataclass(frozen=True)
class Subject:
    """Something, such as one check, whose deliveries depend on earlier ones. See ``deliveries.subjects``."""

    id: str
    """What all of the subject's deliveries share, such as the id of a check."""
    key_is_fallback: bool = False
    """The payload names no pull request, so the key of an earlier delivery is the better one."""
    lists_labels: bool = False
    """The attribute ``label`` and the kinds list all current labels, and not just the added labels."""


@dataclass(frozen=True)
class Description:
    event: str
    attributes: Attributes = field(default_factory=dict)
    """What ``match`` can test, besides ``event``. An attribute that the payload lacks is left out."""
    caseless_attributes: frozenset[str] = frozenset()
    """The attributes in which the sender ignores letter case."""
    path: str | None = None
    caseless_path: bool = False
    kinds: tuple[tuple[str, ...], ...] = ()
    """The ends of the topic names. ``("pull_request", "labeled", "bug")`` offers its three prefixes."""
    delivery_id: str | None = None
    """The sender's id for the delivery."""
    correlation_key: Key | None = None
    occurred_at: datetime | None = None
    revisions: tuple[str, str] | None = None
    """For a push, the commits before and after it. They order pushes that have the same time, or none."""
    subject: Subject | None = None
    ignored_because: str | None = None
    """If set, the sender gets this text as its answer. The delivery is not recorded, and does nothing."""
    partial_attributes: frozenset[str] = frozenset()
    """The attributes whose list of values may be incomplete, even if that list is empty."""
    has_exact_time: bool = False
    """
    Whether all of the sender's times have fractions of a second. Only then do fractions count in the order.
    """
    path_is_folder: bool = False
    """The delivery is about something inside ``path``, so topics with ``<path>/*`` are offered too."""
    sequence: int | None = None
    """A number that rises with each event about the key. In the order, it counts before the time."""
    reports: tuple[Report, ...] | None = None
    """The state of checks, reviews and labels, for gates. With None, it is worked out from the attributes."""
    attribute_names: frozenset[str] | None = field(default=None, compare=False)
    """All attributes that the source can give. This and ``read_payload`` are added later, and not stored."""
    read_payload: Callable[[], Any] = field(default=lambda: None, compare=False, repr=False)
    is_recovered: bool = field(default=False, compare=False)
    """The delivery was missed and sent again. It counts as received when it should have arrived."""

    def topics(self, webhook: str) -> list[str]:
        return offered_topics(
            webhook,
            self.path,
            self.kinds,
            caseless_path=self.caseless_path,
            path_is_folder=self.path_is_folder,
        )

    @cached_property
    def facts(self) -> Facts:
        known = (self.caseless_attributes, self.partial_attributes, self.attribute_names)
        return Facts(self.event, self.attributes, *known, self.read_payload)

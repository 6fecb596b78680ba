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
    """A thing whose deliveries are read in the light of its earlier ones. See ``deliveries.subjects``."""

    id: str
    """What all of them share, such as the id of a check."""
    key_is_fallback: bool = False
    """The payload names no pull request, so the key of an earlier delivery is the better one."""
    lists_labels: bool = False
    """``label``, and the kinds that end in one, have all that there are now and not just those added."""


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
    """Each prefix of each kind, such as event, action and label, ends a topic name."""
    delivery_id: str | None = None
    """The sender's id for the delivery."""
    correlation_key: Key | None = None
    occurred_at: datetime | None = None
    revisions: tuple[str, str] | None = None
    """For a push, the commits before and after it. They order pushes that the time does not."""
    subject: Subject | None = None
    ignored_because: str | None = None
    """If set, the delivery is answered with this. It is not recorded, and does nothing."""
    partial_attributes: frozenset[str] = frozenset()
    """The attributes that may have more values than are listed, even if none is."""
    has_exact_time: bool = False
    """All of the sender's times have fractions of a second, so these count in the order."""
    path_is_folder: bool = False
    """The delivery is about something in the path, so the whole path and a star is offered too."""
    sequence: int | None = None
    """Rises with each event about the key, and counts for more than the time does."""
    reports: tuple[Report, ...] | None = None
    """How the things stand that gates ask about. With None, that is told from the attributes."""
    attribute_names: frozenset[str] | None = field(default=None, compare=False)
    """All that the source can give. Like the next, it is added to what the source says, and not stored."""
    read_payload: Callable[[], Any] = field(default=lambda: None, compare=False, repr=False)
    is_recovered: bool = field(default=False, compare=False)
    """It was missed, and counts as received when it would have arrived."""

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

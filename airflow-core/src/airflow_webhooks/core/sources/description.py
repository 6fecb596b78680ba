"""What a source says about a delivery."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime

from airflow_webhooks.shared.keys import CorrelationKey
from airflow_webhooks.shared.matching import Attributes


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
    correlation_key: CorrelationKey | None = None
    occurred_at: datetime | None = None
    revisions: tuple[str, str] | None = None
    """For a push, the commits before and after it. They order pushes that the time does not."""

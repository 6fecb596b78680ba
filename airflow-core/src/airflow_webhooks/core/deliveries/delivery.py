"""A verified delivery, as the endpoint hands it on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from airflow_webhooks.core.db.tables import PERSON_LENGTH
from airflow_webhooks.core.db.teams import Hearers
from airflow_webhooks.core.deliveries.audience import Audience
from airflow_webhooks.core.settings import StorePayload
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.shared.matching import values_of


@dataclass(frozen=True)
class AssetRoute:
    """Also record an event on the data asset ``asset`` when a delivery offers ``topic``."""

    topic: str
    asset: str
    partition_key_field: str | None = None


@dataclass(frozen=True)
class Delivery:
    """All text and numbers in here are safe to store, and the sender's secrets are masked."""

    webhook: str
    source_type: str
    description: Description
    received_at: datetime
    repeat_key: str | None
    """A digest that copies of this delivery share. With None, every copy acts."""
    payload: Any
    payload_bytes: int
    summarize: Callable[[Any], Any]
    store_payload: StorePayload = "full"
    asset_routes: tuple[AssetRoute, ...] = ()
    withheld_from: frozenset[str] = frozenset()
    """In a replay, the Dags that this delivery must not start."""
    audience: Audience = Audience()  # noqa: RUF009
    """The audience of the delivery's webhook."""

    @cached_property
    def hearers(self) -> Hearers:
        return self.audience.hearers(self.description)

    @cached_property
    def topics(self) -> list[str]:
        return self.description.topics(self.webhook)

    @cached_property
    def summary(self) -> Any:
        return self.summarize(self.payload)

    @property
    def stored_payload(self) -> Any:
        """As much of the payload as ``store_payload`` lets anything keep."""
        if self.store_payload == "summary":
            return self.summary
        return self.payload if self.store_payload == "full" else None


def sender_of(about: Description) -> str | None:
    """Return the person at the sender who caused a delivery, such as whoever wrote a comment."""
    people = (person for name in ("sender", "user", "actor") for person in values_of(about.attributes, name))
    return next((person[:PERSON_LENGTH] for person in people), None)

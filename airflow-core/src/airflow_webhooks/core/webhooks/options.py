"""The extras that every webhook's connection can have."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, field_validator

from airflow_webhooks.core.settings import StorePayload
from airflow_webhooks.core.sources.base import Name, Options, from_json_text
from airflow_webhooks.shared.naming import topic_from_name


class RouteOptions(Options):
    model_config = ConfigDict(extra="forbid")

    topic: str
    asset: Name
    partition_key_field: Name | None = None

    @field_validator("topic")
    @classmethod
    def _spell_topic(cls, topic: str) -> str:
        return topic_from_name(topic)


class WebhookOptions(Options):
    source_type: Name | None = None
    previous_secret: Annotated[str, StringConstraints(strip_whitespace=True)] = Field("", repr=False)
    max_body_bytes: int | None = Field(None, ge=1)
    store_payload: StorePayload | None = None
    readable_by_tasks: bool = False
    asset_routes: Annotated[tuple[RouteOptions, ...], BeforeValidator(from_json_text)] = ()

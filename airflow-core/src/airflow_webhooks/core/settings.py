"""The ``[webhooks]`` section of Airflow's configuration."""

from __future__ import annotations

import functools
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from airflow_webhooks.shared.naming import check_webhook_name

SECTION = "webhooks"

StorePayload = Literal["full", "summary", "none"]

_MIB = 1024 * 1024


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    names: tuple[str, ...] = Field(
        (), description="Webhooks to serve without `airflow webhooks add` or `enable`, separated by commas."
    )
    public_url: str | None = Field(
        None,
        pattern=r"^https?://[^/?#\s]+[^?#\s]*$",
        description="The part of a webhook's URL that comes before /webhooks/. Default: [api] base_url.",
    )
    connection_cache_ttl: float = Field(
        60, ge=0, description="Seconds for which the endpoint keeps a webhook's connection."
    )
    max_body_bytes: int = Field(25 * _MIB, ge=1, description="The largest request body that is taken.")
    store_payload: StorePayload = Field(
        "full", description="What records, asset events and resumed tasks get: full, summary or none."
    )
    max_event_payload_bytes: int = Field(
        _MIB, ge=0, description="A larger payload reaches asset events as its summary."
    )
    delivery_retention: float = Field(
        7 * 24 * 3600, gt=0, description="Seconds after which cleaning removes a delivery and its payload."
    )
    clean_interval: float = Field(
        0,
        ge=0,
        le=365 * 24 * 3600,
        description="Seconds between cleanings by a scheduler. 0 leaves it to you.",
    )
    rate_limit_per_minute: int = Field(
        0, ge=0, description="Verified deliveries per webhook and process. 0 sets no limit."
    )
    early_delivery_ttl: float = Field(
        600, ge=0, description="Seconds after its first receipt in which a delivery can go to a later wait."
    )
    early_delivery_max_per_webhook: int = Field(
        10_000, ge=1, description="How many unused deliveries are kept for later waits. The oldest expire."
    )
    default_wait_timeout: float | None = Field(
        None, gt=0, description="Seconds that a wait without a timeout lasts. If empty, each must give one."
    )
    cancel_requests_per_loop: int = Field(
        100, ge=1, description="How many cancel requests a scheduler applies before it schedules again."
    )
    recovery_interval: float = Field(
        60, ge=0, description="Seconds between two looks for missed deliveries. 0 leaves it to the command."
    )
    use_notifications: bool = Field(
        True, description="Whether PostgreSQL's notifications wake schedulers and workers. False only polls."
    )

    @field_validator("names", mode="before")
    @classmethod
    def _split_names(cls, names: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(check_webhook_name, names.replace(",", " ").split())))


@functools.cache
def get_settings() -> Settings:
    from airflow.configuration import conf
    from airflow.exceptions import AirflowConfigException

    given = {name: (conf.get(SECTION, name, fallback="") or "").strip() for name in Settings.model_fields}
    try:
        return Settings.model_validate({name: value for name, value in given.items() if value})
    except ValidationError as error:
        causes = (f"[{SECTION}] {e['loc'][0]} = {e['input']}: {e['msg']}" for e in error.errors())
        raise AirflowConfigException("; ".join(causes)) from None


def public_url() -> str | None:
    """Return the address that ``/webhooks/`` follows in what senders are given, if one is set."""
    from airflow.configuration import conf

    address = (get_settings().public_url or conf.get("api", "base_url", fallback="") or "").rstrip("/")
    return address.removesuffix("/webhooks") if "://" in address else None

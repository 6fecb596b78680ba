"""``from airflow.sdk import WebhookMatch``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import wrap


@wrap(
    "airflow.sdk:__getattr__",
    feature="importing from airflow.sdk",
    reason="Gives airflow.sdk our public names, on first use.",
)
def lazy_names(original: Callable[[str], Any], name: str) -> Any:
    from airflow_webhooks import sdk

    return getattr(sdk, name) if name in sdk.__all__ else original(name)

"""What Airflow's provider discovery reads. Every ``airflow`` command imports this, so it stays light."""

from __future__ import annotations

from typing import Any

from pydantic.fields import FieldInfo

from airflow_webhooks.core.connections.connection_type import describe_connection_type
from airflow_webhooks.core.settings import SECTION, Settings

_OPTION_TYPES: dict[object, str] = {int: "integer", float: "float", bool: "boolean"}


def _describe_option(field: FieldInfo) -> dict[str, Any]:
    return {
        "description": field.description,
        "version_added": None,
        "type": _OPTION_TYPES.get(field.annotation, "string"),
        "example": None,
        "default": "" if field.default in (None, ()) else str(field.default),
    }


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-webhooks",
        "name": "Webhooks",
        "description": "Signed webhooks that start, resume and cancel runs.",
        "cli": ["airflow_webhooks.core.cli.definition.get_commands"],
        "connection-types": [describe_connection_type()],
        "db-managers": ["airflow_webhooks.core.db.manager.WebhooksDBManager"],
        "task-decorators": [
            {"name": "webhook_wait", "class-name": "airflow_webhooks.sdk.waits.decorator.webhook_wait_task"},
            {
                "name": "webhook_callback",
                "class-name": "airflow_webhooks.sdk.waits.callback.webhook_callback_task",
            },
        ],
        "config": {
            SECTION: {
                "description": "Signed webhooks that start, resume and cancel runs.",
                "options": {name: _describe_option(field) for name, field in Settings.model_fields.items()},
            }
        },
    }

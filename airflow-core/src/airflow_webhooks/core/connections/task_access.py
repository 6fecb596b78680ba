"""Keeping a webhook's secret from Dag code, which could forge any delivery with it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastapi import HTTPException, status
from pydantic import BaseModel, ValidationError

from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE
from airflow_webhooks.shared.features import why_unreadable

if TYPE_CHECKING:
    from airflow.api_fastapi.execution_api.datamodels.connection import ConnectionResponse


class _Access(BaseModel):
    readable_by_tasks: bool = False


def refuse_if_unreadable(connection: ConnectionResponse) -> None:
    if connection.conn_type == CONNECTION_TYPE and not _is_readable(connection.extra):
        detail = {"reason": "access_denied", "message": why_unreadable(connection.conn_id)}
        raise HTTPException(status.HTTP_403_FORBIDDEN, detail=detail)


def _is_readable(extra: str | None) -> bool:
    try:
        return _Access.model_validate_json(extra or "{}").readable_by_tasks
    except ValidationError:
        return False

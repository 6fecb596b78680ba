"""Parameters that several routes take."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Path
from pydantic import AfterValidator, BaseModel, Field, model_validator

from airflow_webhooks.core.diagnostics.feed import PAGE_SIZE, Cursor

MAX_PAGE_SIZE = 200
MAX_ROW_ID = 2**63 - 1

RowId = Annotated[int, Path(ge=1, le=MAX_ROW_ID)]


def _check_year(time: datetime) -> datetime:
    if not 1970 <= time.year < 9999:
        raise ValueError("Give a time from 1970 to 9998.")
    return time


def _check_cursor(text: str) -> str:
    Cursor.parse(text)
    return text


def in_utc_unless_given(time: datetime | None) -> datetime | None:
    return time and time.replace(tzinfo=time.tzinfo or UTC)


Time = Annotated[datetime, AfterValidator(_check_year)]
TimeCursor = Annotated[str, AfterValidator(_check_cursor)]


class Filters(BaseModel):
    """Forms send empty fields, and people paste values with spaces around them."""

    limit: int = Field(default=PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        trimmed = {name: value.strip() if isinstance(value, str) else value for name, value in given.items()}
        return {name: value for name, value in trimmed.items() if value != ""}

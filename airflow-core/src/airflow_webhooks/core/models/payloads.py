"""Writing payloads to JSON columns, several times faster than SQLAlchemy's encoder does."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import msgspec
from sqlalchemy import BindParameter, Dialect, bindparam
from sqlalchemy.types import UserDefinedType


class _JsonText(UserDefinedType[Any]):
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], str | None]:
        return _encode


def _encode(value: Any) -> str | None:
    if value is None:
        return None
    encoded = msgspec.json.encode(value)
    # msgspec cannot escape other characters, and escapes pass whatever character set the database has.
    return encoded.decode() if encoded.isascii() else json.dumps(value)


def payload_parameter(name: str) -> BindParameter[Any]:
    """Stands for a JSON column's value in a statement. None is stored as NULL."""
    return bindparam(name, None, type_=_JsonText())

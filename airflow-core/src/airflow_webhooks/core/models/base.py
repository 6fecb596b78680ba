"""The metadata and column types that our tables share."""

from __future__ import annotations

from typing import Any

from sqlalchemy import BigInteger, Integer, MetaData, String, Text
from sqlalchemy.dialects import mysql
from sqlalchemy.types import TypeEngine

from airflow_webhooks.shared.digests import DIGEST_LENGTH
from airflow_webhooks.shared.limits import WEBHOOK_NAME_LENGTH

VERSION_TABLE = "alembic_version_webhooks"

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "ix": "idx_%(table_name)s_%(column_0_N_name)s",
        "uq": "%(table_name)s_%(column_0_name)s_uq",
    }
)


def exact_string(length: int) -> TypeEngine[Any]:
    """Text that keeps emoji and compares letter case, which MySQL's defaults do not promise."""
    return String(length).with_variant(String(length, collation="utf8mb4_bin"), "mysql")


# SQLite numbers rows only in a column declared INTEGER.
RowId = BigInteger().with_variant(Integer(), "sqlite")
ExactText = Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")
Digest = exact_string(DIGEST_LENGTH)
WebhookName = exact_string(WEBHOOK_NAME_LENGTH)
Word = exact_string(32)

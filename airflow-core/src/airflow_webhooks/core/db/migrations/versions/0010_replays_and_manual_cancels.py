"""Store who made a cancel request, if a person did."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    name = sa.String(250).with_variant(sa.String(250, collation="utf8mb4_bin"), "mysql")
    op.add_column("webhook_cancel_request", sa.Column("person", name))
    op.create_index(
        "idx_webhook_cancel_request_person_dag_id", "webhook_cancel_request", ["person", "dag_id"]
    )

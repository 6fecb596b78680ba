"""Store who heard a delivery, and what its asset events must not show to other teams."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    exact_text = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")
    op.add_column("inbound_delivery", sa.Column("heard_by", exact_text))
    op.add_column("inbound_event", sa.Column("heard_by", exact_text))
    op.create_table(
        "inbound_sealed_event",
        sa.Column("asset_event_id", sa.Integer, autoincrement=False),
        sa.Column("extra", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("asset_event_id", name="inbound_sealed_event_pkey"),
    )

"""Store the team whose connection writes a commit status."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    name = sa.String(50).with_variant(sa.String(50, collation="utf8mb4_bin"), "mysql")
    op.add_column("webhook_status", sa.Column("team_name", name))

"""Store how a counted delivery bears on the others, and have open gates count their deliveries afresh."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("inbound_wait_count", sa.Column("bearing", sa.JSON(none_as_null=True)))
    op.execute(
        "UPDATE inbound_wait SET recheck_at = created_at WHERE state = 'registered' AND gate IS NOT NULL"
    )

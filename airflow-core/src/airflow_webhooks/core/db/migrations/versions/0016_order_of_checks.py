"""Store what orders a check's events and requests among those of other checks."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    for table in ("inbound_event", "webhook_cancel_request"):
        op.add_column(table, sa.Column("check_mark", sa.String(64)))

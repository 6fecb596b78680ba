"""Store payloads compressed. Older records keep theirs where they are, as rewriting them could take hours."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
    op.add_column("inbound_delivery", sa.Column("compressed_payload", blob))

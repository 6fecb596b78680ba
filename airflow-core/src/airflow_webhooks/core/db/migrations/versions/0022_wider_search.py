"""Index deliveries by repository, by branch, and by every commit of a push."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    # No row is rewritten here. The scheduler fills the columns in: see ``deliveries.search``.
    op.add_column("inbound_delivery", sa.Column("repository_hash", sa.BigInteger))
    op.add_column("inbound_delivery", sa.Column("branch_hash", sa.BigInteger))
    in_order, has_branch = ["webhook", "outcome", "received_at", "id"], sa.text("branch_hash IS NOT NULL")
    op.create_index(
        "idx_inbound_delivery_repository_hash", "inbound_delivery", ["repository_hash", *in_order]
    )
    op.create_index(
        "idx_inbound_delivery_branch_hash",
        "inbound_delivery",
        ["branch_hash", *in_order],
        postgresql_where=has_branch,
        sqlite_where=has_branch,
    )
    row_id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "inbound_search_term",
        sa.Column("inbound_delivery_id", row_id, primary_key=True, autoincrement=False),
        sa.Column("term", sa.BigInteger, primary_key=True, autoincrement=False),
    )
    op.create_index("idx_inbound_search_term_term", "inbound_search_term", ["term"])

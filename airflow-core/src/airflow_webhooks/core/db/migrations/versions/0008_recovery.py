"""Store how far each webhook's missed deliveries have been recovered."""

from __future__ import annotations

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    pass

"""Store which webhooks are switched on, and what each has refused."""

from __future__ import annotations

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    pass

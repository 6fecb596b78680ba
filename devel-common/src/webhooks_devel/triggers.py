"""Triggers for test Dags. A triggerer cannot import one from a Dag file."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from webhooks_devel import marks


class Endless(BaseTrigger):
    """Leaves ``started`` and ``on_kill`` under a mark."""

    def __init__(self, mark: str) -> None:
        super().__init__()
        self.mark = mark

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.Endless", {"mark": self.mark}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        marks.leave(self.mark, "started")
        await asyncio.Event().wait()
        yield TriggerEvent(None)

    async def on_kill(self) -> None:
        marks.leave(self.mark, "on_kill")

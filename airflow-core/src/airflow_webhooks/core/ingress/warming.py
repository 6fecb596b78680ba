"""
Work done before the API server listens, because it would otherwise block the event loop while senders wait.

Airflow builds every version of its Execution API on the first call, which takes seconds. And a full
collection of garbage walks all that Airflow has imported and built, which stops every thread meanwhile.
"""

from __future__ import annotations

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import httpx
import structlog
from starlette.routing import Mount

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import ASGIApp

log = structlog.get_logger(__name__)


def warm_up_at_start(app: FastAPI) -> None:
    airflows_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(started: FastAPI) -> AsyncIterator[Any]:
        async with airflows_lifespan(started) as state:
            for route in app.routes:
                if isinstance(route, Mount) and route.path == "/execution":
                    await _call_once(route.app)
            gc.collect()
            gc.freeze()  # Later collections pass over what exists now, as in Airflow's Dag processor.
            yield state

    app.router.lifespan_context = lifespan


async def _call_once(execution_api: ASGIApp) -> None:
    """The call stays in this process."""
    try:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(execution_api)) as client:
            await client.get("http://localhost/health")
    except Exception:
        log.exception("Building the Execution API failed. The first task's call will try again")

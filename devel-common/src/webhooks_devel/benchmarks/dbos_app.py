"""What ``latency`` has DBOS serve. It runs in DBOS's own environment."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS
from fastapi import FastAPI

from webhooks_devel import marks

DBOS(config={"name": "working", "system_database_url": os.environ["BENCH_DATABASE_URL"]})


@DBOS.step(preemptible=True)
async def work(name: str) -> None:
    try:
        marks.leave(name, {"first line": time.time(), "pid": None, "run": DBOS.workflow_id})
        await asyncio.sleep(600)
    finally:
        marks.leave(f"{name} finally", time.time())


@DBOS.workflow()
async def working(name: str) -> None:
    await work(name)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    DBOS.launch()
    yield


app = FastAPI(lifespan=lifespan)


@app.post("/start/{name}")
async def start(name: str) -> None:
    await DBOS.start_workflow_async(working, name)


@app.post("/cancel/{run}")
async def cancel(run: str) -> None:
    await DBOS.cancel_workflow_async(run)

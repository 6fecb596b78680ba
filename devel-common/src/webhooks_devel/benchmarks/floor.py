"""The least that any endpoint must do: verify, parse, and commit one row."""

from __future__ import annotations

import hmac
import json
import sys
from typing import Any

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from webhooks_devel.github import SECRET
from webhooks_devel.processes import HOST

_delivery = sa.Table(
    "delivery", sa.MetaData(), sa.Column("id", sa.Text, primary_key=True), sa.Column("payload", sa.JSON)
)


def build_app(engine: sa.Engine) -> FastAPI:
    _delivery.create(engine)
    app, insert = FastAPI(), sa.insert(_delivery)

    def store(row: dict[str, Any]) -> None:
        with engine.begin() as connection:
            connection.execute(insert, row)

    @app.post("/webhooks/github", status_code=202)
    async def receive(request: Request) -> dict[str, str]:
        body = await request.body()
        signature = f"sha256={hmac.new(SECRET.encode(), body, 'sha256').hexdigest()}"
        if not hmac.compare_digest(signature, request.headers["x-hub-signature-256"]):
            raise HTTPException(401)
        await run_in_threadpool(
            store, {"id": request.headers["x-github-delivery"], "payload": json.loads(body)}
        )
        return {"outcome": "accepted"}

    return app


if __name__ == "__main__":
    database_url, port = sys.argv[1:]
    uvicorn.run(build_app(sa.create_engine(database_url)), host=HOST, port=int(port), access_log=False)

"""How long the feed takes to answer over HTTP, with each filter, when PostgreSQL holds many deliveries."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import time
from importlib.metadata import version
from typing import Any

from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import Session

from webhooks_devel.benchmarks.figures import Figure
from webhooks_devel.databases import Postgres
from webhooks_devel.live import LiveAirflow
from webhooks_devel.records import FILTERS, insert_week
from webhooks_devel.rest import RestClient

ROWS, ROUNDS = 1_000_000, 9

# The integrator may read one small webhook of the twelve.
_COLUMNS = {
    "REST": ("admin", "api/deliveries"),
    "page": ("admin", "deliveries"),
    "page, 1 webhook": ("integrator", "deliveries"),
}


def measure(client: RestClient, path: str, filters: dict[str, Any], rounds: int) -> list[float]:
    """Return milliseconds, the first request's too."""
    query = {name: str(value) for name, value in filters.items()}
    samples = []
    for _ in range(rounds):
        began = time.perf_counter()
        client.http.get(f"/inbound-webhooks/{path}", params=query).raise_for_status()
        samples.append((time.perf_counter() - began) * 1000)
    return samples


def run() -> list[Figure]:
    """Print a table of its own, as the feed has no target."""
    users = ("admin", "integrator")
    config = {
        ("core", "auth_manager"): "webhooks_devel.auth.LimitedAuthManager",
        ("core", "simple_auth_manager_users"): ",".join(f"{user}:admin" for user in users),
    }
    with (
        Postgres() as database,
        contextlib.closing(LiveAirflow(database.create_database(), config=config)) as live,
    ):
        passwords = live.home / "simple_auth_manager_passwords.json.generated"
        passwords.write_text(json.dumps({user: user for user in users}))
        live.cli("db", "migrate")
        with Session(create_engine(live.database_url, poolclass=NullPool)) as session:
            insert_week(ROWS, session=session)
        live.start("api-server")
        clients = {user: RestClient(live.url, user, user) for user in users}
        measure(clients["admin"], "deliveries", {}, 1)  # Imports the pages and compiles their templates.

        print(
            f"Airflow {version('apache-airflow-core')}, PostgreSQL, {os.cpu_count()} cores, "
            f"{ROWS:,} deliveries, {ROUNDS} requests each"
        )
        print(f"{'Milliseconds: median (most)':<44}" + "".join(f"{column:>17}" for column in _COLUMNS))
        for name, filters in FILTERS.items():
            timed = (measure(clients[u], path, filters, ROUNDS) for u, path in _COLUMNS.values())
            figures = (f"{statistics.median(samples):.0f} ({max(samples):.0f})" for samples in timed)
            print(f"{name:<44}" + "".join(f"{figure:>17}" for figure in figures), flush=True)
    return []

"""A delivery that starts a Dag: its CPU and its answer time, against the peer and the floor."""

from __future__ import annotations

import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from webhooks_devel.benchmarks import floor, load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, interleaved, ms, percentile, ratio
from webhooks_devel.benchmarks.rig import PEER, Rig, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.waiting import wait_until

ROUNDS, BATCH = 15, 40
BURSTS, BURST, SENDERS = 5, 320, 64


@dataclass
class Server:
    url: str
    pid: int
    database_url: str
    table: str
    """Gets one row for each delivery."""
    sent: int = 0

    @classmethod
    def of(cls, live: LiveAirflow, process: str) -> Server:
        live.start(process)
        return cls(live.urls[process], live.processes[process].pid, live.database_url, "asset_event")

    def send(self, count: int, senders: int = 1) -> list[float]:
        self.sent += count
        return load.send(self.url, load.pull_requests("labeled", load.new_numbers(count)), senders=senders)

    def check(self) -> None:
        check(
            f"Rows in {self.table}", sql(self.database_url, f"SELECT count(*) FROM {self.table}"), self.sent
        )


def _floor(rig: Rig) -> Server:
    database_url, port = rig.postgres.create_database(), reserve_port()
    command = [sys.executable, "-m", floor.__name__, database_url, str(port)]
    process = Process(command, log=rig.postgres.folder / "floor.log")
    rig.callback(process.stop)
    process.start()
    wait_until("the floor to listen", lambda: "Uvicorn running" in process.tail())
    return Server(f"http://{HOST}:{port}", process.pid, database_url, "delivery")


def _start(rig: Rig) -> dict[str, Server]:
    def peer() -> Server:
        config = {("inbound_webhooks", "webhook_names"): "github"}
        return Server.of(rig.airflow_with_dag(venv=PEER, config=config), "api-server")

    def ours(name: str, process: str) -> Server:
        return Server.of(rig.airflow(rig.copy(original, name), webhook_servers=1), process)

    with ThreadPoolExecutor() as threads:
        starting = {"peer": threads.submit(peer), "floor": threads.submit(_floor, rig)}
        original = rig.airflow_with_dag().database_url
        for name, process in {"api": "api-server", "api again": "api-server", "alone": "webhooks-1"}.items():
            starting[name] = threads.submit(ours, name.replace(" ", "_"), process)
    return {name: future.result() for name, future in starting.items()}


def run() -> list[Figure]:
    cpu, database, p99 = defaultdict(list), defaultdict(list), defaultdict(list)
    with Rig() as rig:
        servers = _start(rig)
        for server in servers.values():
            server.send(BATCH, senders=8)  # Warms the caches and fills the pool.
        for name in interleaved(servers, ROUNDS):
            in_server, in_database = cpu_meter(servers[name].pid), cpu_meter(rig.postgres.process.pid)
            servers[name].send(BATCH)
            cpu[name].append(in_server() / BATCH)
            database[name].append(in_database() / BATCH)
        for name in interleaved(("peer", "api", "api again"), BURSTS):
            p99[name].append(percentile(servers[name].send(BURST, SENDERS), 0.99))
        for server in servers.values():
            server.check()

    def against(name: str, side: str, other: str, samples: dict[str, list[float]], at_most: float) -> Figure:
        control = ratio(samples["api again"], samples["api"])
        detail = f"{ms(samples[side])}, {other} {ms(samples[other])}"
        if samples is cpu:
            detail += f"; in PostgreSQL {ms(database[side])}, {other} {ms(database[other])}"
        return Figure(name, ratio(samples[side], samples[other]), control, at_most, "{:.2f}x", detail)

    return [
        against("CPU per delivery in the API server, to the peer", "api", "peer", cpu, 0.5),
        against("CPU per delivery under --apps webhooks, to the floor", "alone", "floor", cpu, 2.5),
        against(f"p99 answer with {SENDERS} senders, to the peer", "api", "peer", p99, 0.5),
    ]

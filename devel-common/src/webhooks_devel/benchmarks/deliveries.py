"""A delivery's CPU and answer time, against the peer and the floor; an unused one; a large one's memory."""

from __future__ import annotations

import functools
import json
import multiprocessing
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from webhooks_devel import github
from webhooks_devel.benchmarks import floor, load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, interleaved, ms, percentile, ratio
from webhooks_devel.benchmarks.rig import PEER, Rig, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.waiting import wait_until

ROUNDS, BATCH = 15, 40
LARGE = 6 * 2**20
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

    def send_unused(self, count: int) -> None:
        load.send(self.url, load.pull_requests("assigned", load.new_numbers(count)), "early")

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


def _growth(pid: int, work: Callable[[], object]) -> float:
    """Return by how many MiB the process's memory has peaked above where it was."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    work()
    return (peak() - before) / 1024


def _parsing(body: bytes) -> float:
    """With the body itself, which the server has to hold too."""
    return _growth(os.getpid(), lambda: json.loads(body)) + len(body) / 2**20


def _memory(*servers: Server) -> Figure:
    payload = github.pull_request("labeled", *load.new_numbers(1), label="preview", padded=True)
    one = json.dumps(payload)
    payload["copies"] = [json.loads(one.replace("my-org", f"org-{n}")) for n in range(LARGE // len(one))]
    request = load.request_for(payload)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        parsing = fresh.submit(_parsing, json.dumps(payload).encode()).result()
    grown = []
    for server in servers:
        server.sent += 1
        grown.append(_growth(server.pid, functools.partial(load.send, server.url, [request])))
    detail = f"{grown[0]:.0f} MiB, json.loads {parsing:.0f} MiB"
    return Figure(
        "Memory for a body of 6 MiB, to parsing it",
        grown[0] / parsing,
        grown[1] / parsing,
        2,
        "{:.2f}x",
        detail,
    )


def run() -> list[Figure]:
    cpu, database, p99 = defaultdict(list), defaultdict(list), defaultdict(list)
    with Rig() as rig:
        servers = _start(rig)
        for server in servers.values():
            server.send(BATCH, senders=8)  # Warms the caches and fills the pool.
        for name in interleaved([*servers, "unused"], ROUNDS):
            server = servers.get(name, servers["api"])
            in_server, in_database = cpu_meter(server.pid), cpu_meter(rig.postgres.process.pid)
            (server.send_unused if name == "unused" else server.send)(BATCH)
            cpu[name].append(in_server() / BATCH)
            database[name].append(in_database() / BATCH)
        for name in interleaved(("peer", "api", "api again"), BURSTS):
            p99[name].append(percentile(servers[name].send(BURST, SENDERS), 0.99))
        unused = "SELECT avg(pg_column_size(d.*)) FROM inbound_delivery d WHERE outcome = 'early'"
        stored = f"; {sql(servers['api'].database_url, unused) / 1000:.1f} KB stored"
        memory = _memory(servers["api"], servers["api again"])
        for server in servers.values():
            server.check()

    def against(name: str, side: str, other: str, samples: dict[str, list[float]], at_most: float) -> Figure:
        control = ratio(samples["api again"], samples["api"])
        detail = f"{ms(samples[side])}, {other} {ms(samples[other])}"
        if samples is cpu:
            detail += f"; in PostgreSQL {ms(database[side])}, {other} {ms(database[other])}"
        return Figure(name, ratio(samples[side], samples[other]), control, at_most, "{:.2f}x", detail)

    of_unused = against("CPU of a delivery that nothing uses, to one that starts", "unused", "api", cpu, 0.5)
    return [
        against("CPU per delivery in the API server, to the peer", "api", "peer", cpu, 0.3),
        against("CPU per delivery under --apps webhooks, to the floor", "alone", "floor", cpu, 2.5),
        against(f"p99 answer with {SENDERS} senders, to the peer", "api", "peer", p99, 0.5),
        replace(of_unused, detail=of_unused.detail + stored),
        memory,
    ]

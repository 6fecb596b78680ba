"""A delivery's CPU and answer time, against the peer, and a large delivery's memory."""

from __future__ import annotations

import functools
import json
import multiprocessing
import os
import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from webhooks_devel import github
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, interleaved, ms, percentile, ratio
from webhooks_devel.benchmarks.rig import PEER, Rig, sql
from webhooks_devel.live import LiveAirflow

ROUNDS, BATCH = 15, 40
LARGE = 6 * 2**20
BURSTS, BURST, SENDERS = 5, 320, 64


@dataclass
class Server:
    url: str
    pid: int
    database_url: str
    sent: int = 0

    @classmethod
    def of(cls, live: LiveAirflow, process: str) -> Server:
        live.start(process)
        return cls(live.urls[process], live.processes[process].pid, live.database_url)

    def send(self, count: int, senders: int = 1) -> list[float]:
        self.sent += count
        return load.send(self.url, load.pull_requests("labeled", load.new_numbers(count)), senders=senders)

    def check(self) -> None:
        check("Asset events", sql(self.database_url, "SELECT count(*) FROM asset_event"), self.sent)


def _start(rig: Rig) -> dict[str, Server]:
    def peer() -> Server:
        config = {("inbound_webhooks", "webhook_names"): "github"}
        return Server.of(rig.airflow_with_dag(venv=PEER, config=config), "api-server")

    def ours(name: str) -> Server:
        return Server.of(rig.airflow(rig.copy(original, name.replace(" ", "_"))), "api-server")

    with ThreadPoolExecutor() as threads:
        starting = {"peer": threads.submit(peer)}
        original = rig.airflow_with_dag().database_url
        starting |= {name: threads.submit(ours, name) for name in ("api", "api again")}
    return {name: future.result() for name, future in starting.items()}


def peak_growth(pid: int, work: Callable[[], object]) -> float:
    """Return by how many MiB the process's memory has peaked above where it was."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    work()
    return (peak() - before) / 1024


def _parsing(body: bytes) -> float:
    """With the body itself, which the server has to hold too."""
    return peak_growth(os.getpid(), lambda: json.loads(body)) + len(body) / 2**20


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
        grown.append(peak_growth(server.pid, functools.partial(load.send, server.url, [request])))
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
        for name in interleaved(servers, ROUNDS):
            server = servers[name]
            in_server, in_database = cpu_meter(server.pid), cpu_meter(rig.postgres.process.pid)
            server.send(BATCH)
            cpu[name].append(in_server() / BATCH)
            database[name].append(in_database() / BATCH)
        for name in interleaved(("peer", "api", "api again"), BURSTS):
            p99[name].append(percentile(servers[name].send(BURST, SENDERS), 0.99))
        memory = _memory(servers["api"], servers["api again"])
        for server in servers.values():
            server.check()

    def against(name: str, samples: dict[str, list[float]], at_most: float) -> Figure:
        control = ratio(samples["api again"], samples["api"])
        detail = f"{ms(samples['api'])}, peer {ms(samples['peer'])}"
        if samples is cpu:
            detail += f"; in PostgreSQL {ms(database['api'])}, peer {ms(database['peer'])}"
        return Figure(name, ratio(samples["api"], samples["peer"]), control, at_most, "{:.2f}x", detail)

    return [
        against("CPU per delivery in the API server, to the peer", cpu, 0.4),
        against(f"p99 answer with {SENDERS} senders, to the peer", p99, 0.5),
        memory,
    ]

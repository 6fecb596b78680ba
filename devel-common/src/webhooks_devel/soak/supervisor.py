"""Crashing Airflow's processes and its database, and starting again whatever has died."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator

import psutil
import sqlalchemy as sa

from webhooks_devel.databases import Postgres
from webhooks_devel.live import LiveAirflow
from webhooks_devel.soak.evidence import Outage

DATABASE = "database"

# What each kind of process logs when it is at work.
_READY = {
    "api": b"Uvicorn running on",
    "webhooks": b"Uvicorn running on",
    "scheduler": b"Adopting or resetting orphaned tasks",
    "dag": b"Processing files using up to",
}
# A scheduler whose loop has ended lingers until its tasks have, so this stands in for a liveness probe.
_GIVEN_UP = b"Exception when executing SchedulerJob"


class Supervisor:
    """It acts only in ``look``. Like systemd, it ends what a dead process left behind, tasks among them."""

    def __init__(self, airflow: LiveAirflow, database: Postgres) -> None:
        self.outages: list[Outage] = []
        self.memory: dict[str, list[float]] = {name: [] for name in airflow.processes}
        self._processes = {**airflow.processes, DATABASE: database.process}
        self._starting = set(airflow.processes)
        self._read_up_to = dict.fromkeys(self._processes, 0)
        self._sample_at = 0.0
        self._engine = sa.create_engine(airflow.database_url, poolclass=sa.NullPool)

    def crash(self, name: str) -> None:
        self.outages.append(Outage(name, killed=True, start=time.time()))
        # On SIGQUIT PostgreSQL drops everything, and recovers from its write-ahead log at the next start.
        self._processes[name].kill(signal.SIGQUIT if name == DATABASE else signal.SIGKILL)
        self._restart(name)

    @contextlib.contextmanager
    def all_killed(self) -> Iterator[None]:
        """Airflow's processes start again after the block."""
        for name in self.memory:
            self.outages.append(Outage(name, killed=True, start=time.time()))
        for name in self.memory:
            self._processes[name].stop()
        yield
        for name in self.memory:
            self._restart(name)

    def _restart(self, name: str) -> None:
        process = self._processes[name]
        process.stop()
        self.memory.get(name, []).clear()
        self._starting.add(name)
        self._read_up_to[name] = process.log.stat().st_size
        process.start()

    def look(self) -> bool:
        """Return whether everything is at work."""
        for name, process in self._processes.items():
            news = self._news(name)
            if not process.running or _GIVEN_UP in news:
                self.outages.append(Outage(name, killed=False, start=time.time()))
                self._restart(name)
            elif name in self._starting and self._is_ready(name, news):
                self._starting.remove(name)
                if name.startswith("scheduler"):
                    # Spares the wait of two minutes for the lease of one that died during a recovery.
                    self._execute("UPDATE webhook_job SET held_until = now()")
                for outage in self.outages:
                    if outage.process == name:
                        outage.end = min(outage.end, time.time())
        if time.monotonic() > self._sample_at:
            self._sample_at = time.monotonic() + 1
            for name in self.memory.keys() - self._starting:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.memory[name].append(
                        psutil.Process(self._processes[name].pid).memory_info().rss / 2**20
                    )
        return not self._starting

    def _is_ready(self, name: str, news: bytes) -> bool:
        # A pooler can go on refusing for a while after the database is back.
        return self._execute("SELECT 1") if name == DATABASE else _READY[name.partition("-")[0]] in news

    def _execute(self, statement: str) -> bool:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(statement)
        except sa.exc.DBAPIError:
            return False
        return True

    def _news(self, name: str) -> bytes:
        """Return the whole lines that a process has logged since the last look."""
        with self._processes[name].log.open("rb") as log:
            log.seek(self._read_up_to[name])
            lines = log.read().rpartition(b"\n")[0]
        self._read_up_to[name] += len(lines)
        return lines

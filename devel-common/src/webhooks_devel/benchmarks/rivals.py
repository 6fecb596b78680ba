"""Prefect and DBOS, each served from an environment of its own."""

from __future__ import annotations

import abc
import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import httpx

from webhooks_devel.benchmarks.rig import DBOS, PREFECT, Rig
from webhooks_devel.marks import FOLDER_VARIABLE, Marks
from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.waiting import TIMEOUT, wait_until


class Rival(abc.ABC):
    """``start`` and ``cancel`` send a request, and return when they sent it."""

    def __init__(self, rig: Rig, program: str) -> None:
        self._home = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="webhooks-rival-")))
        shutil.copyfile(Path(__file__).with_name(program), self._home / program)
        self.marks = Marks(self._home)
        self._port = reserve_port()
        self._url = f"http://{HOST}:{self._port}"
        self._api = rig.enter_context(httpx.Client(base_url=self._url, trust_env=False, timeout=TIMEOUT))
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "DBOS"))}
        self._env |= {"PYTHONPATH": str(Path(__file__).parents[2]), FOLDER_VARIABLE: str(self._home)}
        self._processes: list[Process] = []
        rig.callback(self.stop)

    @abc.abstractmethod
    def start(self, number: int) -> float: ...

    @abc.abstractmethod
    def cancel(self, number: int, run: str) -> float: ...

    def stop(self) -> None:
        while self._processes:
            self._processes.pop().stop()

    def _serve(self, name: str, is_ready: Callable[[], object], *command: str | Path) -> None:
        process = Process(command, log=self._home / f"{name}.log", env=self._env)
        self._processes.append(process)
        process.start()

        def answers() -> object:
            if not process.running:
                raise RuntimeError(f"The rival's {name} exited\n{process.tail()}")
            with contextlib.suppress(httpx.TransportError):
                return is_ready()
            return False

        wait_until(f"the rival's {name}", answers)

    def _post(self, path: str, body: object = None) -> float:
        sent = time.time()
        self._api.post(path, json=body).raise_for_status()
        return sent


class Prefect(Rival):
    def __init__(self, rig: Rig, flow: str) -> None:
        super().__init__(rig, "prefect_flows.py")
        rig.postgres.create_database("prefect")
        self._env |= {
            "PREFECT_HOME": str(self._home),
            "PREFECT_API_URL": f"{self._url}/api",
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": rig.postgres.url("prefect", "asyncpg"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        }
        server = (PREFECT / "bin" / "prefect", "server", "start", "--host", HOST, "--port", str(self._port))
        self._serve("server", lambda: self._api.get("/api/health").is_success, *server)
        self._serve("runner", self._is_polled, PREFECT / "bin" / "python", "prefect_flows.py", flow)

    def _is_polled(self) -> bool:
        return [found["status"] for found in self._api.post("/api/deployments/filter").json()] == ["READY"]

    def start(self, number: int) -> float:
        event = {"id": str(uuid.uuid4()), "occurred": datetime.now(UTC).isoformat(), "event": "labeled"}
        return self._post("/api/events", [event | {"resource": {"prefect.resource.id": str(number)}}])

    def cancel(self, number: int, run: str) -> float:
        return self._post(f"/api/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})


class Dbos(Rival):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "dbos_app.py")
        rig.postgres.create_database("dbos")
        self._env["BENCH_DATABASE_URL"] = rig.postgres.url("dbos", "psycopg")
        server = (DBOS / "bin" / "uvicorn", "dbos_app:app", "--host", HOST, "--port", str(self._port))
        self._serve("server", lambda: self._api.get("/openapi.json").is_success, *server)

    def start(self, number: int) -> float:
        return self._post(f"/start/{number}")

    def cancel(self, number: int, run: str) -> float:
        return self._post(f"/cancel/{run}")

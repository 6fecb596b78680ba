"""A real Airflow on loopback, for tests, benchmarks and the demo."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

from webhooks_devel import waiting
from webhooks_devel.environment import Config, can_clean_up_assets, isolated_environment
from webhooks_devel.github import SECRET, GitHubSender
from webhooks_devel.marks import FOLDER_VARIABLE, Marks
from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.rest import Json, RestClient
from webhooks_devel.status_hosts import GitHubStatuses
from webhooks_devel.waiting import TIMEOUT

T = TypeVar("T")

# Each user has the role of the same name.
PASSWORDS = {"admin": "admin", "viewer": "viewer"}

_CONFIG: Config = {
    ("api", "host"): HOST,
    ("api", "workers"): 1,
    ("core", "dag_discovery_safe_mode"): False,
    ("core", "executor"): "LocalExecutor",
    ("core", "simple_auth_manager_users"): ",".join(f"{user}:{user}" for user in PASSWORDS),
    ("email", "email_backend"): "webhooks_devel.emails.leave_mark",
    # A file is parsed when it is new or has changed, and for callbacks.
    ("dag_processor", "min_file_process_interval"): 24 * 3600,
    ("dag_processor", "print_stats_interval"): 0,
    ("dag_processor", "refresh_interval"): 5,
    # A loaded machine must not look like a fault.
    ("core", "dagbag_import_timeout"): 150,
    ("dag_processor", "dag_file_processor_timeout"): 180,
    ("scheduler", "scheduler_health_check_threshold"): 120,
    ("workers", "execution_api_timeout"): 60,
}


class LiveAirflow:
    """
    As a context manager it migrates, starts, waits until every Dag file is parsed, and stops at the end.

    The processes are named ``api-server``, ``dag-processor``, ``triggerer``, ``scheduler-1`` and up, and
    ``webhooks-1`` and up.

    :param dags: Files, and folders whose ``*.py`` are taken. They are copied to ``dags_folder``. Each must
        define a Dag or fail to import, unless its name starts with an underscore.
    :param webhooks: Names with their connections' extras; the secret is ``SECRET``. ``None`` for extras lists
        the name without a connection.
    :param connections: Connection ids with their fields. They go into the environment.
    :param home: Becomes ``AIRFLOW_HOME`` and is kept. The default is a temporary folder.
    """

    def __init__(
        self,
        database_url: str,
        *,
        dags: Iterable[Path] = (),
        webhooks: Mapping[str, Json | None] | None = None,
        connections: Mapping[str, Json] | None = None,
        config: Config | None = None,
        env: Mapping[str, str] | None = None,
        schedulers: int = 1,
        triggerer: bool = False,
        webhook_servers: int = 0,
        venv: Path = Path(sys.prefix),
        home: Path | None = None,
    ) -> None:
        self.database_url = database_url
        self._home_is_temporary = home is None
        self.home = (home or Path(tempfile.mkdtemp(prefix="webhooks-airflow-"))).absolute()
        self.dags_folder = self.home / "dags"
        self.marks = Marks(self.home / "marks")
        self._airflow = venv.absolute() / "bin" / "airflow"
        self._write_home(dags)

        self.urls: dict[str, str] = {}
        self.processes: dict[str, Process] = {}
        self._expected: set[str] = set()
        self._clients: dict[str, RestClient] = {}
        port = reserve_port()
        self.url = f"http://{HOST}:{port}"
        webhooks = {"github": {}} if webhooks is None else webhooks
        # The example Dags report through this connection.
        self.statuses = GitHubStatuses()
        self.statuses.poll_seconds = 0.2  # Benchmarks have many of these at once.
        self.statuses.__enter__()
        connections = {"github_default": self.statuses.app_connection, **(connections or {})}
        self.env = self._build_env(webhooks, connections, config or {}) | dict(env or {})
        self.github = GitHubSender(self.url)

        self._add_server("api-server", port)
        self.add_process("dag-processor", "dag-processor")
        for number in range(1, schedulers + 1):
            self.add_process(f"scheduler-{number}", "scheduler", "--skip-serve-logs")
        if triggerer:
            self.add_process("triggerer", "triggerer", "--skip-serve-logs")
        for number in range(1, webhook_servers + 1):
            self._add_server(f"webhooks-{number}", reserve_port(), "--apps", "webhooks")

    def _write_home(self, dags: Iterable[Path]) -> None:
        for folder in (self.dags_folder, self.marks.folder):
            folder.mkdir(parents=True, exist_ok=True)
        (self.home / "simple_auth_manager_passwords.json.generated").write_text(json.dumps(PASSWORDS))
        files = [file for path in dags for file in (path.glob("*.py") if path.is_dir() else [path])]
        if len({file.name for file in files}) < len(files):
            raise ValueError(f"Two Dag files have the same name: {sorted(file.name for file in files)}")
        for file in files:
            shutil.copyfile(file, self.dags_folder / file.name)

    def _build_env(
        self, webhooks: Mapping[str, Json | None], connections: Mapping[str, Json], config: Config
    ) -> dict[str, str]:
        own: dict[tuple[str, str], object] = {
            ("api", "base_url"): self.url,
            ("core", "execution_api_server_url"): f"{self.url}/execution/",
            ("webhooks", "names"): ",".join(webhooks),
        }
        if not can_clean_up_assets(self.database_url):
            own["scheduler", "parsing_cleanup_interval"] = 24 * 3600
        env = isolated_environment(self.home, self.database_url, {**_CONFIG, **own, **config})
        env["PATH"] = os.pathsep.join([str(self._airflow.parent), *os.get_exec_path()])
        env["PYTHONUNBUFFERED"] = "1"
        env[FOLDER_VARIABLE] = str(self.marks.folder)
        of_webhooks = {
            f"webhook_{name}": {"conn_type": "inbound_webhook", "password": SECRET, "extra": extra}
            for name, extra in webhooks.items()
            if extra is not None
        }
        for conn_id, fields in {**of_webhooks, **connections}.items():
            env[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps(fields)
        return env

    def add_process(self, name: str, *args: str, env: Mapping[str, str] | None = None) -> None:
        """Name one more ``airflow ARGS`` process. It runs after ``start``."""
        log = self.home / f"{name}.log"
        self.processes[name] = Process([self._airflow, *args], log=log, env=self.env | dict(env or {}))

    def _add_server(self, name: str, port: int, *args: str) -> None:
        self.urls[name] = f"http://{HOST}:{port}"
        self.add_process(name, "api-server", "--port", str(port), *args)

    def __enter__(self) -> Self:
        try:
            self.cli("db", "migrate")
            self.start()
            self.wait_for_dags()
        except BaseException as error:
            if isinstance(error, httpx.HTTPError):
                error.add_note(self.processes["api-server"].tail())
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, *names: str) -> None:
        """Start the named processes, or all, and wait until the servers among them answer."""
        names = names or tuple(self.processes)
        for name in names:
            self.processes[name].start()
            self._expected.add(name)
        for name in self.urls.keys() & names:
            self.wait_until(f"{name} to answer", functools.partial(_answers, self.urls[name]))

    def kill(self, name: str, signum: signal.Signals = signal.SIGKILL) -> None:
        """End one process as a crash would: its children, tasks among them, live on."""
        self._expected.discard(name)
        self.processes[name].kill(signum)

    def stop(self, *names: str) -> None:
        """End the named processes, or all, with their children."""
        for name in names or tuple(reversed(self.processes)):
            self._expected.discard(name)
            self.processes[name].stop()

    def restart(self, name: str) -> None:
        self.stop(name)
        self.start(name)

    def close(self) -> None:
        self.stop()
        self.github.http.close()
        self.statuses.__exit__()
        for client in self._clients.values():
            client.http.close()
        if self._home_is_temporary:
            shutil.rmtree(self.home, ignore_errors=True)

    def cli(self, *args: str, check: bool = True, stdin: str = "") -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [self._airflow, *args], env=self.env, input=stdin, capture_output=True, text=True, timeout=TIMEOUT
        )
        if check and done.returncode:
            raise RuntimeError(f"airflow {' '.join(args)} failed\n{done.stdout}{done.stderr}")
        return done

    def login(self, user: str) -> RestClient:
        if user not in self._clients:
            self._clients[user] = RestClient(self.url, user, PASSWORDS[user])
        return self._clients[user]

    @property
    def api(self) -> RestClient:
        return self.login("admin")

    def wait_until(self, description: str, predicate: Callable[[], T | None], timeout: float = TIMEOUT) -> T:
        """Return the predicate's first true value. Gives up at once when a process has died."""

        def check() -> T | None:
            for name in tuple(self._expected):
                if not self.processes[name].running and name in self._expected:
                    tail = self.processes[name].tail(60)
                    raise RuntimeError(f"{name} exited while waiting for {description}\n{tail}")
            return predicate()

        try:
            return waiting.wait_until(description, check, timeout)
        except TimeoutError as error:
            error.add_note("\n".join(process.tail() for process in self.processes.values()))
            raise

    def _wait_for_value(
        self, what: str, read: Callable[[], Any], wanted: tuple[Any, ...], timeout: float
    ) -> None:
        try:
            self.wait_until(
                f"{what} to be {' or '.join(map(str, wanted))}", lambda: read() in wanted, timeout
            )
        except TimeoutError as error:
            error.add_note(f"{what} is {read()}")
            raise

    def wait_for_dags(self) -> None:
        """Wait until every file in ``dags_folder`` has given a Dag or an import error."""

        def unparsed() -> list[str]:
            parsed = {dag["relative_fileloc"] for dag in self.api.dags()} | self.api.import_errors().keys()
            return sorted({file.name for file in self.dags_folder.glob("[!_]*.py")} - parsed)

        self._wait_for_value("the list of files without a Dag", unparsed, ([],), TIMEOUT)

    def wait_for_run(self, dag_id: str, run_id: str, *states: str, timeout: float = TIMEOUT) -> Json:
        """Return the run once it is in one of the states; by default, once it has ended."""
        states = states or ("success", "failed")
        what = f"run {run_id} of {dag_id}"
        self._wait_for_value(what, lambda: self.api.run(dag_id, run_id)["state"], states, timeout)
        return self.api.run(dag_id, run_id)

    def wait_for_task(
        self, dag_id: str, run_id: str, task_id: str, *states: str, timeout: float = TIMEOUT
    ) -> None:
        what = f"task {task_id} in run {run_id} of {dag_id}"
        self._wait_for_value(what, lambda: self.api.task_states(dag_id, run_id).get(task_id), states, timeout)

    def wait_for_mark(self, name: str, count: int = 1, timeout: float = TIMEOUT) -> list[Any]:
        self.wait_for_callback(
            f"{count} of the mark {name}", lambda: len(self.marks.read(name)) >= count, timeout
        )
        return self.marks.read(name)

    def wait_for_callback(self, what: str, predicate: Callable[[], T | None], timeout: float = TIMEOUT) -> T:
        """A callback that comes while its file is being parsed waits for the next parse, so ask for one."""
        with contextlib.suppress(TimeoutError):
            return self.wait_until(what, predicate, timeout / 2)
        for file in self.dags_folder.glob("*.py"):
            file.touch()
        return self.wait_until(what, predicate, timeout / 2)

    def task_log(self, dag_id: str, run_id: str, task_id: str) -> str:
        """Return the JSON lines of every try, from disk: no log server runs here."""
        folder = self.home / "logs" / f"dag_id={dag_id}" / f"run_id={run_id}" / f"task_id={task_id}"
        return "".join(file.read_text() for file in sorted(folder.rglob("*.log")))

    def wait_for_log(self, dag_id: str, run_id: str, task_id: str, start: str) -> str:
        """Return the first message in a task's log that has this start."""
        what = f"{start!r} in the log of {task_id} in run {run_id} of {dag_id}"
        return self.wait_until(what, lambda: _message(self.task_log(dag_id, run_id, task_id), start))

    def wait_for_callback_log(self, dag_file: str, start: str) -> str:
        """Likewise for the log that the Dag processor keeps of a file and its callbacks."""

        def read() -> str:
            files = (self.home / "logs" / "dag_processor").rglob(f"{dag_file}.log")
            return "".join(file.read_text() for file in files)

        return self.wait_for_callback(f"{start!r} in the log of {dag_file}", lambda: _message(read(), start))

    def wait_for_run_of(self, dag_id: str, delivery_id: str) -> str:
        """Return the id of the run that a delivery starts, once it has left ``queued``."""
        read: set[str] = set()

        def find() -> str | None:
            # Airflow 3.3 answers 500 for the events of a run that is still queued.
            for run_id in {run["dag_run_id"] for run in self.api.runs(dag_id) if run["start_date"]} - read:
                read.add(run_id)
                events = self.api.run_events(dag_id, run_id)
                if any(event["extra"].get("delivery_id") == delivery_id for event in events):
                    return run_id
            return None

        return self.wait_until(f"a run of {dag_id} for delivery {delivery_id}", find)


def _message(log: str, start: str) -> str | None:
    # What follows the last newline is still being written.
    messages = (str(json.loads(line).get("event")) for line in log.split("\n")[:-1])
    return next((message for message in messages if message.startswith(start)), None)


def _answers(url: str) -> bool:
    try:
        httpx.get(f"{url}/api/v2/version", trust_env=False)
    except httpx.TransportError:
        return False
    return True

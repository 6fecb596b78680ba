"""Throwaway database servers, each in a temporary folder and on a loopback port of its own."""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib.util
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.waiting import wait_until

# Neither server should run as root, and PostgreSQL refuses to.
_USER = "nobody" if os.geteuid() == 0 else ""

PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin") or ""


class DatabaseServer(abc.ABC):
    """As a context manager it starts, and is removed at the end. ``url`` answers before it starts."""

    name: str

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix=f"webhooks-{self.name}-")
        self.folder = Path(self._temporary.name)
        self._numbers = itertools.count(1)

    @classmethod
    @abc.abstractmethod
    def is_installed(cls) -> bool: ...

    @abc.abstractmethod
    def url(self, database: str) -> str: ...

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None:
        """Shut down, and keep the data for the next ``start``."""

    def create_database(self, name: str | None = None) -> str:
        """Create an empty database and return its URL."""
        name = name or f"database_{next(self._numbers)}"
        self._create(name)
        return self.url(name)

    @abc.abstractmethod
    def _create(self, database: str) -> None: ...

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        self.stop()
        self._temporary.cleanup()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SQLite(DatabaseServer):
    name = "sqlite"

    @classmethod
    def is_installed(cls) -> bool:
        return True

    def url(self, database: str) -> str:
        return f"sqlite:///{self.folder / database}.db"

    def start(self) -> None:
        """SQLite has no server."""

    def stop(self) -> None:
        """SQLite has no server."""

    def _create(self, database: str) -> None:
        (self.folder / f"{database}.db").touch(exist_ok=False)


class _NetworkServer(DatabaseServer):
    _system_database: str

    def __init__(self, *, durable: bool = False) -> None:
        """``durable`` keeps fsync on, as benchmarks and crash tests need."""
        super().__init__()
        self.port = reserve_port()
        self._durable = durable
        self._password = secrets.token_hex(16)
        self._data = self.folder / "data"
        if _USER:
            shutil.chown(self.folder, _USER)

    @abc.abstractmethod
    def _initialize(self) -> None: ...

    @abc.abstractmethod
    def _build_process(self) -> Process: ...

    @functools.cached_property
    def process(self) -> Process:
        return self._build_process()

    def start(self) -> None:
        if not self._data.exists():
            self._initialize()
        self.process.start()
        wait_until(f"{self.name} to take connections", self._answers, interval=0.05)

    def stop(self) -> None:
        if self._data.exists():
            self.process.stop()

    def _answers(self) -> bool:
        if not self.process.running:
            raise RuntimeError(f"{self.name} exited\n{self.process.tail()}")
        try:
            self._execute("SELECT 1")
        except sa.exc.OperationalError:
            return False
        return True

    def _execute(self, statement: str) -> None:
        url = self.url(self._system_database)
        with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as admin:
            admin.exec_driver_sql(statement)

    def _run(self, *command: str | Path) -> None:
        done = subprocess.run(command, cwd=self.folder, user=_USER or None, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed\n{done.stdout}{done.stderr}")

    def _write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        if _USER:
            shutil.chown(path, _USER)
        return path


class Postgres(_NetworkServer):
    name = "postgres"
    _system_database = "postgres"

    @staticmethod
    def _find(program: str) -> str:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
        return shutil.which(program, path=os.pathsep.join([*map(str, debian), *os.get_exec_path()])) or ""

    @classmethod
    def is_installed(cls) -> bool:
        return bool(cls._find("initdb") and cls._find("postgres"))

    def url(self, database: str, driver: str | None = None) -> str:
        """``driver`` is for an Airflow in another environment; the default is the one installed here."""
        driver = driver or ("psycopg" if importlib.util.find_spec("psycopg") else "psycopg2")
        return f"postgresql+{driver}://airflow:{self._password}@{HOST}:{self.port}/{database}"

    def _create(self, database: str) -> None:
        self._execute(f'CREATE DATABASE "{database}"')

    @contextlib.contextmanager
    def behind_pgbouncer(self, url: str) -> Iterator[str]:
        """Give the URL of the same database through PgBouncer in transaction mode."""
        port = reserve_port()
        options = {
            "listen_addr": HOST,
            "listen_port": port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            "max_client_conn": 300,
            "server_login_retry": 1,
        }
        users = self._write("pgbouncer.users", f'"airflow" "{self._password}"\n')
        options |= {"auth_type": "plain", "auth_file": users}
        lines = ["[databases]", f"* = host={HOST} port={self.port}", "[pgbouncer]"]
        ini = self._write("pgbouncer.ini", "\n".join([*lines, *(f"{k} = {v}" for k, v in options.items())]))
        pooler = Process([PGBOUNCER, ini], log=self.folder / f"pgbouncer-{port}.log", user=_USER)
        pooler.start()
        try:
            wait_until("PgBouncer to start", lambda: "process up" in pooler.tail(), interval=0.05)
            yield sa.make_url(url).set(port=port).render_as_string(hide_password=False)
        finally:
            pooler.stop()

    def _initialize(self) -> None:
        self._run(
            self._find("initdb"),
            f"--pgdata={self._data}",
            f"--pwfile={self._write('password', self._password)}",
            *["--username=airflow", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"],
        )

    def _build_process(self) -> Process:
        options = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        options |= {"max_connections": 300, "timezone": "UTC"}
        if not self._durable:
            options |= {"fsync": "off", "full_page_writes": "off", "synchronous_commit": "off", "jit": "off"}
        return Process(
            [self._find("postgres"), "-D", self._data, *(f"--{k}={v}" for k, v in options.items())],
            log=self.folder / "postgres.log",
            user=_USER,
            stop_signal=signal.SIGINT,
        )


class MariaDB(_NetworkServer):
    name = "mariadb"
    _system_database = "mysql"

    @staticmethod
    def _find(program: str) -> str:
        return shutil.which(program) or shutil.which(program, path="/usr/sbin") or ""

    @classmethod
    def is_installed(cls) -> bool:
        return bool(cls._find("mariadbd") and importlib.util.find_spec("MySQLdb"))

    def url(self, database: str) -> str:
        return f"mysql+mysqldb://airflow:{self._password}@{HOST}:{self.port}/{database}?charset=utf8mb4"

    def _create(self, database: str) -> None:
        self._execute(f"CREATE DATABASE `{database}` CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci")

    def _options(self) -> list[str]:
        options = ["--no-defaults", f"--datadir={self._data}", "--skip-name-resolve"]
        return options if self._durable else [*options, "--innodb-flush-log-at-trx-commit=0"]

    def _initialize(self) -> None:
        self._run(self._find("mariadb-install-db"), *self._options(), "--skip-test-db")

    def _build_process(self) -> Process:
        grant = f"GRANT ALL ON *.* TO airflow@'{HOST}' IDENTIFIED BY '{self._password}';\n"
        return Process(
            [
                self._find("mariadbd"),
                *self._options(),
                f"--bind-address={HOST}",
                f"--port={self.port}",
                f"--socket={self.folder / 'socket'}",
                f"--init-file={self._write('init.sql', grant)}",
                "--character-set-server=utf8mb4",
                "--explicit-defaults-for-timestamp=1",
            ],
            log=self.folder / "mariadb.log",
            user=_USER,
            stop_signal=signal.SIGTERM,
        )


SERVERS: dict[str, type[DatabaseServer]] = {"sqlite": SQLite, "postgres": Postgres, "mariadb": MariaDB}

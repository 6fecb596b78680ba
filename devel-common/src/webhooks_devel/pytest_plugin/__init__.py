"""
Binds a pytest process to one database and one Airflow home, before anything imports Airflow.

So no module of this plugin imports Airflow at its top.
"""

from __future__ import annotations

import compileall
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from webhooks_devel.databases import SERVERS, DatabaseServer, Postgres
from webhooks_devel.environment import LINE, ROOT, Config, isolated_environment

pytest_plugins = [f"{__name__}.{module}" for module in ("selection", "in_process", "live")]

SERVER = pytest.StashKey[DatabaseServer]()
DATABASE = "in_process"
DEFAULT_SERVER = "postgres" if Postgres.is_installed() else "sqlite"

_CONFIG: Config = {("webhooks", "names"): "github", ("database", "sql_alchemy_max_overflow"): 50}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--db", choices=SERVERS, default=DEFAULT_SERVER, help="The database to test on.")
    parser.addoption("--again", action="store_true", help="Repeat only the database tests, on another --db.")
    parser.addoption("--cases", type=int, help="Run only so many cases of each test that uses the database.")
    parser.addoption("--screenshots", action="store_true", help="Save the pages that the browser tests see.")
    parser.addoption("--no-skips", action="store_true", help="Fail if something needed is not installed.")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    kind = SERVERS[early_config.known_args_namespace.db]
    if not kind.is_installed():
        raise pytest.UsageError(f"{kind.name} or its driver is not installed: see docs/contributing.md")
    server = early_config.stash[SERVER] = kind()
    home = tempfile.TemporaryDirectory(prefix="webhooks-home-")
    early_config.add_cleanup(home.cleanup)
    early_config.add_cleanup(server.close)
    environment = isolated_environment(Path(home.name), server.url(DATABASE), _CONFIG)
    os.environ.clear()
    os.environ.update(environment)
    gc.set_threshold(50_000)  # At the default, a tenth of the time goes to walking Airflow's modules.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under PYTHONDONTWRITEBYTECODE, each process and each task would compile the sources anew.
    for sources in ROOT.glob("*/src"):
        compileall.compile_dir(sources, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)  # The tests get bytecode too.
        collected = yield
    gc.freeze()  # What has been imported stays, so no collection needs to walk it.
    return collected


def pytest_configure() -> None:
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("seeded")


def pytest_report_header(config: pytest.Config) -> str:
    return f"Airflow {LINE} on {config.option.db}"

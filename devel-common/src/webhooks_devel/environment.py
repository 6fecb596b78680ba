"""Where the project lies, and the environment that keeps an Airflow away from the developer's own."""

from __future__ import annotations

import base64
import importlib.metadata
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
EXAMPLE_DAGS = ROOT / "devel-common" / "dags"
TEST_DAGS = ROOT / "devel-common" / "tests" / "dags"
SHARED_PAYLOADS = ROOT.parent / "shared" / "payloads"

LINE = ".".join(importlib.metadata.version("apache-airflow-core").split(".")[:2])

Config = Mapping[tuple[str, str], object]


def config_variables(config: Config) -> dict[str, str]:
    return {f"AIRFLOW__{section}__{key}".upper(): str(value) for (section, key), value in config.items()}


def can_clean_up_assets(dialect_or_url: str) -> bool:
    """Airflow 3.3 does it with ``WITH ... DELETE``, which MariaDB lacks, and its scheduler then exits."""
    return not (LINE == "3.3" and dialect_or_url.startswith("mysql"))


def isolated_environment(home: Path, database_url: str, config: Config) -> dict[str, str]:
    """Return this process's environment, with every Airflow variable replaced."""
    inherited = {k: v for k, v in os.environ.items() if not k.lstrip("_").startswith("AIRFLOW")}
    defaults: Config = {
        ("api_auth", "jwt_secret"): secrets.token_hex(32),
        ("api", "secret_key"): secrets.token_hex(32),
        ("core", "dags_are_paused_at_creation"): False,
        ("core", "fernet_key"): base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
        ("core", "hostname_callable"): "socket.gethostname",
        ("core", "load_examples"): False,
        ("core", "min_serialized_dag_update_interval"): 0,
        ("database", "sql_alchemy_conn"): database_url,
        ("logging", "colored_console_log"): False,
    }
    return inherited | {"AIRFLOW_HOME": str(home)} | config_variables({**defaults, **config})

"""Run by ``test_uninstalling``, in an environment without the package. Prints what Airflow then does."""

import importlib.util
import json
from datetime import timedelta

import time_machine
from airflow._shared.timezones import timezone
from airflow.api_fastapi.app import create_app
from airflow.utils.session import create_session
from fastapi.testclient import TestClient

from webhooks_devel.commands import airflow
from webhooks_devel.components import Scheduler

seen = {"installed": bool(importlib.util.find_spec("airflow_webhooks"))}
with create_session(scoped=False) as session:
    scheduler = Scheduler(session)
    scheduler.step(2, timers=True)
    seen["queued"] = [workload.ti.dag_id for workload in scheduler.executor.workloads]
    with time_machine.travel(timezone.utcnow() + timedelta(hours=2)):
        scheduler.step(2, timers=True)
    seen["queued_after_the_deadline"] = [workload.ti.dag_id for workload in scheduler.executor.workloads]

client = TestClient(create_app("core"))
client.headers["Authorization"] = f"Bearer {client.get('/auth/token').json()['access_token']}"
paths = ("dags/preview/details", "dags/preview/tasks", "dags/~/dagRuns/~/taskInstances", "dagWarnings")
paths += ("assets", "assets/events", "connections", "eventLogs")
seen["refused"] = [path for path in paths if not client.get(f"/api/v2/{path}").is_success]
seen["warnings"] = client.get("/api/v2/dagWarnings").json()["total_entries"]

commands = (
    ("db", "check-migrations", "-t", 1),
    ("db", "clean", "-y", "--skip-archive", "--clean-before-timestamp", "2020-01-01"),
    ("dags", "delete", "-y", "preview"),
)
seen["failed"] = [command for command in commands if airflow(*command).failure]
print(json.dumps(seen))

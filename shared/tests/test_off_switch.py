"""An Airflow whose seams are switched off, and what it leaves for one that has them back."""

import json
import os
import subprocess
import sys

import pytest

from airflow_webhooks.shared import seams
from webhooks_devel import github
from webhooks_devel.dags import preview
from webhooks_devel.stage import Stage

FILES = {
    "plain": "DAG('plain')",
    "ours": "from airflow_webhooks.sdk import get_webhook_delivery",
    "airflows": "from airflow.sdk import WebhookMatch",
    "module": "from airflow_webhooks.sdk.topics import WebhookTopic; WebhookTopic('github/*/push')",
    "decorator": "with DAG('d'): task.webhook_wait(task_id='w', webhook='github')(lambda: {})()",
    "preview": "from airflow.sdk import WebhookTopic",
}

PROGRAM = """
import json, os, sys
from pathlib import Path

from airflow.api_fastapi.app import create_app
from airflow.dag_processing.collection import update_dag_parsing_results_in_db
from airflow.dag_processing.dagbag import DagBag
from airflow.utils.session import create_session
from fastapi.testclient import TestClient

from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.shared import seams
from webhooks_devel import github

folder = Path(sys.argv[1])
errors = {Path(file).name: error for file, error in DagBag(folder, safe_mode=False).import_errors.items()}
with create_session() as session:
    stored = {("dags-folder", name): error for name, error in errors.items()}
    update_dag_parsing_results_in_db(
        "dags-folder", None, [], stored, 0, set(), session, files_parsed=set(stored)
    )
    session.commit()
    problems = [result.message for result in check_installation(session=session) if result.level == "problem"]
client, outcomes = TestClient(create_app("webhooks")), []
for payload in json.load(sys.stdin):
    body, headers = github.sign(payload)
    outcomes.append(client.post("/webhooks/github", content=body, headers=headers).status_code)
attached = sorted(seam.target for seam in seams.declared() if seam.attached)
(folder / "result.json").write_text(json.dumps([errors, problems, outcomes, attached]))
os._exit(0)
"""


def test_dags_name_the_switch_and_deliveries_act_afterwards(
    session, sync_dags, scheduler, settings, monkeypatch, tmp_path
):
    settings(names="github")
    connection = {"conn_type": "inbound_webhook", "password": github.SECRET}
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))
    for name, code in FILES.items():
        (tmp_path / f"{name}.py").write_text(f"from airflow.sdk import DAG, task\n{code}\n")
    stage, dag = Stage(session), preview()
    dag.relative_fileloc = "preview.py"
    sync_dags(dag)
    stage.send(github.pull_request("labeled", 7, label="preview"))
    scheduler.step()
    session.commit()

    payloads = [github.pull_request("closed", 7), github.pull_request("labeled", 8, label="preview")]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path],
        input=json.dumps(payloads),
        env=os.environ | {seams.OFF_SWITCH: "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    errors, problems, statuses, attached = json.loads((tmp_path / "result.json").read_text())
    assert {name: seams.OFF_SWITCH in error for name, error in errors.items()} == {
        f"{name}.py": True for name in FILES if name != "plain"
    }, errors
    assert [problem for problem in problems if seams.OFF_SWITCH in problem] == [seams.SWITCHED_OFF]
    assert attached == ["airflow.api_fastapi.app:create_app", "airflow.sdk:__getattr__"]
    assert statuses == [202, 202]
    session.expire_all()
    assert stage.run_states() == ["running"]

    sync_dags(dag)
    scheduler.step(4)
    assert stage.run_states() == ["failed", "running"]


@pytest.mark.parametrize(("value", "is_off"), [("", False), ("0", False), ("False", False), ("True", True)])
def test_the_switchs_values(value, is_off, monkeypatch):
    monkeypatch.setenv(seams.OFF_SWITCH, value)
    assert seams.is_switched_off() is is_off

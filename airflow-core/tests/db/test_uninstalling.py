import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from airflow.sdk import WebhookMatch

from webhooks_devel.commands import airflow
from webhooks_devel.dags import CLOSED, PUSHED, preview
from webhooks_devel.environment import ROOT
from webhooks_devel.github import pull_request


@pytest.fixture
def stock_python(tmp_path):
    """The interpreter of an environment that has every package of this one but ours."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "airflow_webhooks" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "bin" / "python"


def test_airflow_works_on_what_the_package_leaves(
    stock_python, sync_dags, stage, make_wait, trigger_run, scheduler, session
):
    assert airflow("webhooks", "add", "gitea").failure == ""
    make_wait(timeout=60)
    sync_dags(preview(cancel_on=[CLOSED, WebhookMatch("unlisted")], deploy={"cancel_on": PUSHED}))
    stage.send(pull_request("labeled", 7, label="preview"))
    trigger_run("preview")
    env = os.environ | {
        "PYTHONPATH": str(ROOT / "devel-common" / "src"),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
    }
    script = Path(__file__).with_name("stock_airflow.py")
    done = subprocess.run([stock_python, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "installed": False,
        "queued": ["preview"],
        "queued_after_the_deadline": ["preview", "waiter"],
        "refused": [],
        "warnings": 1,
        "failed": [],
    }

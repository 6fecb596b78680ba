"""The package as users get it: beside a stock Airflow, in a new environment outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from webhooks_devel.demo import previews
from webhooks_devel.demo.story import Story
from webhooks_devel.environment import EXAMPLE_DAGS, LINE, ROOT, isolated_environment
from webhooks_devel.live import LiveAirflow

pytestmark = pytest.mark.live

UV = ROOT / ".venvs" / "uv" / "bin" / "uv"
PINS = ROOT / "devel-common" / "requirements"

HASH_A_PLAIN_DAG = """
import json
import sys
from datetime import datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, Asset, TaskGroup, task
from airflow.serialization.serialized_objects import LazyDeserializedDAG

@task(outlets=[Asset("doubled")])
def double(number):
    return number * 2

with DAG(
    "plain",
    schedule=Asset("orders") | (Asset("prices") & Asset("rates")),
    start_date=datetime(2026, 1, 1),
    default_args={"retries": 2, "retry_delay": timedelta(minutes=1)},
) as dag:
    setup = BashOperator(task_id="setup", bash_command="true")
    with TaskGroup("work", default_args={"owner": "ada"}) as work:
        double.expand(number=double.override(task_id="first").expand(number=[1, 2]))
        BashOperator.partial(task_id="each").expand_kwargs([{"bash_command": "true"}])
    setup >> work >> BashOperator(task_id="teardown", bash_command="true").as_teardown(setups=setup)

ours = [module.__file__ for name, module in sys.modules.items() if name.startswith("airflow_webhooks.")]
print(json.dumps([LazyDeserializedDAG.from_dag(dag).hash, ours]))
"""


def run(*command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(UV, "build", "--wheel", "--no-build-isolation", "--python", sys.executable, "--out-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def venv(tmp_path):
    folder = tmp_path / "venv"
    run(UV, "venv", "--python", sys.executable, folder)
    run(UV, "pip", "install", "--python", folder, "--no-deps", "-r", PINS / f"{LINE}.txt")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.ci_only)])
def test_it_does_the_main_job_and_leaves_other_dags_hashes_alone(venv, tmp_path, source):
    script = tmp_path / "plain.py"
    script.write_text(HASH_A_PLAIN_DAG)
    env = isolated_environment(tmp_path / "hashing", f"sqlite:///{tmp_path}/unused.db", {})

    def hash_and_modules():
        return json.loads(run(venv / "bin" / "python", script, env=env, cwd=tmp_path).splitlines()[-1])

    stock_hash, modules = hash_and_modules()
    assert modules == []
    overrides = [f"--override={file}" for file in PINS.glob(f"{LINE}.overrides")]
    run(UV, "pip", "install", "--python", venv, *overrides, source(tmp_path), cwd=tmp_path)
    patched_hash, modules = hash_and_modules()
    assert patched_hash == stock_hash
    assert {module.startswith(str(venv)) for module in modules} == {True}

    with LiveAirflow(
        f"sqlite:///{tmp_path}/airflow.db",
        dags=[EXAMPLE_DAGS / previews.DAG_FILE],
        config={("workers", "min_heartbeat_interval"): 1},
        venv=venv,
        home=tmp_path / "home",
    ) as airflow:
        previews.tell(Story(airflow))

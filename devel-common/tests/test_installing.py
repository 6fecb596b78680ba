"""The package as users get it: beside a stock Airflow, in a new environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from webhooks_devel.demo import previews
from webhooks_devel.demo.story import Story
from webhooks_devel.environment import EXAMPLE_DAGS, LINE, ROOT, isolated_environment
from webhooks_devel.live import LiveAirflow

pytestmark = pytest.mark.live

UV = ROOT / ".venvs" / "uv" / "bin" / "uv"
PYRIGHT = "pyright@1.1.414"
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

MISTYPED = """
from airflow_webhooks.sdk import DAG, BaseOperator, WebhookMatch, dag
from airflow_webhooks.sdk import WebhookMach  # Wrong.

class Job(BaseOperator):
    def execute(self, context):
        self.register_webhook_wait(webhook="jobs", timeout=60)
        self.wait_for_webhook(webhook=7)  # Wrong.

with DAG("right", cancel_on=WebhookMatch("github"), tags=["a"]) as right:
    Job(task_id="job", cancel_on=right.cancel_on, cancel_state="skipped")
DAG("wrong", cancel_on="closed")  # Wrong.
dag(webhook_runs="replace")  # Wrong.
dag(cancel_on=[{"action": "closed"}])  # Wrong.
"""


def run(*command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(UV, "build", "--wheel", "--no-build-isolation", "--python", sys.executable, "--out-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


def install(package, venv):
    overrides = [f"--override={file}" for file in PINS.glob(f"{LINE}.overrides")]
    run(UV, "pip", "install", "--python", venv, *overrides, package, cwd=venv.parent)


def python_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / page).read_text())


@pytest.fixture
def venv(tmp_path, monkeypatch):
    # The installer compiles nothing, so the first process has to keep its bytecode for the others.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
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
    install(source(tmp_path), venv)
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


@pytest.mark.ci_only
def test_an_author_tests_and_type_checks_dags_as_the_manual_says(tmp_path):
    venv = tmp_path / "venv"
    run(UV, "venv", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--python", venv, "--no-deps", wheel(tmp_path))
    # Borrows the compiled Airflow. That folder's own .pth files, which lead to the checkout, are not read.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "airflow.pth").write_text(sysconfig.get_path("purelib"))
    project = tmp_path / "project"
    dags, tests = project / "dags", project / "tests"
    dags.mkdir(parents=True), tests.mkdir()
    for example in (*EXAMPLE_DAGS.glob("*.py"), *EXAMPLE_DAGS.glob(f"{LINE}/*.py")):
        shutil.copy(example, dags)
    [how_to], [first_example, typed] = python_of("how-to/test-a-dag.md"), python_of("testing.md")
    (tests / "test_preview.py").write_text(how_to)
    (tests / "test_deploy.py").write_text(first_example)
    env = {name: value for name, value in os.environ.items() if "AIRFLOW" not in name}
    env["AIRFLOW_HOME"] = str(tmp_path / "home")
    python = venv / "bin" / "python"
    found = run(python, "-c", "import airflow_webhooks as ours; print(*ours.__path__)", cwd=project, env=env)
    assert found.strip() == str(packages / "airflow_webhooks")
    assert " passed" in run(python, "-m", "pytest", "-o", "pythonpath=dags", cwd=project, env=env)
    assert not (tmp_path / "home" / "airflow.db").exists()

    (dags / "typed.py").write_text(typed)
    (dags / "mistyped.py").write_text(MISTYPED)
    assert [file for file in dags.glob("*.py") if re.search("# *(type|pyright):", file.read_text())] == []
    command = ["npx", "--yes", PYRIGHT, "--outputjson", "--pythonpath", python]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False, cwd=dags).stdout)
    found = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    wrong = {("mistyped.py", n) for n, line in enumerate(MISTYPED.splitlines()) if line.endswith("# Wrong.")}
    assert {(os.path.basename(each["file"]), each["range"]["start"]["line"]) for each in found} == wrong, [
        each["message"] for each in found
    ]

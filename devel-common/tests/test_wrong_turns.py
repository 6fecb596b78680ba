"""A new user's way to a cancelled run, by every wrong turn. Each names its cause and the next step."""

import json
import os
import signal

import pytest

from airflow_webhooks.core.db import manager
from webhooks_devel.commands import airflow
from webhooks_devel.environment import EXAMPLE_DAGS
from webhooks_devel.github import GitHubSender, pull_request
from webhooks_devel.live import LiveAirflow
from webhooks_devel.processes import HOST
from webhooks_devel.pytest_plugin import DATABASE

pytestmark = pytest.mark.live

MISSPELLED = """
from airflow.sdk import DAG, WebhookMatch
with DAG("misspelled", cancel_on=WebhookMatch("github", match={"acton": "closed"})): pass
"""


@pytest.fixture
def server(session, database_server, tmp_path, conf_vars, monkeypatch):
    """An Airflow from before the package was installed, on the database of this process's commands."""
    manager.WebhooksDBManager(session).drop_tables(session.connection())
    session.commit()
    monkeypatch.setattr(manager, "_migrated", False)
    monkeypatch.setenv("NO_PROXY", HOST)
    config = {
        ("core", "fernet_key"): os.environ["AIRFLOW__CORE__FERNET_KEY"],
        ("core", "dags_are_paused_at_creation"): True,
    }
    live = LiveAirflow(database_server.url(DATABASE), webhooks={"github": None}, config=config, home=tmp_path)
    conf_vars({("api", "base_url"): live.url})
    try:
        yield live
    finally:
        live.close()
        session.rollback()
        manager.WebhooksDBManager(session).upgradedb()


def send_test(action, name="github", **fields):
    body = json.dumps(pull_request(action, 7, label="deploy-preview", **fields))
    return airflow("webhooks", "send-test", name, "--event", "pull_request", "--data", body)


def logged(server, name, words):
    server.wait_until(f"{name} to log {words}", lambda: words in server.processes[name].tail(1000))


@pytest.mark.ci_only
def test_from_installing_to_a_cancelled_run(server, settings, monkeypatch):
    own_connection = json.dumps(
        {"conn_type": "inbound_webhook", "password": "x", "extra": {"source_type": "github"}}
    )
    server.start("scheduler-1", "api-server")

    # The migration has not run.
    logged(server, "scheduler-1", "Run `airflow db migrate`")
    server.kill("scheduler-1", signal.SIGTERM)
    assert "Run `airflow db migrate`" in airflow("webhooks", "add", "github").failure
    assert "Run `airflow db migrate`" in airflow("webhooks", "check").out
    with monkeypatch.context() as shell:
        shell.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", own_connection)
        assert "Run `airflow db migrate`" in send_test("labeled").failure
    logged(server, "api-server", "Run `airflow db migrate`")
    server.cli("db", "migrate")

    # There is no connection: anywhere, or only in this shell.
    assert "Create it with `airflow webhooks add github`" in send_test("labeled").failure
    with monkeypatch.context() as shell:
        shell.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", own_connection)
        assert "or the connection webhook_github" in send_test("labeled").failure
    logged(server, "api-server", "Create it with `airflow webhooks add github`")
    secret = airflow("webhooks", "add", "github", "-o", "json").json()["secret"]
    github = GitHubSender(server.github.http, secret=secret)
    server.wait_until("the connection to be read", lambda: github.send({"zen": "Hi."}, "ping").is_success)

    # The name is listed only in this shell. Then it is added, and disabled.
    settings(names="github,ci")
    with monkeypatch.context() as shell:
        shell.setenv("AIRFLOW_CONN_WEBHOOK_CI", own_connection)
        assert "Run `airflow webhooks enable ci` in its environment" in send_test("labeled", "ci").failure
    settings(names="github")
    airflow("webhooks", "add", "ci", "--source-type", "github")
    server.wait_until("ci to be served", lambda: not send_test("labeled", "ci").failure)
    airflow("webhooks", "disable", "ci")
    server.wait_until("ci to be refused", lambda: "'ci' is disabled" in send_test("labeled", "ci").failure)

    # The secret is wrong.
    with monkeypatch.context() as shell:
        shell.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", own_connection)
        assert "The server has another secret for webhook_github" in send_test("labeled").failure
    logged(server, "api-server", "Set the same one at the sender")
    server.wait_until(
        "check to show it", lambda: "Not verified: refused 1" in airflow("webhooks", "check").out
    )

    # An attribute is misspelled, the Dag is paused, and no scheduler is running.
    (server.dags_folder / "preview.py").write_text((EXAMPLE_DAGS / "preview.py").read_text())
    (server.dags_folder / "misspelled.py").write_text(MISSPELLED)
    server.start("dag-processor")
    server.wait_for_dags()
    assert "no attribute 'acton'. Did you mean 'action'?" in airflow("webhooks", "check").out
    assert "The Dag is paused. Run `airflow dags unpause preview`" in send_test("labeled").out
    server.api.pause("preview", False)
    server.wait_until(
        "the scheduler to be missed", lambda: "No scheduler" in airflow("webhooks", "check").out
    )
    delivery_id = airflow("webhooks", "deliveries", "-o", "json").json()[0]["delivery_id"]
    assert "Start one with `airflow scheduler`" in airflow("webhooks", "replay", delivery_id).out

    server.start("scheduler-1")
    (run,) = server.wait_until("a run", lambda: server.api.runs("preview"))
    closed = github.send(pull_request("closed", 7)).json()["delivery_id"]
    assert server.wait_for_run("preview", run["dag_run_id"])["state"] == "failed"
    explained = server.cli("webhooks", "explain", closed).stdout
    assert f"yes preview / {run['dag_run_id']}\n      It cancelled the run." in explained


def test_airflow_does_not_start_on_an_empty_database(database_server, tmp_path):
    live = LiveAirflow(database_server.create_database("empty"), home=tmp_path)
    try:
        for command in (["api-server"], ["scheduler", "--skip-serve-logs"]):
            done = live.cli(*command, check=False)
            assert (done.returncode, "airflow db migrate" in done.stdout + done.stderr) == (1, True)
    finally:
        live.close()

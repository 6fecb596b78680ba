"""Two teams with bundles of their own, on a live Airflow."""

import json

import pytest

from webhooks_devel import github
from webhooks_devel.live import LiveAirflow

pytestmark = [pytest.mark.live, pytest.mark.postgres, pytest.mark.ci_only]

DAG_FILE = """
from airflow.sdk import DAG, WaitForWebhookOperator, task
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic, get_webhook_cancel, get_webhook_delivery
from webhooks_devel import marks

LABELED = WebhookTopic("github/*/pull_request/labeled")

with DAG("TEAM", schedule=LABELED, cancel_on=WebhookMatch("github", match={"action": "closed"})):
    @task(inlets=[LABELED])
    def read(inlet_events):
        events = [event.model_dump(mode="json") for event in inlet_events[LABELED]]
        marks.leave("TEAM read", [get_webhook_delivery().payload["pull_request"]["title"], events])

    @task
    def work():
        marks.leave("TEAM works")
        try:
            marks.hold("TEAM")
        finally:
            marks.leave("TEAM stopped", get_webhook_cancel().delivery.path)

    edited = WebhookMatch("github", match={"action": "edited"})
    read() >> WaitForWebhookOperator(task_id="wait", until=edited, timeout=600) >> work()
"""


@pytest.fixture
def airflow(database_server, tmp_path):
    bundles = []
    for team in ("red", "blue"):
        (folder := tmp_path / team).mkdir()
        (folder / f"{team}.py").write_text(DAG_FILE.replace("TEAM", team))
        local = "airflow.dag_processing.bundles.local.LocalDagBundle"
        bundles.append({"name": team, "team_name": team, "classpath": local, "kwargs": {"path": str(folder)}})
    airflow = LiveAirflow(
        database_server.create_database(),
        webhooks={"github": {"teams": {"red": ["red-org/*"], "blue": ["blue-org/*"]}}},
        config={
            ("core", "multi_team"): True,
            ("dag_processor", "dag_bundle_config_list"): json.dumps(bundles),
            ("workers", "min_heartbeat_interval"): 1,
        },
        home=tmp_path / "airflow",
    )
    try:
        airflow.cli("db", "migrate")
        for team in ("red", "blue"):
            airflow.cli("teams", "create", team)
        airflow.start()
        airflow.wait_until("both Dags", lambda: len(airflow.api.dags()) == 2)
        yield airflow
    finally:
        airflow.close()


def test_a_teams_dag_starts_waits_and_is_cancelled_and_another_hears_nothing(airflow):
    def send(action, repository, title):
        payload = github.pull_request(action, 7, repository=repository, title=title)
        return airflow.github.send(payload).raise_for_status().json()

    send("labeled", "blue-org/s3cr3t", "A s3cr3t plan")
    [[title, _]] = airflow.wait_for_mark("blue read")
    assert (title, airflow.api.runs("red")) == ("A s3cr3t plan", [])

    send("labeled", "red-org/web", "Red's own")
    [[title, events]] = airflow.wait_for_mark("red read")
    assert (title, len(events)) == ("Red's own", 2)
    assert "s3cr3t" not in json.dumps(events)

    runs = {team: airflow.api.runs(team)[0]["dag_run_id"] for team in ("red", "blue")}
    for team, run_id in runs.items():
        airflow.wait_for_task(team, run_id, "wait", "awaiting_input")
    send("edited", "blue-org/s3cr3t", "Another s3cr3t")
    airflow.wait_for_mark("blue works")
    send("closed", "blue-org/s3cr3t", "Given up")
    assert airflow.wait_for_mark("blue stopped") == ["blue-org/s3cr3t"]
    assert airflow.wait_for_run("blue", runs["blue"])["state"] == "failed"
    assert [run["state"] for run in airflow.api.runs("red")] == ["running"]
    assert airflow.api.task_states("red", runs["red"])["wait"] == "awaiting_input"

"""Recovery of a team's webhook."""

import json

from airflow.models import Connection
from airflow.models.dagbundle import DagBundleModel
from airflow.models.team import Team

from webhooks_devel import dags, github


def test_a_teams_delivery_is_recovered_with_the_teams_connection(
    hub, job, session, conf_vars, monkeypatch, sync_dags, scheduler, stage
):
    conf_vars({("core", "multi_team"): True})
    monkeypatch.delenv("AIRFLOW_CONN_WEBHOOK_GITHUB")
    session.add(bundle := DagBundleModel(name="red"))
    bundle.teams.append(Team(name="red"))
    session.flush()
    fields = {"password": github.SECRET, "extra": json.dumps(hub.extras), "team_name": "red"}
    session.add(Connection("webhook_github", "inbound_webhook", **fields))
    sync_dags(dags.preview("red"), bundle="red")
    sync_dags(dags.preview("of_no_team"))
    hub.send(github.pull_request("labeled", label="preview"), status=503)
    job()
    scheduler.step()
    assert [run.dag_id for run in stage.runs()] == ["red"]

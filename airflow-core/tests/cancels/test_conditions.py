"""The Dag processor's side: condition rows, import errors and Dag warnings."""

import json
from unittest import mock

import pytest
from airflow.exceptions import AirflowClusterPolicyError
from airflow.models.dagwarning import DagWarning
from airflow.sdk import DAG, WebhookMatch
from airflow.serialization.serialized_objects import DagSerialization
from sqlalchemy import select

from airflow_webhooks.core.db.tables import dag_cancel_condition, inbound_match_entry
from airflow_webhooks.shared import seams
from airflow_webhooks.shared.matching import Pattern
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request

READS_CONDITIONS = "FROM dag_cancel_condition (INNER )?JOIN"


def stored(stage):
    return {
        (row.task_id, row.match["action"][0], row.cancel_state) for row in stage.rows(dag_cancel_condition)
    }


def test_rows_follow_the_dag_and_count_from_the_next_delivery(sync_dags, stage):
    sync_dags(preview(deploy={"cancel_on": [CLOSED, PUSHED]}))
    assert stored(stage) == {
        ("", "closed", None),
        ("deploy", "closed", "failed"),
        ("deploy", "synchronize", "failed"),
    }
    sync_dags(preview(cancel_on=None, deploy={"cancel_on": PUSHED, "cancel_state": "skipped"}))
    assert stored(stage) == {("deploy", "synchronize", "skipped")}
    assert [stage.send(pull_request(action)).outcome for action in ("closed", "synchronize")] == [
        "early",
        "cancel_requested",
    ]
    sync_dags(preview(cancel_on=None))
    assert stage.rows(dag_cancel_condition) == []
    assert {entry.kind for entry in stage.rows(inbound_match_entry)} == {"topic"}


def test_an_unchanged_batch_costs_one_query_and_no_write(sync_dags, statements):
    def batch():
        return preview("a"), preview("b", cancel_on=PUSHED), preview("c", cancel_on=None)

    sync_dags(*batch())
    with statements() as sql:
        sync_dags(*batch())
    assert [
        statement.split()[0] for statement in sql.matching("dag_cancel_condition|inbound_match_shape")
    ] == ["SELECT"]


def test_a_delivery_evaluates_each_candidate_once_and_no_other_condition(sync_dags, stage, statements):
    others = [WebhookMatch("github", match={"action": "closed", "number": n}) for n in range(100, 200)]
    with DAG("d", cancel_on=others, default_args={"cancel_on": CLOSED}) as dag:
        for number in range(5):
            Work(task_id=f"t{number}")
    sync_dags(dag)
    with (
        mock.patch.object(Pattern, "matches", autospec=True, side_effect=Pattern.matches) as read,
        statements() as sql,
    ):
        assert stage.send(pull_request("closed", 7)).outcome == "cancel_requested"
    assert (read.call_count, len(sql.matching(READS_CONDITIONS)), sql.matching(r"\bdag_run\b")) == (1, 1, [])


def test_a_delivery_without_a_key_reads_no_conditions(sync_dags, stage, statements):
    sync_dags(preview(cancel_on=WebhookMatch("github")))
    with statements() as sql:
        assert stage.send({"zen": "Keep it simple."}, "ping").outcome == "no_subscribers"
    assert sql.matching(READS_CONDITIONS) == []


def test_a_field_from_another_sdk_is_an_import_error_for_that_dag_alone(sync_dags, stage):
    to_dict = DagSerialization.to_dict

    def from_a_newer_sdk(dag):
        data = to_dict(dag)
        if dag.dag_id == "newer":
            data["dag"]["cancel_on"]["conditions"][0]["unless"] = {"merged": ["true"]}
        return data

    with (
        mock.patch.object(DagSerialization, "to_dict", from_a_newer_sdk),
        pytest.raises(RuntimeError, match=r"Dag 'newer'.*same version of airflow-webhooks"),
    ):
        sync_dags(preview("newer"), preview())
    assert [row.dag_id for row in stage.rows(dag_cancel_condition)] == ["preview"]


def test_a_seam_that_does_not_fit_the_scheduler_is_an_import_error(sync_dags, monkeypatch):
    dag = preview()
    seam = next(seam for seam in seams.declared() if seam.target.endswith("._do_scheduling"))
    monkeypatch.setattr(seam, "problem", "could not attach to _do_scheduling")
    with pytest.raises(AirflowClusterPolicyError, match="could not attach to _do_scheduling"):
        sync_dags(dag)


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"cancel_on": WebhookMatch("githb")}, "'githb' is not served. Did you mean 'github'?"),
        ({"cancel_on": WebhookMatch("jira")}, "'jira' is not served. Run `airflow webhooks add jira`"),
        (
            {"deploy": {"cancel_on": WebhookMatch("github", match={"acton": "x"})}},
            "'acton'. Did you mean 'action'?",
        ),
        ({"cancel_on": WebhookMatch("github", match={"zzz": "x"})}, "They have action, association"),
        ({"cancel_on": WebhookMatch("github", events=["pull_request.closed"])}, "mean 'pull_request'?"),
        ({"schedule": [LABELED, SYNCHRONIZED]}, "several deliveries in one run"),
    ],
)
def test_a_doubtful_condition_is_a_warning_until_it_is_mended(
    arguments, warning, sync_dags, session, monkeypatch
):
    from airflow.api_fastapi.core_api.datamodels.dag_warning import DAGWarningResponse

    monkeypatch.setenv(
        "AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps({"conn_type": "inbound_webhook", "password": "s"})
    )
    sync_dags(preview(**arguments))
    assert warning in DAGWarningResponse.model_validate(session.scalars(select(DagWarning)).one()).message
    sync_dags(preview(schedule=LABELED | SYNCHRONIZED))
    assert session.scalars(select(DagWarning)).all() == []

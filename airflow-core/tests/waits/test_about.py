"""Gates that are given their key. ``test_gate_model`` plays them in any order of arrival."""

from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.sdk import DAG

from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch, WebhookTopic
from webhooks_devel import github, senders
from webhooks_devel.dags import Work
from webhooks_devel.waits import Try

CLOSED = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed"}, correlation_key_conf="pr"
)


def test_it_overrules_the_runs_key_and_explain_says_so(gate, stage):
    gate.register_gate(until=CLOSED, about="My-Org/Web#8").park()
    own = stage.send(github.pull_request("closed", 7))
    [finding] = [
        f for f in explain_stored(own.inbound_delivery_id, session=stage.session) if f.kind == "wait"
    ]
    assert finding.message == "The gate is about 'My-Org/Web#8', and the delivery is not."
    stage.send(github.pull_request("closed", 8))
    assert gate.state == "scheduled"


@pytest.mark.parametrize(("hours", "state"), [(0, "awaiting_input"), (1, "awaiting_input"), (3, "scheduled")])
def test_it_counts_from_the_queueing_less_lookback(start, stage, hours, state):
    stage.send(github.pull_request("closed", 8), received_at=timezone.utcnow() - timedelta(hours=2))
    by_parts = WebhookMatch("github", events=["pull_request"], key=["repository", "number"])
    plain, keyed = start()
    plain.register_gate(until=CLOSED, about="my-org/web#8", lookback=hours * 3600).park()
    keyed.register_gate(until=by_parts, about=["my-org/web", 8], lookback=hours * 3600).park()
    assert (plain.state, keyed.state) == (state, state)


def test_an_object_with_the_longest_name_is_found(gate, stage, settings, monkeypatch):
    settings(names="s3")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_S3", "inbound-webhook://:secret@")
    gate.register_gate(until=WebhookMatch("s3", events=["ObjectCreated"]), about=f"lake/{'a' * 1024}").park()
    stage.send(senders.read("s3", {"Records": [senders.s3_record("a" * 1024)]}))
    assert gate.state == "scheduled"


def test_an_approval_is_still_of_the_commit_that_the_run_deploys(sync_dags, stage, scheduler):
    with DAG("deploys", schedule=WebhookTopic("github/*/pull_request/opened")) as dag:
        Work(task_id="gate")
    sync_dags(dag)
    stage.send(github.pull_request("opened", 7, sha="a" * 40))
    scheduler.step()
    stage.put(run := stage.runs()[0], {"gate": "running"})
    gate = Try(stage.task_instances(run)[0].id)
    stage.session.commit()
    approved = WebhookMatch("github", events=["pull_request_review"], match={"review_state": "approved"})
    gate.register_gate(until=approved, about="my-org/web#7").park()
    for sha, state in (("b" * 40, "awaiting_input"), ("a" * 40, "scheduled")):
        stage.send(github.review("approved", 7, sha=sha))
        assert gate.state == state


def test_check_says_what_it_is_about(sync_dags, session):
    with DAG("nightly") as dag:
        WaitForWebhookOperator(task_id="fixed", until=CLOSED, about="my-org/web#8")
        WaitForWebhookOperator(task_id="templated", until=CLOSED, about="my-org/web#{{ params.pr }}")
    sync_dags(dag)
    said = [r.message.rpartition(". ")[2] for r in check_installation(session=session) if r.dag_id]
    assert said == ["It is about 'my-org/web#8'.", "It is about what its template gives."]

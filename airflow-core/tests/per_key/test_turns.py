"""Which runs a key's deliveries wait for, and what a dry run says of that."""

import pytest
from airflow.sdk import DAG

from airflow_webhooks.core.db.tables import inbound_start_outcome
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.sdk import PerKey
from webhooks_devel.dags import CLOSED, PUSHED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery


@pytest.fixture
def push(stage, scheduler):
    def push(number=7, **fields):
        stage.send(pull_request("synchronize", number, **fields))
        scheduler.step(2)

    return push


@pytest.mark.parametrize(
    ("overlap", "states"),
    [
        ("queue", ["running"]),
        ("skip", ["running"]),
        ("replace", ["failed", "running"]),
        ("allow", ["running"] * 2),
    ],
)
def test_a_run_by_hand_is_about_the_key_in_its_conf(overlap, states, sync_dags, trigger_run, push, stage):
    sync_dags(preview(schedule=SYNCHRONIZED, webhook_runs=PerKey(overlap=overlap)))
    trigger_run("preview", conf={"pr": "My-Org/Web#7"})
    push(7)
    push(8)
    assert stage.run_states() == [*states, "running"]


def test_the_delivery_gets_its_turn_after_a_run_by_hand(sync_dags, trigger_run, push, stage, scheduler):
    sync_dags(preview(schedule=SYNCHRONIZED, webhook_runs=PerKey(overlap="queue")))
    by_hand = trigger_run("preview", conf={"pr": "my-org/web#7"})
    push()
    stage.put(by_hand, {"deploy": "success", "e2e": "success"})
    scheduler.step(2)
    assert stage.run_states() == ["success", "running"]


@pytest.mark.parametrize(("of_dag", "of_task"), [(CLOSED, None), (None, CLOSED)], ids=["Dag", "task"])
def test_a_delivery_waits_for_the_rerun_of_a_cancelled_runs_teardown(
    of_dag, of_task, sync_dags, push, stage, scheduler, session
):
    with DAG("d", schedule=SYNCHRONIZED, cancel_on=of_dag, webhook_runs=PerKey(overlap="skip")) as dag:
        Work(task_id="deploy", cancel_on=of_task) >> Work(task_id="destroy").as_teardown()
    sync_dags(dag)
    push()
    [run] = stage.runs()
    stage.put(run, {"deploy": "awaiting_input"})
    close = stage.send(pull_request("closed", 7)).inbound_delivery_id
    scheduler.step()
    stage.put(run, {"destroy": "failed"})
    scheduler.step()
    stage.clear(run, "destroy")
    assert "run_cleared" not in [finding.reason for finding in explain_stored(close, session=session)]
    push(title="Again")
    assert (stage.run_states(), stage.rows(inbound_start_outcome)) == (["running"], [])
    stage.put(run, {"destroy": "success"})
    scheduler.step(2)
    assert stage.run_states() == ["failed", "running"]


def test_a_dry_run_knows_that_its_own_cancel_keeps_it_from_being_skipped(sync_dags, push, stage, session):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=PUSHED, webhook_runs=PerKey(overlap="skip")))
    push()
    again = pull_request("synchronize", 7, title="Again")
    reasons = {
        finding.reason for finding in explain_dry_run(github_delivery(again), session=session).findings
    }
    assert ("skipped" in reasons, "run_cancelled" in reasons) == (False, True)
    push(title="Again")
    assert stage.run_states() == ["failed", "running"]

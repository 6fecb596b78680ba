"""Each way in which a run is not cancelled has its reason, in a dry run and afterwards alike."""

from datetime import timedelta
from unittest import mock

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagRun
from airflow.sdk import DAG, WebhookMatch
from sqlalchemy import delete, insert

from airflow_webhooks.core.cancels import applying
from airflow_webhooks.core.db.tables import webhook_cancel_request
from airflow_webhooks.core.diagnostics.findings import FEW
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery


@pytest.fixture
def start(sync_dags, stage, scheduler):
    def start(dag=None, number=7):
        if dag:
            sync_dags(dag)
        stage.send(pull_request("labeled", number, label="preview"))
        scheduler.step()
        return stage.runs()[-1]

    return start


def of_run(findings, run):
    return [f for f in findings if f.kind == "cancel" and f.run_id == run.run_id]


def reasons(findings, run):
    return [f.reason for f in of_run(findings, run)]


def test_the_run_that_is_cancelled_and_the_one_about_another_key(start, play):
    ours, other = start(preview()), start(number=8)
    findings = play(pull_request("closed", 7))
    assert (reasons(findings, ours), ours.state) == (["run_cancelled"], "failed")
    assert (reasons(findings, other), other.state) == (["another_key"], "running")
    assert "about 'my-org/web#8', and the delivery about 'my-org/web#7'" in of_run(findings, other)[0].message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"match": {"action": "reopened"}}, "action to be 'reopened', and the delivery has 'closed'"),
        ({"match": {"action": "Closed"}}, "Letter case counts"),
        ({"match": {"acton": "closed"}}, "no attribute 'acton'. Did you mean 'action'?"),
        ({"events": ["push"], "match": {"deleted": True}}, "'push', and the delivery has 'pull_request'. ("),
    ],
)
def test_a_condition_that_differs(arguments, words, start, play, only):
    run = start(preview(cancel_on=WebhookMatch("github", **arguments)))
    finding = only(play(pull_request("closed", 7)), "cancel")
    assert (finding.reason, finding.dag_id, run.state) == ("condition_differs", "preview", "running")
    assert words in finding.message


def test_no_key_no_condition_and_a_team(sync_dags, play, only, give_to_team):
    sync_dags(preview(cancel_on=None))
    assert only(play(pull_request("closed", 7)), "cancel").reason == "no_conditions"
    sync_dags(preview(cancel_on=WebhookMatch("github")))
    assert only(play({"zen": "Keep it simple."}, "ping"), "cancel").reason == "no_correlation_key"
    assert only(play(pull_request("closed", 8)), "cancel").reason == "no_run"
    give_to_team()
    assert only(play(pull_request("closed", 9)), "cancel").reason == "not_in_audience"


def test_a_condition_that_came_later(sync_dags, stage, explain, only):
    receipt = stage.send(pull_request("closed", 7))
    sync_dags(preview())
    finding = only(explain(receipt), "cancel")
    assert (finding.reason, finding.fit) == ("condition_added_since", "declared_since")


def test_a_newer_run(start, play):
    run = start(preview())
    findings = play(pull_request("closed", 7, updated_at=timezone.utcnow() - timedelta(minutes=1)))
    assert (reasons(findings, run), run.state) == (["newer_run"], "running")


def test_the_deliverys_own_run(sync_dags, stage, scheduler, explain):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=PUSHED))
    receipt = stage.send(pull_request("synchronize", 7))
    scheduler.step()
    assert reasons(explain(receipt), stage.runs()[0]) == ["own_event"]


@pytest.mark.parametrize(
    ("conf_key", "conf", "reason", "words"),
    [
        ("pr", {"pr": "My-Org/Web#42"}, "run_cancelled", "cancelled the run"),
        ("pr", {"pr": 42}, "conf_differs", "has 42 at 'pr'. To be cancelled by this delivery, it needs the"),
        ("pr", {"pull": "my-org/web#42"}, "conf_differs", "at 'pull'"),
        ("pr", {"token": "hunter2"}, "conf_differs", "has no key"),
        (None, {"pr": "my-org/web#42"}, "no_correlation_key_conf", "Set it to 'pr'"),
    ],
)
def test_a_run_triggered_by_hand(conf_key, conf, reason, words, sync_dags, trigger_run, play):
    sync_dags(preview(cancel_on=WebhookMatch("github", correlation_key_conf=conf_key)))
    run = trigger_run("preview", conf=conf)
    (finding,) = of_run(play(pull_request("closed", 42)), run)
    assert (finding.reason, finding.happened) == (reason, run.state == "failed")
    assert words in finding.message


def test_a_run_queued_after_the_delivery(sync_dags, stage, trigger_run, scheduler, explain):
    sync_dags(preview())
    receipt = stage.send(pull_request("closed", 42))
    run = trigger_run("preview", conf={"pr": "my-org/web#42"})
    scheduler.step()
    assert (reasons(explain(receipt), run), run.state) == (["queued_after_delivery"], "running")


def test_a_run_cleared_before_and_after_the_request_is_applied(start, stage, trigger_run, scheduler, explain):
    started = start(preview())
    triggered = trigger_run("preview", conf={"pr": "my-org/web#7"})
    receipt = stage.send(pull_request("closed", 7))
    stage.clear(triggered)
    scheduler.step()
    stage.clear(started)
    assert reasons(explain(receipt), triggered) == ["run_cleared"]
    assert reasons(explain(receipt), started) == ["run_cancelled", "run_cleared"]


def test_a_run_that_had_finished(start, stage, scheduler, play):
    run = start(preview())
    stage.put(run, {"deploy": "success", "e2e": "success"})
    scheduler.step()
    assert reasons(play(pull_request("closed", 7)), run) == ["run_finished"]


@pytest.mark.parametrize(
    ("use", "first", "second"),
    [
        ("running", "run_ending", "already_cancelled"),
        ("success", "only_teardowns_left", "only_teardowns_left"),
    ],
)
def test_teardowns(use, first, second, start, stage, play):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        Work(task_id="use") >> Work(task_id="remove").as_teardown()
    run = start(dag)
    stage.put(run, {"use": use})
    assert reasons(play(pull_request("closed", 7)), run) == [first]
    assert reasons(play(pull_request("closed", 7, title="Again")), run) == [second]


def test_tasks_that_are_cancelled_have_finished_or_are_not_in_the_runs_version(start, stage, sync_dags, play):
    def version(*task_ids):
        with DAG("d", schedule=LABELED, default_args={"cancel_on": PUSHED, "cancel_state": "skipped"}) as dag:
            for task_id in task_ids:
                Work(task_id=task_id)
            Work.partial(task_id="shard").expand(item=[1, 2])
            Work(task_id="other", cancel_on=None, cancel_state=None)
        return dag

    run = start(version("done"))
    run.bundle_version = "pinned"
    stage.put(run, {"done": "success", "shard[0]": "success", "shard[1]": "running"})
    sync_dags(version("done", "new"))
    found = of_run(play(pull_request("synchronize", 7)), run)
    assert [(f.reason, f.task_id, f.map_index) for f in found] == [
        ("task_cancelled", "shard", 1),
        ("task_finished", "done", None),
        ("task_missing", "new", None),
    ]
    assert stage.task_states(run)["shard[1]"] == "skipped"


def test_a_request_that_is_pending_or_raises(start, stage, scheduler, explain, only, stop_scheduler):
    start(preview())
    receipt = stage.send(pull_request("closed", 7))
    assert only(explain(receipt), "cancel").reason == "request_pending"
    stop_scheduler()
    assert "pending. No scheduler is running" in only(explain(receipt), "cancel").message
    with mock.patch.object(applying, "apply_requests", side_effect=KeyError):
        scheduler.step()
    finding = only(explain(receipt), "cancel")
    assert (finding.reason, "raised KeyError" in finding.message) == ("request_retrying", True)


def test_a_request_that_was_cleaned_up(sync_dags, stage, session, explain, only):
    sync_dags(preview())
    receipt = stage.send(pull_request("closed", 7))
    session.execute(delete(webhook_cancel_request))
    assert only(explain(receipt), "cancel").reason == "request_gone"


@pytest.mark.parametrize(("state", "reason"), [("queued", "cancel_due"), ("running", "started_unchecked")])
def test_a_run_that_the_applied_request_did_not_see(
    state, reason, sync_dags, stage, scheduler, trigger_run, explain
):
    sync_dags(preview())
    before = timezone.utcnow()
    receipt = stage.send(pull_request("closed", 7))
    scheduler.step()
    run = trigger_run("preview", conf={"pr": "my-org/web#7"})
    run.state = state
    run.queued_at = before  # As if its transaction had been open all along.
    stage.session.commit()
    assert reasons(explain(receipt), run) == [reason]


def test_a_repeat_makes_no_second_request(start, stage, predict, only):
    start(preview())
    delivery = github_delivery(pull_request("closed", 7))
    stage.send(delivery)
    prediction = predict(delivery)
    assert prediction.outcome == stage.send(delivery).outcome == "cancel_requested"
    assert only(prediction.findings, "cancel").reason == "duplicate"


def test_of_many_runs_and_conditions_the_nearest_come_first(
    sync_dags, session, scheduler, predict, statements
):
    many = 2000
    others = [WebhookMatch("github", match={"action": "edited", "number": -n}) for n in range(many)]
    sync_dags(
        preview(), preview("z", cancel_on=[*others, WebhookMatch("github", match={"action": "Closed"})])
    )
    now = timezone.utcnow()
    run = {"dag_id": "preview", "state": "queued", "run_type": "manual", "run_after": now, "queued_at": now}
    runs = [
        run | {"run_id": f"r{n}", "conf": {"pr": f"my-org/web#{n + 100}" if n else 42}} for n in range(many)
    ]
    session.execute(insert(DagRun.__table__), runs)
    with statements() as sql:
        found = [
            f for f in predict(github_delivery(pull_request("closed", 42))).findings if f.kind == "cancel"
        ]
    assert next(f.run_id for f in found if f.run_id) == "r0"
    assert "Letter case" in next(f.message for f in found if f.dag_id == "z")
    assert [f.message for f in found if f.reason == "more"] == [
        f"Runs further off: {many - FEW:,} more.",
        f"Conditions further off: {many + 1 - FEW:,} more.",
    ]
    assert len(sql) < 30

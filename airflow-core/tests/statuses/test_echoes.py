"""What comes back from a host: our own statuses, and presses of Re-run."""

from datetime import timedelta

import pytest
from airflow.models import DagModel
from airflow.models.dagwarning import DagWarning
from airflow.sdk import DAG
from sqlalchemy import delete, select, update

from airflow_webhooks.core.db.tables import inbound_delivery, webhook_cancel_request
from airflow_webhooks.core.waits.registering import WaitRefusedError
from airflow_webhooks.sdk import CommitStatus, PerKey, WaitForWebhookOperator, WebhookMatch, WebhookTopic
from webhooks_devel import dags, github
from webhooks_devel.components import beside
from webhooks_devel.waits import Try

A, B = "a" * 40, "b" * 40
EVENTS = ["status", "check_run", "check_suite"]
CHECKS = (
    WebhookTopic("github/*/status")
    | WebhookTopic("github/*/check_run")
    | WebhookTopic("github/*/check_suite")
)


@pytest.mark.parametrize("kind", ["github", "app"])
def test_an_echo_starts_and_cancels_only_dags_that_do_not_report(kind, make_host, play, stage, explain):
    host = make_host(kind)
    play.dag()
    play.end(play.start())
    on_checks = {"schedule": CHECKS, "cancel_on": WebhookMatch("github", events=EVENTS)}
    play.dag("follower", **on_checks)
    play.dag("silent", **on_checks, webhook_status=None)
    records = [stage.send(*echo).inbound_delivery_id for echo in host.echoes]
    play.scheduler.step()
    assert (len(stage.runs("silent")), stage.runs("follower")) == (len(records), [])
    assert {request.dag_id for request in stage.rows(webhook_cancel_request)} == {"silent"}
    assert "own_status" in explain(records[-1], "start").keys() & explain(records[-1], "cancel").keys()
    stage.send(github.check_run("lint", sha=A))
    play.scheduler.step()
    assert len(stage.runs("follower")) == 1


def test_a_gate_counts_another_dags_status(hub, play, stage, session):
    play.dag()
    play.dag("deploy")
    play.start()
    gate = Try(stage.task_instances(stage.runs("deploy")[0], "deploy")[0].id)
    passed = WebhookMatch(
        "github", events=["status"], match={"workflow": "airflow/preview", "state": "success"}, key="head_sha"
    )
    with beside(session):
        gate.start().register_gate(until=passed).park()
    play.end(stage.runs("preview")[0])
    for echo in hub.echoes:
        stage.send(*echo)
    assert gate.wait.state == "resumed"


def pipeline(play, status, pipeline_id=1):
    finished_at = next(play.times).isoformat()
    run = {"id": pipeline_id, "sha": A, "ref": "main", "status": status, "finished_at": finished_at}
    project = {"id": 5, "path_with_namespace": "my-group/web"}
    return play.send_to("gitlab", {"object_kind": "pipeline", "project": project, "object_attributes": run})


def test_a_pipeline_starts_a_reporting_dag_once_for_each_conclusion(lab, play, stage, explain):
    for dag_id, status in (("preview", CommitStatus("host")), ("silent", None)):
        play.dag(dag_id, schedule=WebhookTopic("gitlab/*/pipeline"), cancel_on=None, webhook_status=status)
    records = [pipeline(play, status) for status in ("success", "running", "success", "running", "failed")]
    pipeline(play, "success", pipeline_id=2)
    play.scheduler.step(2)
    assert [len(stage.runs(dag_id)) for dag_id in ("preview", "silent")] == [4, 6]
    assert "pipeline_repeated" in explain(records[2], "start")


def test_a_gate_on_the_dags_own_pipeline_is_refused(lab, play, stage, session):
    until = WebhookMatch("gitlab", events=["pipeline"], match={"conclusion": "success"})
    with DAG(
        "preview", schedule=WebhookTopic("gitlab/*/merge_request"), webhook_status=CommitStatus("host")
    ) as dag:
        WaitForWebhookOperator(task_id="green", until=until, timeout=60)
    play.sync_dags(dag)
    assert "'green' will be refused: it waits for a pipeline" in session.scalar(select(DagWarning.message))
    play.merge_request()
    play.go()
    task = Try(stage.task_instances(stage.runs()[0])[0].id)
    with beside(session):
        with pytest.raises(WaitRefusedError, match="keeps that pipeline running"):
            task.start().register_gate(until=until)
        task.register_gate(until=WebhookMatch("gitlab", events=["build"], match={"conclusion": "success"}))


@pytest.mark.parametrize(
    ("schedule", "is_warned"),
    [
        (None, True),
        (WebhookTopic("github/*/issues/opened"), True),
        (WebhookTopic("github/*/issue_comment"), False),
    ],
)
def test_a_dag_whose_deliveries_have_no_commit_is_warned(schedule, is_warned, play, session):
    play.dag(schedule=schedule, cancel_on=None)
    assert ("webhook_status does nothing" in (session.scalar(select(DagWarning.message)) or "")) == is_warned


@pytest.mark.parametrize("whole_suite", [False, True])
def test_rerun_clears_the_run_once(whole_suite, app, play, stage, explain):
    play.dag()
    run = play.start()
    play.send("closed")
    play.go()
    press = app.press_rerun(A, whole_suite=whole_suite)
    record_id = stage.send(*press, delivery_id="once").inbound_delivery_id
    assert list(explain(record_id)) == ["rerun_due"]
    play.reporter.step()
    play.go()
    assert (app.shows(A).state, list(explain(record_id))) == ("in_progress", ["rerun_cleared"])
    stage.send(*press)
    play.reporter.step()
    play.end(run)
    stage.send(*press, delivery_id="once")
    play.go()
    assert (run.clear_number, app.shows(A).state, len(stage.audit_log("webhook_rerun"))) == (1, "success", 1)


@pytest.mark.parametrize("why", ["cancelled", "folded", "paused"])
def test_rerun_starts_a_run_where_there_is_none(why, app, play, stage, session):
    play.dag(webhook_runs=PerKey(debounce=timedelta(minutes=5), max_deliveries=2))
    session.execute(update(DagModel).values(is_paused=why == "paused"))
    play.send()
    play.send("closed") if why == "cancelled" else play.send("synchronize", "b")
    play.go()
    assert app.shows(A).state == "cancelled"
    play.dag(webhook_runs=PerKey())
    session.execute(update(DagModel).values(is_paused=False))
    before = len(stage.runs())
    for _ in range(2):
        stage.send(*app.press_rerun(A))
        play.reporter.step()
    play.scheduler.step()
    [run] = stage.runs()[before:]
    assert [event.extra["attributes"]["head_sha"] for event in run.consumed_asset_events] == [A]
    play.end(run)
    assert app.shows(A).state == "success"


@pytest.mark.parametrize("key", [None, ["repository"]])
@pytest.mark.parametrize(
    "runs",
    [
        PerKey(overlap="replace"),
        PerKey(overlap="latest", debounce=timedelta(minutes=5)),
        PerKey(debounce=timedelta(minutes=5), max_deliveries=5),
    ],
    ids=["replaces", "supersedes", "folds"],
)
def test_rerun_of_an_old_commit_takes_no_newer_ones_place(runs, key, app, play, stage, session, explain):
    play.dag(schedule=WebhookTopic(dags.LABELED.name, key=key), webhook_runs=runs)
    session.execute(update(DagModel).values(is_paused=True))
    play.send()
    play.go()
    session.execute(update(DagModel).values(is_paused=False))
    number = 8 if key else 7
    play.send("labeled", "b", number)
    play.go()

    def press():
        record_id = stage.send(*app.press_rerun(A)).inbound_delivery_id
        play.reporter.step()
        play.scheduler.step()
        play.go()
        return list(explain(record_id))

    assert press() == ["rerun_key_busy"]
    assert (app.shows(A).state, app.shows(B).state) == (
        "cancelled",
        "queued" if runs.debounce else "in_progress",
    )
    if not runs.debounce:
        play.end(stage.runs()[0])
        assert (press(), app.shows(A).state) == (["rerun_started"], "in_progress")


def test_rerun_says_why_it_did_nothing_and_a_forks_press_is_not_ours(app, play, stage, session, explain):
    play.dag(schedule=dags.LABELED)
    session.execute(update(DagModel).values(is_paused=True))
    missed = play.send()
    play.go()

    def press(**changes):
        payload, event = app.press_rerun(A)
        record_id = stage.send(payload | changes, event).inbound_delivery_id
        play.reporter.step()
        return list(explain(record_id))

    assert press() == ["rerun_not_taken"]
    assert press(repository=github.push(repository="a-stranger/web")["repository"]) == []
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AIRFLOW_CONN_WEBHOOK_GITHUB")
        assert press() == ["rerun_no_webhook"]
    session.execute(delete(inbound_delivery).filter_by(id=missed))
    assert press() == ["rerun_delivery_gone"]

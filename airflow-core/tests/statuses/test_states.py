"""What a commit shows, as its deliveries wait, run and end."""

from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.api.common.delete_dag import delete_dag
from airflow.models import DagModel, DagRun, Log
from airflow.sdk import DAG, Asset
from sqlalchemy import delete, update

from airflow_webhooks.core.db.retention import clean_in_batches
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_wait,
    webhook_status,
    webhook_status_entry,
)
from airflow_webhooks.core.statuses.job import has_statuses
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.ui.links import Links
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel import dags, github
from webhooks_devel.components import beside
from webhooks_devel.waits import Try

A, B, C = (letter * 40 for letter in "abc")
DEBOUNCED = PerKey(debounce=timedelta(minutes=5))


def says(host, sha=A):
    return next(state for state in State if state.description == host.shows(sha).description)


def pause(session, is_paused=True):
    session.execute(update(DagModel).values(is_paused=is_paused))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("github", "pending pending success pending failure pending error"),
        ("gitea", "pending pending success pending failure pending error"),
        ("app", "queued in_progress success in_progress failure in_progress cancelled"),
        ("gitlab", "pending running success running failed running canceled"),
    ],
)
def test_each_host_gets_its_own_words(kind, words, make_host, play, stage):
    host, name = make_host(kind), kind.replace("app", "github")
    closed = WebhookMatch(name, match={"action": "closed"})
    play.dag(
        schedule=WebhookTopic(f"{name}/*/{'merge' if kind == 'gitlab' else 'pull'}_request/opened"),
        cancel_on=closed,
    )

    def send(action):
        if kind == "gitlab":
            return play.merge_request({"opened": "open", "closed": "close"}[action])
        return play.send_to(
            name, github.pull_request(action, sha=A, updated_at=next(play.times)), "pull_request"
        )

    record_id = send("opened")
    play.reporter.step()
    links = Links("/airflow/inbound-webhooks", in_tab=True)
    assert host.shows(A).link == "http://127.0.0.1:8080" + links.page(f"deliveries/{record_id}")
    play.go()
    [run] = stage.runs()
    assert host.shows(A).link == "http://127.0.0.1:8080" + links.run("preview", run.run_id)
    play.end(run)
    stage.clear(run)
    play.go()
    play.end(run, "failed")
    stage.clear(run)
    play.go()
    send("closed")
    play.go()
    assert (host.states(A), host.open_ones()) == (words.split(), [])


def test_a_cancel_inside_the_debounce_leaves_nothing_pending(hub, play):
    play.dag(webhook_runs=DEBOUNCED)
    play.send()
    play.go()
    assert says(hub) is State.WAITING
    play.send("closed")
    play.go()
    assert (hub.shows(A).state, says(hub)) == ("error", State.CANCELLED_WAITING)


@pytest.mark.parametrize(
    ("overlap", "states"),
    [
        ("replace", [State.REPLACED, State.FOLDED, State.RUNNING]),
        ("queue", [State.RUNNING, State.WAITING, State.WAITING]),
        ("skip", [State.RUNNING, State.SKIPPED, State.SKIPPED]),
    ],
)
def test_each_overlap(overlap, states, hub, play):
    play.dag(webhook_runs=PerKey(overlap=overlap))
    play.start()
    play.send("synchronize", "b")
    play.send("synchronize", "c")
    play.scheduler.step(3)
    play.go()
    assert [says(hub, sha) for sha in (A, B, C)] == states


@pytest.mark.parametrize(
    "sharing",
    [
        {"webhook_runs": PerKey(debounce=timedelta(minutes=5), max_deliveries=3)},
        {"schedule": dags.LABELED & dags.SYNCHRONIZED},
    ],
)
def test_a_shared_run_passes_only_its_newest_commit(sharing, hub, play, stage):
    play.dag(**sharing)
    play.send("synchronize", "a")
    play.send("synchronize", "b")
    play.go()
    assert [says(hub, sha) for sha in (A, B)] == [State.WAITING] * 2
    play.send("labeled", "b")
    play.scheduler.step()
    play.go()
    [run] = stage.runs()
    play.end(run)
    assert [says(hub, sha) for sha in (A, B)] == [State.FOLDED, State.SUCCEEDED]


def test_a_set_that_a_late_delivery_runs_again_shows_that_run(hub, play, stage):
    play.dag(webhook_runs=PerKey(until={"action": "labeled"}))
    late = next(play.times)
    play.end(play.start())
    again = play.start("synchronize", updated_at=late)
    assert (len(stage.runs()), says(hub)) == (2, State.RUNNING)
    play.end(again, "failed")
    assert says(hub) is State.FAILED


def test_a_set_whose_marker_never_comes_leaves_nothing_pending(hub, play):
    play.dag(webhook_runs=PerKey(until={"action": "labeled"}))
    play.send("synchronize")
    play.go()
    assert says(hub) is State.WAITING
    with time_machine.travel(timezone.utcnow() + timedelta(days=8)):
        play.scheduler.step()
        play.go()
    assert says(hub) is State.DROPPED


def test_a_delivery_waits_for_its_group(hub, play, stage):
    play.dag("first", schedule=dags.SYNCHRONIZED, webhook_runs=PerKey(group="site"), webhook_status=None)
    play.dag(schedule=dags.LABELED, webhook_runs=PerKey(group="site"))
    play.send("synchronize", "b")
    play.go()
    play.send()
    play.go()
    assert says(hub) is State.WAITING
    play.end(stage.runs("first")[0])
    play.scheduler.step(2)
    play.go()
    assert says(hub) is State.RUNNING


def test_a_delivery_that_a_cancelled_run_gives_back_waits_again(hub, play):
    play.dag(schedule=dags.LABELED & dags.SYNCHRONIZED)
    play.send("labeled", "a", 1)
    play.send("synchronize", "b", 2)
    play.scheduler.step()
    play.go()
    assert [says(hub, sha) for sha in (A, B)] == [State.RUNNING] * 2
    play.send("closed", "a", 1)
    play.go()
    assert [says(hub, sha) for sha in (A, B)] == [State.CANCELLED, State.WAITING]


def test_a_pause_shows_only_where_the_commit_has_no_run_and_a_replay_mends_it(hub, play, session, webhooks):
    play.dag()
    play.end(play.start())
    pause(session)
    play.send("labeled", "a")
    missed = play.send("synchronize", "b")
    play.go()
    assert [says(hub, sha) for sha in (A, B)] == [State.SUCCEEDED, State.MISSED_PAUSE]
    pause(session, False)
    webhooks("replay", f"record:{missed}", "--dag-id", "preview", "--yes")
    play.go()
    assert says(hub, B) is State.RUNNING


def test_a_commit_that_comes_after_a_newer_one_is_superseded(hub, play):
    play.dag(webhook_runs=PerKey(overlap="latest"))
    earlier = next(play.times)
    play.start("synchronize", "b")
    play.send(updated_at=earlier)
    play.go()
    assert [says(hub, sha) for sha in (A, B)] == [State.SUPERSEDED, State.RUNNING]


def test_a_filter_writes_nothing(hub, play):
    play.dag(schedule=WebhookTopic(dags.LABELED.name, match={"draft": False}))
    play.send(draft=True)
    play.go()
    assert hub.requests == []


@pytest.mark.parametrize("is_paused", [False, True])
def test_an_asset_route_reports_too(is_paused, hub, play, stage, session):
    play.dag(schedule=Asset("site"))
    pause(session, is_paused)
    stage.send(github.push(sha=A), asset_routes=[{"topic": "github/my-org/web/push", "asset": "site"}])
    play.go()
    assert says(hub) is (State.MISSED_PAUSE if is_paused else State.RUNNING)


def test_a_result_yields_to_its_own_key_alone(hub, play):
    play.dag()
    play.end(play.start())
    play.end(play.start(number=8, fork=True), "failed")
    assert hub.states(A) == ["pending", "success"]
    play.end(play.start(), "failed")
    assert says(hub) is State.FAILED


def test_a_cancelled_run_yields_to_the_next_pull_request(hub, play):
    play.dag()
    play.start()
    play.send("closed")
    play.go()
    play.end(play.start(number=8))
    assert says(hub) is State.SUCCEEDED


def test_a_result_outlives_cleaning(hub, play, session):
    play.dag()
    play.end(play.start())
    for table in (DagRun, inbound_delivery):
        session.execute(delete(table))
    pause(session)
    play.send()
    play.reporter.step(sweep=True)
    assert hub.states(A) == ["pending", "success"]
    play.reporter.step(366 * 86400, sweep=True)
    assert play.stage.rows(webhook_status) == play.stage.rows(webhook_status_entry) == []


@pytest.mark.parametrize("is_audited", [True, False])
def test_a_mark_of_an_ended_run_shows(is_audited, hub, play, session):
    play.dag()
    play.end(run := play.start(), "failed")
    run.state = "success"
    if is_audited:
        session.add(Log("patch_dag_run", dag_id="preview", run_id=run.run_id))
    play.reporter.step(sweep=not is_audited)
    assert says(hub) is State.SUCCEEDED


def test_a_dag_that_goes_cancels_its_statuses_and_one_that_returns_takes_them_up(hub, play, session):
    dag = play.dag(max_active_runs=1)
    play.start()
    play.start("synchronize", "b")
    session.execute(update(DagModel).values(is_stale=True))
    play.reporter.step()
    assert [says(hub, sha) for sha in (A, B)] == [State.DAG_LOST] * 2
    play.sync_dags(dag)
    play.reporter.step()
    assert [says(hub, sha) for sha in (A, B)] == [State.RUNNING, State.WAITING]
    delete_dag("preview", session=session)
    assert has_statuses(session)
    play.reporter.step()
    assert [says(hub, sha) for sha in (A, B)] == [State.DAG_LOST] * 2
    assert not has_statuses(session)


@pytest.mark.parametrize(
    ("cancel_state", "deploy", "state"),
    [
        ("skipped", "success", State.INCOMPLETE),
        ("failed", "success", State.INCOMPLETE),
        ("failed", "failed", State.FAILED),
    ],
)
def test_a_run_with_a_cancelled_task_never_passes(cancel_state, deploy, state, hub, play, stage):
    with DAG("preview", schedule=dags.LABELED, webhook_status=play.dag().webhook_status) as dag:
        dags.Work(task_id="deploy")
        dags.Work(task_id="e2e", cancel_on=dags.PUSHED, cancel_state=cancel_state)
    play.sync_dags(dag)
    run = play.start()
    play.send("synchronize", "b")
    play.go()
    stage.put(run, {"deploy": deploy})
    play.go()
    assert says(hub) is state


@pytest.mark.parametrize(
    ("ending", "state"),
    [("skip_on", State.INCOMPLETE), ("timeout", State.INCOMPLETE), ("until", State.SUCCEEDED)],
)
def test_a_wait_that_gave_up_never_passes(ending, state, hub, play, stage, session):
    """After ``until``, the skip is the task's own choice."""
    play.dag()
    run = play.start()
    task = Try(stage.task_instances(run, "deploy")[0].id)
    conditions = {role: WebhookMatch("github", match={"action": action}) for role, action in ENDINGS.items()}
    with beside(session):
        task.start().register_gate(**conditions).park()
    if ending == "timeout":
        session.execute(update(inbound_wait).values(deadline=timezone.utcnow() - timedelta(seconds=1)))
        with beside(session):
            sweep_waits()
    else:
        play.send(ENDINGS[ending])
    stage.put(run, {"deploy": "skipped", "e2e": "skipped"})
    play.go()
    assert (run.state, says(hub)) == ("success", state)

    clean_waits(session)
    stage.clear(run, "e2e")
    play.go()
    stage.put(run, {"e2e": "success"})
    play.go()
    assert (run.state, run.clear_number, says(hub)) == ("success", 1, state)
    session.execute(delete(DagRun))
    clean_waits(session)
    assert stage.rows(inbound_wait) == []


def clean_waits(session):
    session.execute(update(inbound_wait).values(finished_at=timezone.utcnow() - timedelta(days=400)))
    with beside(session):
        list(clean_in_batches(lambda before, session: set()))


ENDINGS = {"until": "ready_for_review", "skip_on": "converted_to_draft"}


def test_forks_merge_groups_and_annotated_tags_report_to_the_repository_itself(app, play, stage):
    groups, pushes = (WebhookTopic(f"github/*/{event}") for event in ("merge_group", "push"))
    play.dag(schedule=dags.LABELED | groups | pushes)
    play.send(fork=True)
    group = {"action": "checks_requested", "merge_group": {"head_sha": B, "base_ref": "refs/heads/main"}}
    stage.send(group | {"repository": github.push()["repository"]}, "merge_group")
    stage.send(github.push(sha=C) | {"ref": "refs/tags/v1", "after": "d" * 40})
    play.go()
    written = {run.fields["head_sha"]: run.repository for run in app.check_runs.values()}
    assert written == dict.fromkeys((A, B, C), github.REPOSITORY)


def test_a_burst_takes_few_writes_and_settled_statuses_take_no_work(hub, play, stage, statements):
    play.dag(webhook_runs=PerKey(debounce=timedelta(minutes=5), max_deliveries=4))
    for commit in "1234":
        play.send("synchronize", commit)
        play.go()
    play.end(stage.runs()[0])
    assert [len(hub.states(commit * 40)) for commit in "1234"] == [2] * 4
    with statements() as sql:
        play.reporter.step()
    assert (len(hub.requests), sql.matching("^(insert|update|delete)")) == (8, [])


def test_a_dag_that_does_not_report_sends_no_statement_for_it(hub, play, stage, statements):
    play.dag("other", schedule=WebhookTopic("github/*/push"))
    checks = WebhookMatch("github", events=["check_run"])
    play.dag(
        schedule=dags.LABELED | WebhookTopic("github/*/check_run"), cancel_on=checks, webhook_status=None
    )
    with statements() as sql:
        play.send()
        stage.send(github.check_run())
        play.scheduler.step(2)
    assert sql.matching("webhook_status|inbound_pull_request|^select dag_commit_status") == []

"""Eight ways in which other systems' statuses go wrong."""

import pytest
from airflow.models import DagRun
from sqlalchemy import delete

from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.sdk import WebhookTopic
from webhooks_devel import dags, github
from webhooks_devel.code_hosts import Reply

A, B = "a" * 40, "b" * 40
MERGE_REQUESTS = {"schedule": WebhookTopic("gitlab/*/merge_request/open"), "cancel_on": None}


def test_a_deleted_run_does_not_stay_pending(hub, play, session):
    play.dag()
    play.start()
    session.execute(delete(DagRun))
    play.reporter.step()
    assert hub.shows(A)[:2] == ("error", State.RUN_LOST.description)


@pytest.mark.parametrize("kind", ["github", "gitlab"])
def test_a_write_that_lands_out_of_order_is_put_right(kind, make_host, play, stage):
    host = make_host(kind)
    play.dag(**MERGE_REQUESTS if kind == "gitlab" else {})
    play.merge_request() if kind == "gitlab" else play.send()
    host.faults = ["late"]
    play.go()
    play.end(stage.runs()[0])
    assert host.shows(A).state == "success"
    host.land()
    assert host.open_ones()
    play.reporter.step(61)
    assert (host.shows(A).state, host.open_ones()) == ("success", [])
    requests = len(host.requests)
    play.reporter.step(3600)
    assert len(host.requests) == requests


def test_an_older_run_that_is_cancelled_does_not_overwrite_the_newer(hub, play, stage):
    play.dag()
    late, older = next(play.times), play.start()
    play.end(play.start())
    play.send("closed")
    play.go()
    assert (older.state, hub.shows(A).state) == ("failed", "success")
    play.send(updated_at=late)
    play.scheduler.step()
    play.go()
    assert (stage.run_states(), hub.shows(A).state) == (["failed", "success", "failed"], "success")


@pytest.mark.parametrize(("fault", "checks"), [("forget", 1), ("late", 2)])
def test_a_create_without_an_answer_leaves_no_twin_open(fault, checks, app, play):
    play.dag()
    app.faults = [None, None, fault]
    run = play.start()
    play.reporter.restart()
    play.reporter.step(2)
    app.land()
    play.end(run)
    play.reporter.step(61)
    assert (len(app.checks_of(A)), app.shows(A).state, app.open_ones()) == (checks, "success", [])


def test_the_commit_is_the_deliverys_own_and_never_empty(hub, play, stage, explain):
    pushes = WebhookTopic("github/*/push", match={"deleted": [True, False]})
    play.dag(schedule=dags.LABELED | pushes)
    without = [stage.send(github.push(deleted=True)).inbound_delivery_id, play.send(sha="0" * 40)]
    without += [play.send(sha="not/a/commit"), play.send(repository="my-org/..")]
    play.send(merged=True)
    play.go()
    assert [request.path for request in hub.requests] == [f"/api/v3/repos/my-org/web/statuses/{A}"]
    assert [list(explain(record_id)) for record_id in without] == [["no_commit"]] * 4


def test_a_name_that_changes_midway_orphans_nothing(hub, play):
    play.dag(name="old")
    first = play.start()
    play.dag(name="new")
    second = play.start("synchronize", "b")
    play.dag(webhook_status=None)
    play.end(first)
    play.end(second)
    assert {which: shown[-1].state for which, shown in hub.statuses.items()} == {
        (A, "old"): "success",
        (B, "new"): "success",
    }


def test_no_update_is_too_long_or_stalls_on_a_rate_limit(lab, play, stage):
    assert all(len(state.description) <= 140 and state.description.isascii() for state in State)
    play.dag("d" * 240, **MERGE_REQUESTS)
    record_id = play.merge_request()
    lab.faults = [Reply(429, {}, {"Retry-After": "120"})]
    play.go()
    play.end(stage.runs()[0])
    play.reporter.step(100)
    assert len(lab.requests) == 1
    play.reporter.step(21)
    assert lab.states(A) == ["success"]
    assert lab.shows(A, f"airflow/{'d' * 240}").link.endswith(f"/deliveries/{record_id}")


def test_a_retry_that_passes_turns_the_status_green(app, play, stage):
    play.dag()
    play.end(run := play.start(), "failed")
    stage.clear(run, "e2e")
    play.go()
    assert app.shows(A).state == "in_progress"
    play.end(run)
    assert [check.shown.state for check in app.checks_of(A)] == ["failure", "success"]

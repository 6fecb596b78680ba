"""Hosts that fail, refuse and move, and the connections that lead to them."""

import logging
import runpy
import threading

import pytest
from structlog.testing import capture_logs

from airflow_webhooks.core.connections.loading import WebhookError
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.statuses import access
from airflow_webhooks.core.statuses.job import Reporter
from airflow_webhooks.sdk import CommitStatus, WebhookTopic
from webhooks_devel.code_hosts import TOKEN, Reply
from webhooks_devel.environment import ROOT
from webhooks_devel.github import push
from webhooks_devel.status_hosts import APP_ID
from webhooks_devel.waiting import TIMEOUT

A, B = "a" * 40, "b" * 40
MERGE_REQUESTS = {"schedule": WebhookTopic("gitlab/*/merge_request/open"), "cancel_on": None}


@pytest.fixture
def check(session):
    """Returns what ``check`` says of statuses, by level."""

    def check():
        session.rollback()
        results = check_installation(session=session)
        return {r.level: r.message for r in results if r.dag_id == "preview" and not r.webhook}

    return check


@pytest.fixture(autouse=True)
def no_probe(settings):
    settings(use_notifications=False)


def test_a_host_that_is_back_gets_the_present_and_not_the_history(hub, play, stage, check):
    play.dag()
    hub.usual_fault = lambda: Reply(503)
    for number, commit in enumerate("abcdef"):
        play.send("labeled", commit, number + 1)
    play.go()
    assert len(hub.requests) == 3
    assert "not written yet: 6. GitHub answered 503" in check()["warning"]
    for run in stage.runs():
        stage.put(run, {"deploy": "success", "e2e": "success"})
    play.go()
    hub.usual_fault = lambda: None
    play.reporter.step(31)
    assert [hub.states(commit * 40) for commit in "abcdef"] == [["success"]] * 6
    assert check() == {"ok": "Reports on commits as 'airflow/preview', through host."}


def test_a_host_that_hangs_delays_no_other_and_loses_no_change(make_host, play, stage, session):
    slow, quick = make_host("github", "slow"), make_host("github")
    play.dag(conn_id="slow")
    play.dag("other")
    slow.faults = [release := threading.Event()]
    second = Reporter(lambda _: None)

    def look(reporter):
        session.commit()
        for thread in reporter.look():
            if thread.name.endswith("host"):
                thread.join(TIMEOUT)

    play.send()
    look(play.reporter.real)
    assert slow.is_held_up.wait(TIMEOUT)
    play.scheduler.step()
    play.send("closed")
    play.scheduler.step()
    look(second)  # As if the lease had passed on.
    second.close()
    assert (stage.run_states(), quick.states(A), len(slow.requests)) == (
        ["failed"] * 2,
        ["pending", "error"],
        1,
    )
    release.set()
    play.reporter.step()
    assert slow.states(A) == ["pending", "error"]


@pytest.mark.parametrize("kind", ["github", "gitea"])
def test_a_commit_that_the_host_refuses_holds_up_no_other_and_is_given_up(kind, make_host, play, explain):
    host = make_host(kind)
    host.unknown_commits.add(A)
    play.dag(schedule=WebhookTopic(f"{kind}/*/push"))
    record_id, _ = (play.send_to(kind, push(sha=sha), "push") for sha in (A, B))
    play.go()
    assert (host.shows(A), host.shows(B).state) == (None, "pending")
    assert "No commit found" in explain(record_id)["status_failed"]
    play.reporter.step(8 * 86400)
    assert "given up" in explain(record_id)["status_failed"]


def test_an_outage_that_outlasts_the_retention_leaves_nothing_pending(hub, play):
    play.dag()
    run = play.start()
    hub.faults = [Reply(503), Reply(503)]
    play.end(run)
    play.reporter.step(8 * 86400)
    play.reporter.step(31)
    assert hub.states(A) == ["pending", "success"]


def test_the_quick_starts_copy_of_the_example_needs_no_connection(sync_dags, webhooks, tmp_path):
    lines = (ROOT / "devel-common" / "dags" / "preview.py").read_text().splitlines(keepends=True)
    (path := tmp_path / "preview.py").write_text(
        "".join(line for line in lines if "CommitStatus" not in line)
    )
    sync_dags(runpy.run_path(str(path))["preview"]())
    checked = webhooks("check").out
    assert ("preview" in checked, "github_default" in checked) == (True, False)


def test_a_missing_connection_and_a_bad_token_are_problems_until_they_are_mended(
    hub, connect, play, check, caplog
):
    play.dag(conn_id="later")
    assert "There is no connection later" in check()["problem"]
    caplog.set_level(logging.DEBUG)
    with capture_logs() as logs:
        play.end(run := play.start())
        connect(hub.connection | {"password": "an-old-token"}, "later")
        hub.faults = [Reply(401, {"message": "Bad credentials: an-old-token"})]
        play.reporter.step(11)
        play.reporter.step(11)
    assert (run.state, len(hub.requests)) == ("success", 1)
    assert "401: 'Bad credentials: ***'. The token or key is wrong" in check()["problem"]
    assert "401" in str(logs)
    assert "an-old-token" not in str(logs) + caplog.text
    connect(hub.connection, "later")
    play.reporter.step(11)
    assert (hub.states(A), list(check())) == (["success"], ["ok"])


def test_a_mistyped_conn_id_is_mended_in_the_dag(hub, play):
    play.dag(conn_id="hsot")
    play.end(play.start())
    play.dag()
    play.reporter.step()
    assert hub.states(A) == ["success"]


def test_an_app_without_the_permission_is_a_problem(app, play, check):
    play.dag()
    app.app_may_write = False
    play.start()
    assert "Resource not accessible by integration'. The App must be installed" in check()["problem"]
    app.app_may_write = True
    play.reporter.step(5)
    assert app.states(A) == ["in_progress"]


def test_an_apps_token_is_shared_and_renewed_and_a_forgotten_check_is_made_anew(app, play):
    play.dag()
    first, second = play.start(), play.start("synchronize", "b")
    assert len(app.installation_tokens) == 1
    app.installation_tokens.clear()
    play.end(first)
    del app.check_runs[app.checks_of(B)[0].id]
    play.end(second)
    assert [app.shows(sha).state for sha in (A, B)] == ["success"] * 2


def test_a_change_from_a_token_to_an_app_closes_the_status(hub, connect, play):
    play.dag()
    run = play.start()
    connect(hub.app_connection)
    play.reporter.restart()
    play.end(run)
    assert (hub.open_ones(), len(hub.checks_of(A))) == ([], 1)


def test_the_token_follows_a_redirect_only_within_its_host(make_host, play, check):
    hub, elsewhere = make_host("github"), make_host("github", "unused")
    play.dag()
    path = f"/api/v3/repos/my-org/renamed/statuses/{A}"
    hub.faults = [Reply(307, None, {"Location": host.url + path}) for host in (elsewhere, hub)]
    play.start()
    assert "redirects to another host" in check()["problem"]
    play.reporter.step(2)
    assert (hub.states(A), elsewhere.requests) == (["pending"], [])


def test_a_page_that_is_not_the_api_is_no_success(hub, play, check):
    play.dag()
    hub.faults = [Reply(200, b"<html>Sign in</html>")]
    play.start()
    assert "not the API's" in check()["problem"]


def test_gitlab_closes_a_job_in_the_pipeline_that_has_it(lab, play, stage):
    play.dag(**MERGE_REQUESTS)
    first = lab.add_pipeline("5", A, "change")
    play.merge_request()
    lab.faults = ["forget", Reply(409, {"message": "Another update is in progress"})]
    play.reporter.step()
    lab.add_pipeline("5", A, "change")
    play.go()
    play.reporter.step(3)
    assert lab.shows(A).state == "running"
    stage.clear(run := stage.runs()[0])
    run.state = "queued"
    play.reporter.step()
    play.scheduler.step()
    play.end(run)
    assert [(job.pipeline_id, job.shown.state) for job in lab.jobs] == [(first, "success")]


@pytest.mark.parametrize(
    ("closed", "place"), [(set(), ("6", A, "change")), ({"6"}, ("5", A, "refs/merge-requests/7/head"))]
)
def test_gitlab_reports_to_a_fork_if_it_may(closed, place, lab, play, stage):
    lab.closed_projects = closed
    play.dag(**MERGE_REQUESTS)
    play.merge_request(source_project_id=6)
    play.go()
    play.end(stage.runs()[0])
    assert (list(lab.pipelines.values()), lab.states(A)) == ([place], ["running", "success"])


@pytest.mark.parametrize(
    ("fields", "host", "api"),
    [
        ({"host": "127.0.0.1", "port": 8443}, "GitHub", "https://127.0.0.1:8443/api/v3"),
        ({"host": "127.0.0.1", "schema": "http"}, "Gitea", "http://127.0.0.1/api/v1"),
        ({"host": "https://127.0.0.1/git/api/v4/"}, "GitLab", "https://127.0.0.1/git/api/v4"),
        ({"conn_type": "github"}, "GitHub", "http://127.0.0.1:1/api/v3"),
    ],
)
def test_the_apis_address(fields, host, api, connect, monkeypatch):
    monkeypatch.setattr(access, "PUBLIC_SITES", {"github": "http://127.0.0.1:1"})
    connect({"conn_type": "generic", "password": TOKEN} | fields)
    assert access.read_access("host").api(host) == api


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"host": None}, "the host is empty"),
        ({"host": None, "conn_type": "gitlab"}, "not one to GitHub"),
        ({"host": "https://me:secret@127.0.0.1"}, "no address"),
        ({"password": ""}, "the password is empty"),
        ({"password": "Bearer secret"}, "Give the token alone"),
        ({"conn_type": "inbound_webhook"}, "a webhook's secret"),
        ({"password": "", "extra": {"app_id": APP_ID}}, "both app_id and app_private_key"),
        ({"extra": {"app_id": APP_ID, "app_private_key": "secret"}}, ".pem file"),
    ],
)
def test_a_connection_that_cannot_work_says_why(fields, cause, connect, monkeypatch):
    monkeypatch.setattr(access, "PUBLIC_SITES", {"gitlab": "http://127.0.0.1:1"})
    connect({"conn_type": "generic", "host": "127.0.0.1", "password": TOKEN} | fields)
    with pytest.raises(WebhookError, match=cause) as raised:
        access.read_access("host").api("GitHub")
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    "arguments", [("",), (None,), ("host", ""), ("host", "n" * 256), ("host", "{{ ds }}")]
)
def test_bad_arguments_are_refused_as_the_dag_is_parsed(arguments):
    with pytest.raises((TypeError, ValueError), match="of a CommitStatus"):
        CommitStatus(*arguments)

"""Each team's statuses are written with its own connection, and no team's depend on another's."""

import json

import pytest
from airflow.models import Connection
from airflow.models.dagbundle import DagBundleModel
from airflow.models.team import Team

from airflow_webhooks.core.connections.loading import NoConnectionError
from airflow_webhooks.core.diagnostics.statuses import on_writes
from airflow_webhooks.core.statuses.access import read_access
from airflow_webhooks.sdk import CommitStatus, WebhookTopic
from webhooks_devel import dags, github

A = "a" * 40
SHARED = {"red": ["**"], "blue": ["**"]}


@pytest.fixture(autouse=True)
def teams(served, session, conf_vars, connect):
    conf_vars({("core", "multi_team"): True})
    connect({"conn_type": "inbound_webhook", "password": "s", "extra": {"teams": SHARED}}, "webhook_github")
    for name in SHARED:
        session.add(bundle := DagBundleModel(name=name))
        bundle.teams.append(Team(name=name))
    session.commit()


@pytest.fixture
def report(sync_dags):
    def report(team, dag_id=None, conn_id="host", name="ci", **arguments):
        status = CommitStatus(conn_id, name)
        sync_dags(dags.preview(dag_id or team, webhook_status=status, **arguments), bundle=team)

    return report


@pytest.fixture
def start(stage, play):
    def start():
        stage.send(github.pull_request("labeled", 7, sha=A), teams=SHARED)
        play.go()

    return start


def test_one_name_on_one_commit_goes_through_each_teams_connection(make_host, report, start, play, stage):
    hosts = {team: make_host("github", f"_{team}___host") for team in SHARED}
    of_no_team = make_host("github")
    for team in SHARED:
        report(team)
    start()
    play.end(stage.runs("red")[0], "failed")
    assert [host.shows(A, "ci").state for host in hosts.values()] == ["failure", "pending"]
    assert of_no_team.requests == []


def test_a_team_without_the_connection_neither_borrows_nor_holds_up_anothers(
    make_host, report, start, session
):
    blues = make_host("github", "_blue___host")
    for team in SHARED:
        report(team, name=team)
    start()
    assert (blues.shows(A, "red"), blues.shows(A, "blue").state) == (None, "pending")
    [(_, problem)] = on_writes("red", session=session)
    assert "no connection host that the team 'red' may use" in problem
    assert on_writes("blue", session=session) == []


@pytest.mark.parametrize("by_extra", [False, True])
def test_another_teams_stored_connection_is_not_found(by_extra, app, session):
    extra = app.app_connection["extra"] | ({"team_name": "blue"} if by_extra else {})
    fields = {"host": app.url, "extra": json.dumps(extra), "team_name": None if by_extra else "blue"}
    session.add(Connection("blues", "inbound_webhook", **fields))
    session.commit()
    assert read_access("blues", "blue").app_id
    for team in ("red", None):
        with pytest.raises(NoConnectionError):
            read_access("blues", team)


def test_a_dag_that_moves_ends_its_status_and_picks_no_other_of_its_old_teams_connections(
    make_host, report, start, play, stage
):
    began_on, other = make_host("github", "_red___host"), make_host("github", "_red___other")
    report("red", "moving")
    start()
    report("blue", "moving", conn_id="other")
    play.end(stage.runs()[0])
    assert (began_on.shows(A, "ci").state, other.requests) == ("success", [])


@pytest.mark.parametrize("kind", ["github", "app"])
def test_another_teams_echo_starts_nothing_and_its_name_silences_nothing(
    kind, make_host, report, start, play, stage
):
    host = make_host(kind, "_red___host")
    report("red", name="lint")
    start()
    play.end(stage.runs()[0])
    events = [WebhookTopic(f"github/*/{event}") for event in ("status", "check_run", "check_suite")]
    report("blue", schedule=events[0] | events[1] | events[2], cancel_on=None)
    for echo in list(host.echoes):
        stage.send(*echo, teams=SHARED)
    play.scheduler.step()
    assert (bool(host.echoes), stage.runs("blue")) == (True, [])
    stage.send(github.check_run("lint", sha=A), teams=SHARED)
    play.scheduler.step()
    assert len(stage.runs("blue")) == 1


def test_rerun_acts_only_within_the_audience(make_host, report, start, play, stage):
    app = make_host("app", "_red___host")
    report("red")
    start()
    play.end(run := stage.runs()[0])
    for options, clears in [({"webhook": "gitea", "team_name": "blue"}, 0), ({"teams": SHARED}, 1)]:
        stage.send(*app.press_rerun(A, "ci"), **options)
        play.reporter.step()
        assert run.clear_number == clears

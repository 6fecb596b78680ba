"""Whose webhook a connection makes, and what ``add``, ``check`` and the Dag processor say of it."""

import json

import pytest
from airflow import configuration
from airflow.models import Connection
from airflow.models.dagbundle import DagBundleModel
from airflow.models.dagwarning import DagWarning
from airflow.models.team import Team
from airflow.secrets import BaseSecretsBackend
from sqlalchemy import select

from airflow_webhooks.core.connections.loading import (
    BackendError,
    BadOptionError,
    NoConnectionError,
    build_webhook,
    read_webhook,
)
from airflow_webhooks.core.dag_processor import _recent_webhook
from airflow_webhooks.core.deliveries.audience import Audience
from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch, WebhookTopic
from webhooks_devel import dags, github
from webhooks_devel.stage import github_delivery


@pytest.fixture
def teams(session, conf_vars):
    """Each team has a bundle of its name."""
    conf_vars({("core", "multi_team"): True})
    for name in ("red", "blue"):
        session.add(bundle := DagBundleModel(name=name))
        bundle.teams.append(Team(name=name))
    session.commit()


def as_json(secret="secret", **extra):
    return json.dumps({"conn_type": "inbound_webhook", "password": secret, "extra": extra})


@pytest.fixture
def connect(monkeypatch):
    def connect(team=None, secret="secret", **extra):
        scope = f"_{team.upper()}___" if team else ""
        monkeypatch.setenv(f"AIRFLOW_CONN_{scope}WEBHOOK_GITHUB", as_json(secret, **extra))
        _recent_webhook.cache_clear()

    return connect


def store(session, team, **extra):
    fields = {"password": "stored", "extra": json.dumps(extra), "team_name": team}
    session.add(Connection("webhook_github", "inbound_webhook", **fields))
    session.commit()


def checked(webhooks, level):
    results = webhooks("check", "github", "--output", "json").json()
    return [(r["dag_id"], r["message"]) for r in results if r["level"] == level and r["webhook"]]


class TeamsVault(BaseSecretsBackend):
    def get_conn_value(self, conn_id, team_name=None):
        if team_name == "blue":
            raise PermissionError
        return as_json() if team_name == "red" and conn_id == "webhook_github" else None


class OlderVault:
    def get_connection(self, conn_id):
        return None


@pytest.mark.parametrize("place", ["database", "variable", "backend", "extra"])
def test_a_teams_connection_makes_a_teams_webhook(place, teams, session, connect, monkeypatch):
    if place == "database":
        store(session, "red")
    elif place == "backend":
        (vault := TeamsVault())._set_connection_class(Connection)
        monkeypatch.setattr(configuration, "ensure_secrets_loaded", lambda: [OlderVault(), vault])
    else:
        connect("red") if place == "variable" else connect(team_name="red")
    assert read_webhook("github").audience == Audience(owner="red")


def test_a_backend_that_fails_for_a_team_may_have_the_connection(teams, monkeypatch):
    monkeypatch.setattr(configuration, "ensure_secrets_loaded", lambda: [TeamsVault()])
    with pytest.raises(BackendError, match="TeamsVault raised PermissionError"):
        read_webhook("gitlab")


def test_no_team_takes_over_a_name(teams, session, connect):
    store(session, "blue")
    connect("red")
    with pytest.raises(BadOptionError, match="Several teams have a connection webhook_github"):
        read_webhook("github")
    connect(secret="everybody's")
    webhook = read_webhook("github")
    assert (webhook.audience, webhook.secrets) == (Audience(), ("everybody's",))


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_a_delivery_carries_its_webhooks_audience(form, teams):
    shared = form({"red": ["my-org/web"], "blue": ["other/*"]})
    assert github_delivery(github.pull_request("opened"), teams=shared).hearers == {None, "red"}


@pytest.mark.parametrize(
    ("team", "extra", "cause"),
    [
        (None, {"teams": ["red"]}, "must give each team a list"),
        (None, {"teams": "red"}, "must give each team a list"),
        (None, {"teams": {"red": "**"}}, "a list of one or more paths"),
        (None, {"team_name": 7}, "must be the name of a team"),
        ("red", {"teams": {"blue": ["**"]}}, "cannot be shared"),
        ("red", {"team_name": "blue"}, "remove the extra team_name"),
    ],
)
def test_a_malformed_audience_opens_nothing(team, extra, cause, teams, connect, webhooks):
    connect(team, **extra)
    with pytest.raises(BadOptionError, match=cause):
        read_webhook("github")
    assert [cause in message for _, message in checked(webhooks, "problem")] == [True]


def test_an_unknown_team_is_a_problem_that_costs_the_others_nothing(teams, connect, webhooks):
    connect(teams={"red": ["my-org/web"], "bleu": ["**"]})
    [(_, problem)] = checked(webhooks, "problem")
    assert "names the team 'bleu', which Airflow does not have. Did you mean 'blue'?" in problem
    assert [read_webhook("github").audience.includes(team) for team in ("red", "blue")] == [True, False]
    assert any("by the team 'red' for my-org/web" in message for _, message in checked(webhooks, "ok"))


def test_without_multi_team_nothing_is_a_teams(session, connect, webhooks):
    connect("red")
    with pytest.raises(NoConnectionError):
        read_webhook("github")
    assert build_webhook("github", "secret", {"teams": 7, "team": "a note"}).audience == Audience()
    connect(team_name="red")
    assert "means nothing without [core] multi_team" in checked(webhooks, "problem")[0][1]
    assert "takes [core] multi_team" in webhooks("add", "gitlab", "--team", "red").failure


def test_add_makes_a_teams_webhook(teams, webhooks, session):
    for arguments, cause in {
        ("--team", "rad"): "Did you mean 'red'?",
        ("--team", ""): "--team is empty",
        ("--extra", '{"teams": {"green": ["**"]}}'): "the team 'green'",
        ("--team", "red", "--extra", '{"teams": {"blue": ["**"]}}'): "cannot be shared",
    }.items():
        assert cause in webhooks("add", "github", *arguments).failure
    assert "Team    red" in webhooks("add", "github", "--team", "red").out
    assert "exists, and is unchanged" in webhooks("add", "github", "--team", "blue").failure
    assert session.scalars(select(Connection.team_name).filter_by(conn_id="webhook_github")).all() == ["red"]
    assert read_webhook("github").audience == Audience(owner="red")


def naming_dags():
    made = [
        dags.preview("starts", cancel_on=None),
        dags.preview("cancels", schedule=None),
        dags.preview("gates", schedule=None, cancel_on=None),
        dags.preview("waits", schedule=None, cancel_on=None),
    ]
    until = WebhookMatch("github", events=["pull_request"])
    WaitForWebhookOperator(task_id="gate", until=until, about="my-org/web#7", dag=made[2])
    WaitForWebhookOperator(task_id="wait", webhook="github", match={"number": 7}, dag=made[3])
    return made


def warnings(session):
    return {row.dag_id: row.message for row in session.scalars(select(DagWarning))}


@pytest.mark.parametrize(
    ("bundle", "extra", "whom"),
    [
        ("red", {}, "Ask whoever manages the connection webhook_github to add 'red'"),
        ("red", {"team_name": "blue"}, "It belongs to the team 'blue'. Ask that team"),
        ("dags-folder", {"team_name": "blue"}, "not open to Dags without a team"),
    ],
)
def test_a_dag_that_cannot_hear_is_told_whom_to_ask(
    bundle, extra, whom, teams, connect, sync_dags, session, webhooks
):
    connect(**extra)
    sync_dags(*naming_dags(), bundle=bundle)
    told = {dag_id for dag_id, message in warnings(session).items() if whom in message}
    assert told == {"starts", "cancels", "gates", "waits"}
    problems = [(dag_id, whom in message) for dag_id, message in checked(webhooks, "problem")]
    assert problems == [("cancels", True), ("gates", True), ("starts", True)]
    assert not any(dag_id for dag_id, _ in checked(webhooks, "ok"))
    connect(teams={"red": ["**"]})
    sync_dags(*naming_dags(), bundle=bundle)
    assert warnings(session) == {}


def test_a_topic_outside_the_teams_paths_is_warned_of(teams, connect, sync_dags, session):
    connect(teams={"red": ["My-Org/data-*"]})
    paths = {"heard": "my-org/data-lake", "wide": "my-org/*", "unheard": "my-org/web"}
    topics = {dag_id: WebhookTopic(f"github/{path}/pull_request") for dag_id, path in paths.items()}
    sync_dags(*(dags.preview(dag_id, schedule=topic) for dag_id, topic in topics.items()), bundle="red")
    [(dag_id, message)] = warnings(session).items()
    assert (dag_id, "hears only the paths My-Org/data-*" in message) == ("unheard", True)


def test_check_says_when_a_switch_overrules_the_configuration(webhooks, settings):
    def overruled():
        results = webhooks("check", "--output", "json").json()
        return {r["webhook"]: r["message"] for r in results if "A switch overrules" in r["message"]}

    webhooks("add", "github")
    assert overruled() == {}
    webhooks("add", "gitlab")
    webhooks("disable", "github")
    said = overruled()
    assert ("which lists 'github'" in said["github"], "leaves 'gitlab' out" in said["gitlab"]) == (True, True)
    settings(names="gitlab")
    assert overruled() == {}
    settings(names="")
    assert overruled() == {}

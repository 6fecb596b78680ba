"""A comment gets the commit that its pull request had just before."""

from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from airflow_webhooks.core.db.tables import inbound_delivery, inbound_pull_request
from airflow_webhooks.sdk import WebhookTopic
from webhooks_devel import github
from webhooks_devel.commands import airflow
from webhooks_devel.components import beside

A, B = "a" * 40, "b" * 40
NOW = datetime.now(UTC).replace(microsecond=0)


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def attributes_of_comment(stage, number=7, **fields):
    stage.send(github.comment("/deploy", number, **fields))
    return stage.rows(inbound_delivery)[-1].description["attributes"]


def test_a_command_starts_a_run_that_reports_on_the_pull_requests_commit(hub, play, stage):
    command = WebhookTopic("github/*/issue_comment", match={"command": "/deploy", "fork": False})
    play.dag(schedule=command)
    play.send("opened")
    play.send("opened", "b", 8, fork=True, draft=True)
    of_fork = attributes_of_comment(stage, 8)
    attributes_of_comment(stage)
    play.go()
    wanted = {"head_sha": B, "branch": "change-8", "base_branch": "main", "fork": "true", "draft": "true"}
    assert of_fork.items() >= wanted.items()
    assert (hub.states(A), hub.states(B)) == (["pending"], [])


def test_only_the_pull_requests_own_events_of_an_earlier_second_count(stage):
    assert "head_sha" not in attributes_of_comment(stage, updated_at=ago(70))
    stage.send(github.pull_request("synchronize", 7, sha=A, updated_at=ago(50)))
    stage.send(github.pull_request("opened", 7, sha="c" * 40, updated_at=ago(60)))
    stage.send(github.check_run(number=7, sha="d" * 40, completed_at=ago(40)))
    stage.send(github.pull_request("synchronize", 7, sha=B, updated_at=ago(30)))
    assert attributes_of_comment(stage, updated_at=ago(30))["head_sha"] == A
    assert attributes_of_comment(stage, updated_at=ago(29))["head_sha"] == B


@pytest.mark.parametrize("command", ["webhooks", "db"])
def test_the_commit_is_remembered_while_the_pull_request_is_open(command, stage, session):
    def clean(days):
        later = NOW + timedelta(days=days)
        before = [
            "--clean-before-timestamp",
            later.isoformat(),
            "--tables",
            "inbound_delivery",
            "--skip-archive",
            "-y",
        ]
        with beside(session), time_machine.travel(later):
            airflow(command, "clean", *before if command == "db" else ())
        assert stage.rows(inbound_delivery) == []

    stage.send(github.pull_request("synchronize", 7, sha=B, updated_at=ago(20)))
    stage.send(github.pull_request("opened", 7, sha=A, updated_at=ago(30)))
    clean(8)
    assert attributes_of_comment(stage)["head_sha"] == B
    stage.send(github.pull_request("closed", 7, sha=B))
    clean(9)
    assert stage.rows(inbound_pull_request) == []

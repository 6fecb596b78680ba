"""Among each other, and only there, the checks of different commits go by when they were created."""

import itertools
from datetime import timedelta
from types import SimpleNamespace

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.sdk import DAG

from airflow_webhooks.core.deliveries.order import Position, oldest_first
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from airflow_webhooks.sdk.delivery import _in_order
from airflow_webhooks.shared.checks import check_mark
from webhooks_devel import github
from webhooks_devel.dags import Work
from webhooks_devel.pull_requests import BITBUCKET, FIRST, GITEA, GITHUB, GITLAB, SECOND, at
from webhooks_devel.senders import read

# The newer commit's CI, and then the older commit's, which ends later.
GREEN = {
    **{
        host.source: [
            host.workflow("success", 390, 2, set_off=30, head_sha=SECOND),
            host.workflow("success", 400, 1),
        ]
        for host in (GITHUB, GITEA)
    },
    "gitlab": [
        GITLAB.pipeline("success", 390, 2, set_off=30, sha=SECOND),
        GITLAB.pipeline("success", 400, 1),
    ],
    "bitbucket": [BITBUCKET.status("SUCCESSFUL", 390, 30, SECOND), BITBUCKET.status("SUCCESSFUL", 400)],
    "check_run": [
        GITHUB.check("test", "success", 390, 2, 2, set_off=30, sha=SECOND),
        GITHUB.check("test", "success", 400, 1),
    ],
}


@pytest.fixture
def deploy(sync_dags, stage, scheduler):
    """Stores a Dag that the first delivery would start, and plays them all with a round after each."""

    def deploy(*sent, key="branch", **arguments):
        deliveries = [read(one.source, one.payload, one.event) for one in sent]
        passed = {"conclusion": deliveries[0].description.attributes["conclusion"]}
        topic = WebhookTopic(max(deliveries[0].topics, key=len), key=key, match=passed)
        with DAG("deploy", schedule=topic, **arguments) as dag:
            Work(task_id="deploy")
        sync_dags(dag)
        for delivery in deliveries:
            stage.send(delivery)
            scheduler.step()

    return deploy


def commits(run):
    extras = _in_order([event.extra for event in run.consumed_asset_events])
    return [extra["attributes"]["head_sha"] for extra in extras]


@pytest.mark.parametrize("name", GREEN)
def test_the_older_commit_is_not_deployed_after_the_newer(name, deploy, stage, scheduler):
    deploy(*GREEN[name], key=None if name == "check_run" else "branch", webhook_runs=PerKey(overlap="latest"))
    stage.put(stage.runs()[0], {"deploy": "success"})
    for _ in range(3):
        scheduler.step(timers=True)
    assert list(map(commits, stage.runs())) == [[SECOND]]


def test_the_newer_commit_is_the_newest_of_a_shared_run(deploy, stage, scheduler):
    deploy(*GREEN["github"], webhook_runs=PerKey(overlap="latest", debounce=timedelta(minutes=1)))
    with time_machine.travel(timezone.utcnow() + timedelta(minutes=2)):
        scheduler.step(timers=True)
    assert list(map(commits, stage.runs())) == [[FIRST, SECOND]]


@pytest.mark.parametrize("step", [1, -1])
def test_the_newer_commits_check_cancels_the_olders_run_in_either_order_of_arrival(
    step, deploy, stage, scheduler
):
    deploy(*GREEN["github"][::step], cancel_on=WebhookMatch("github", events=["workflow_run"], key="branch"))
    scheduler.step()
    assert {commits(run)[0]: run.state for run in stage.runs()} == {FIRST: "failed", SECOND: "running"}


def test_against_other_deliveries_a_check_goes_by_its_time(deploy, stage):
    push = GITHUB.opened()._replace(event="push", payload=github.push(sha=SECOND, pushed_at=at(30)))
    deploy(GREEN["github"][1], push, cancel_on=WebhookMatch("github", events=["push"], key="branch"))
    assert stage.run_states() == ["running"]


def test_a_failure_cancels_the_run_of_another_check_of_its_commit(deploy, stage):
    failed = WebhookMatch("github", events=["check_run"], match={"conclusion": "failure"})
    lint, test = GITHUB.check("lint", "success", 20, 2, 2, set_off=10), GITHUB.check("test", "failure", 90, 1)
    deploy(lint, test, key=None, cancel_on=failed, webhook_runs=PerKey(overlap="latest"))
    assert stage.run_states() == ["failed"]


def test_a_push_between_two_checks_leaves_one_order():
    def placed(name, second, mark=None):
        return SimpleNamespace(name=name, position=Position(second, 0, 0, 0, mark))

    old, new = placed("old", 400, check_mark(1, "ci", "a")), placed("new", 300, check_mark(30_000, "ci", "b"))
    for arrivals in itertools.permutations([old, new, placed("push", 350)]):
        assert [one.name for one in oldest_first(arrivals)] == ["old", "push", "new"]

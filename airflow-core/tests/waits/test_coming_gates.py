"""Cleaning keeps the deliveries that a gate will count, until its run has passed it."""

from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.sdk import DAG

from airflow_webhooks.core import background
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch
from webhooks_devel.commands import airflow
from webhooks_devel.components import beside
from webhooks_devel.dags import LABELED, Work
from webhooks_devel.github import check_run, pull_request
from webhooks_devel.waits import Try

SHA = "ab" * 20
MERGED = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed"}, correlation_key_conf="pr"
)
GREEN = WebhookMatch("github", events=["check_run"], match={"conclusion": "success"}, key="head_sha")


def in_background():
    [job] = [job for job in background.configured_jobs() if job.name == "cleaning"]
    job.run(lambda: None)


def command(*arguments):
    assert airflow(*arguments).failure == ""


CLEANERS = {
    "webhooks clean": lambda: command("webhooks", "clean"),
    "in the background": in_background,
    "db clean": lambda: command(
        "db",
        "clean",
        "-y",
        "--error-on-cleanup-failure",
        "--skip-archive",
        "--tables=inbound_delivery",
        "--clean-before-timestamp",
        timezone.utcnow(),
    ),
}


@pytest.fixture(params=CLEANERS)
def clean(request, stage, settings):
    """Cleans eight days from now, and returns the ids of the records that are left."""
    settings(names="github", clean_interval=3600)

    def clean():
        with beside(stage.session), time_machine.travel(timezone.utcnow() + timedelta(days=8)):
            CLEANERS[request.param]()
        return [row.id for row in stage.rows(inbound_delivery)]

    return clean


@pytest.fixture
def declare(sync_dags):
    def declare(until, **arguments):
        with DAG("gated", schedule=LABELED, **arguments) as dag:
            Work(task_id="build") >> WaitForWebhookOperator(task_id="gate", until=until, timeout=60)
        sync_dags(dag)

    return declare


def reach_gate(stage, run, until, **arguments):
    stage.put(run, {"build": "success", "gate": "running"})
    task = Try(stage.task_instances(run, "gate")[0].id)
    stage.session.commit()
    return task.register_gate(until=until, **arguments).park()


def test_a_check_that_passed_before_the_gate_is_kept_and_no_other(declare, clean, stage, scheduler):
    declare(GREEN)
    own = stage.send(pull_request("labeled", 7, label="preview", sha=SHA))
    scheduler.step()
    green = stage.send(check_run("test", "success", None, sha=SHA))
    stage.send(check_run("test", "success", None, sha="cd" * 20))
    stage.send(pull_request("edited", 7, sha=SHA))
    assert clean() == [own.inbound_delivery_id, green.inbound_delivery_id]
    [run] = stage.runs()
    assert reach_gate(stage, run, GREEN).states == ("scheduled", "resumed")
    stage.put(run, {"gate": "success"})
    scheduler.step()
    assert clean() == []


def test_so_is_one_about_the_key_in_a_runs_conf(declare, clean, stage, trigger_run):
    declare(MERGED)
    run = trigger_run("gated", conf={"pr": "my-org/web#7"})
    trigger_run("gated")  # This run has no key.
    merged, _ = (stage.send(pull_request("closed", number)) for number in (7, 8))
    assert clean() == [merged.inbound_delivery_id]
    assert reach_gate(stage, run, MERGED).states == ("scheduled", "resumed")


def test_and_one_for_a_delivery_that_still_waits_for_its_run(declare, clean, stage, scheduler):
    declare(GREEN)
    stage.send(pull_request("labeled", 7, label="preview", sha=SHA))
    green, other = (stage.send(check_run("test", "success", None, sha=sha)) for sha in (SHA, "cd" * 20))
    left = clean()
    assert (green.inbound_delivery_id in left, other.inbound_delivery_id in left) == (True, False)
    scheduler.step()
    assert reach_gate(stage, stage.runs()[0], GREEN).states == ("scheduled", "resumed")


def test_a_templated_key_keeps_its_events_as_far_back_as_the_gate_reads(sync_dags, clean, stage, trigger_run):
    lookback = timedelta(days=1)
    with DAG("gated") as dag:
        gate = WaitForWebhookOperator(
            task_id="gate", until=MERGED, about="{{ params.pr }}", lookback=lookback
        )
        Work(task_id="build") >> gate
    sync_dags(dag)
    _, merged = (
        stage.send(pull_request("closed", number), received_at=timezone.utcnow() - timedelta(hours=hours))
        for number, hours in ((7, 100), (8, 20))
    )
    stage.send(check_run("test", "success", None, sha=SHA))
    run = trigger_run("gated")
    assert clean() == [merged.inbound_delivery_id]
    task = reach_gate(stage, run, MERGED, about="my-org/web#8", lookback=lookback)
    assert task.states == ("scheduled", "resumed")

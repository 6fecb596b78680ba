"""Which cause ``explain`` leads with, and that the commands which it suggests work as pasted."""

import itertools
import re
import shlex
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone

from airflow_webhooks.core.diagnostics.explain import explain_stored, near_misses
from airflow_webhooks.core.diagnostics.feed import get_deliveries
from airflow_webhooks.core.diagnostics.findings import likeliest_cause
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel.commands import airflow
from webhooks_devel.components import beside
from webhooks_devel.dags import preview
from webhooks_devel.github import comment, pull_request
from webhooks_devel.waits import Try

LABELED = "github/my-org/web/pull_request/labeled"
MEMBERS = {"association": ["OWNER", "MEMBER"]}


@pytest.fixture(autouse=True)
def connection(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")


@pytest.fixture
def run(session):
    def run(*arguments):
        with beside(session):
            result = airflow(*arguments)
        assert not result.failure
        return result

    return run


@pytest.fixture
def cause(run):
    def cause(receipt):
        [told] = run("webhooks", "explain", f"record:{receipt.inbound_delivery_id}", "-o", "json").json()
        return told["likeliest_cause"]

    return cause


@pytest.fixture
def paste(run):
    """Run each command in a message as a shell would split it, and return how many there were."""

    def paste(message):
        commands = re.findall("`airflow ([^`]+)`", message)
        for command in commands:
            run(*shlex.split(command))
        return len(commands)

    return paste


def on_label(dag_id, label, **options):
    return preview(dag_id, schedule=WebhookTopic(f"{LABELED}/{label}"), **options)


def filtering(dag_id, label):
    return preview(dag_id, schedule=WebhookTopic(LABELED, match={"label": label}))


def cancelling(dag_id, label):
    return preview(dag_id, schedule=None, cancel_on=WebhookMatch("github", match={"label": label}))


@pytest.mark.parametrize(
    ("near", "user"), [(on_label, filtering), (filtering, cancelling), (cancelling, on_label)]
)
def test_a_name_that_some_dag_uses_is_no_typo(near, user, sync_dags, stage, session):
    def typos(label, **options):
        record_id = stage.send(pull_request("labeled", label=label)).inbound_delivery_id
        found = [f for f in explain_stored(record_id, session=session, **options) if f.near_miss]
        assert near_misses(get_deliveries([record_id], session=session), session=session)[record_id] == found
        return [finding.dag_id for finding in found]

    sync_dags(near("near", "deploy-west"))
    assert typos("deploy-east") == ["near"]
    sync_dags(user("user", "deploy-east"))
    assert typos("deploy-east", dag_id="near") == []


def test_a_paused_dag_leads_only_if_nothing_is_likelier(sync_dags, stage, cause):
    def label(name, **fields):
        return stage.send(pull_request("labeled", next(numbers), label=name, **fields))

    numbers = itertools.count(1)
    ready = WebhookTopic(f"{LABELED}/deploy-preview", match={"draft": False})
    sync_dags(preview(schedule=ready))
    before, unrelated = label("deploy-previw"), label("docs")
    sync_dags(
        preview("a_wide", is_paused_upon_creation=True), on_label("exact", "go", is_paused_upon_creation=True)
    )
    receipts = [
        before,
        label("deploy-previw"),
        label("deploy-preview", draft=True),
        label("go"),
        label("docs"),
        unrelated,
    ]
    assert [(found["dag_id"], found["reason"]) for found in map(cause, receipts)] == [
        ("preview", "topic_differs"),
        ("preview", "topic_differs"),
        ("preview", "filter_differs"),
        ("exact", "dag_paused"),
        ("a_wide", "dag_paused"),
        ("a_wide", "subscribed_since"),
    ]


def test_a_gate_says_that_it_turned_an_outsider_away(sync_dags, stage, scheduler, session):
    def cause_of(body):
        receipt = stage.send(comment(body, association="NONE"))
        return likeliest_cause(explain_stored(receipt.inbound_delivery_id, session=session))

    sync_dags(preview())
    stage.send(pull_request("labeled"))
    scheduler.step()
    task = Try(stage.task_instances(stage.runs()[0], "deploy")[0].id)
    task.start().register_gate(until=WebhookMatch("github", match={"command": "/approve", **MEMBERS})).park()
    assert "Ask somebody whom the match allows" in cause_of("/approve").message
    assert cause_of("Thanks") is None


@pytest.mark.parametrize(
    ("dag_id", "label"), [("-x", "it's `rm` $HOME"), ("déploy.v2", '"; --again'), ("preview", "go")]
)
def test_the_suggested_commands_start_the_missed_run(
    dag_id, label, sync_dags, stage, scheduler, cause, paste
):
    topic = WebhookTopic(LABELED, match={"label": label})
    sync_dags(preview("other"), preview(dag_id, schedule=topic, is_paused_upon_creation=True))
    receipt = stage.send(pull_request("labeled", label=label))
    scheduler.step()
    assert paste(cause(receipt)["message"]) == 2
    scheduler.step()
    assert (stage.run_states(dag_id), stage.run_states("other"), cause(receipt)) == (
        ["running"],
        ["running"],
        None,
    )


def test_a_replay_is_suggested_for_a_newer_dag_and_a_newer_condition(
    sync_dags, stage, scheduler, cause, paste
):
    label = stage.send(pull_request("labeled", updated_at=timezone.utcnow() - timedelta(minutes=1)))
    sync_dags(preview(cancel_on=None))
    assert paste(cause(label)["message"]) == 1
    scheduler.step()
    close, idle = (stage.send(pull_request("closed", number)) for number in (1, 2))
    sync_dags(preview())
    assert cause(idle)["message"].endswith("A replay would cancel no run now.")
    assert paste(cause(close)["message"]) == 1
    scheduler.step()
    assert stage.run_states() == ["failed"]


@pytest.mark.parametrize("later", ["closed", "labeled"])
def test_no_replay_is_suggested_that_would_do_nothing(later, sync_dags, stage, scheduler, cause, run):
    sync_dags(preview(is_paused_upon_creation=True, webhook_runs=PerKey(overlap="latest")))
    missed = stage.send(pull_request("labeled", updated_at=timezone.utcnow() - timedelta(minutes=1)))
    run("dags", "unpause", "preview")
    stage.send(pull_request(later))
    scheduler.step()
    message = cause(missed)["message"]
    assert ("A replay would start no run, as" in message, "`" in message) == (True, False)

"""Deliveries about one check, or about one pull request's labels, are read together."""

from dataclasses import replace
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.deliveries.subjects import REMEMBERED
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel import github
from webhooks_devel.components import beside
from webhooks_devel.dags import LABELED, preview
from webhooks_devel.races import ROUNDS, before_commit
from webhooks_devel.senders import gitea_pull_request, gitlab_merge_request, read

NOW = timezone.utcnow().replace(microsecond=0)
REPOSITORY = github.pull_request()["repository"]
REQUESTED = WebhookTopic("github/*/workflow_run/requested")
COMPLETED = WebhookMatch("github", events=["workflow_run"], match={"action": "completed"})


def at(second):
    return (NOW + timedelta(seconds=second)).isoformat()


def check(action, number, second, event="workflow_run", check_id=1):
    base = {"ref": "main", "repo": {"id": REPOSITORY["id"]}}
    pulls = [{"number": number, "base": base}] if number else []
    run = {"id": check_id, "head_sha": "abc", "pull_requests": pulls, "updated_at": at(second)}
    return read("github", {"action": action, event: run, "repository": REPOSITORY}, event)


def labels(names, second, action="label_updated", number=7):
    payload = gitea_pull_request(action, number, time=at(second))
    payload["pull_request"]["labels"] = [{"name": name} for name in names]
    return read("gitea", payload, "pull_request")


@pytest.fixture
def send(stage, session):
    """Returns a delivery's recorded description, which a dry run must have foretold."""

    def send(delivery):
        prediction = explain_dry_run(delivery, session=session)
        receipt = stage.send(delivery)
        [(_, about)] = read_records(inbound_delivery.c.id == receipt.inbound_delivery_id, session=session)
        assert prediction.outcome == receipt.outcome
        assert replace(prediction.about, delivery_id=None) == replace(about, delivery_id=None)
        return about

    return send


def cancelled(stage, scheduler, dag_id=None):
    scheduler.step(4)
    return [state == "failed" for state in stage.run_states(dag_id)]


def test_a_record_keeps_the_stable_key_and_what_is_partial(send):
    about = send(read("github", github.pull_request(repository_id=7), "pull_request"))
    assert (about.correlation_key.stable, about.partial_attributes) == ("7#1", {"files"})


def test_a_check_keeps_the_stable_key_of_its_pull_request(send):
    send(check("requested", 7, 0))
    assert send(check("completed", None, 5)).correlation_key.stable == f"{REPOSITORY['id']}#7"


def test_a_destroyed_merge_group_cancels_its_run(sync_dags, stage, scheduler):
    destroyed = WebhookMatch("github", events=["merge_group"], match={"action": "destroyed"})
    sync_dags(preview(schedule=WebhookTopic("github/*/merge_group/checks_requested"), cancel_on=destroyed))
    for action, sha in (("checks_requested", "a"), ("checks_requested", "b"), ("destroyed", "a")):
        stage.send(
            {"action": action, "merge_group": {"head_sha": sha}, "repository": REPOSITORY}, "merge_group"
        )
    assert cancelled(stage, scheduler) == [True, False]


@pytest.mark.parametrize("overtaken", [False, True])
@pytest.mark.parametrize(("first", "last"), [(7, None), (None, 7), (7, 8)])
def test_a_checks_end_reaches_the_run_that_it_started(
    sync_dags, stage, scheduler, send, first, last, overtaken
):
    sync_dags(preview(schedule=REQUESTED, cancel_on=COMPLETED))
    deliveries = [check("requested", first, 0), check("completed", last, 5)]
    for delivery in deliveries[::-1] if overtaken else deliveries:
        send(delivery)
    send(check("requested", 9, 0, check_id=2))
    assert cancelled(stage, scheduler) == [True, False]


@pytest.mark.parametrize("second", ["in_progress", "labeled"])
def test_a_checks_end_reaches_a_dags_runs_under_both_keys(second, sync_dags, stage, scheduler, send):
    topics = REQUESTED | WebhookTopic("github/*/workflow_run/in_progress") | LABELED
    sync_dags(preview(schedule=topics, cancel_on=COMPLETED))
    send(check("requested", None, 0))
    stage.send(
        github.pull_request(second, 7, updated_at=at(2)) if second == "labeled" else check(second, 7, 2)
    )
    scheduler.step(2)
    completed = check("completed", 7, 5)
    predicted = explain_dry_run(completed, session=stage.session).findings
    receipt = stage.send(completed)
    stage.send(completed)
    assert cancelled(stage, scheduler) == [True, True]
    for findings in (predicted, explain_stored(receipt.inbound_delivery_id, session=stage.session)):
        assert [finding.reason for finding in findings].count("run_cancelled") == 2


def test_a_check_that_began_before_its_pull_request_reaches_the_run_about_that(
    sync_dags, stage, scheduler, send
):
    sync_dags(preview(cancel_on=COMPLETED), preview("watcher", schedule=REQUESTED, cancel_on=COMPLETED))
    send(check("requested", None, 0))
    stage.send(github.pull_request("labeled", 7, updated_at=at(2)))
    scheduler.step(2)
    completed = check("completed", 7, 5)
    findings = explain_dry_run(completed, session=stage.session).findings
    assert {f.dag_id for f in findings if f.reason == "run_cancelled"} == {"preview", "watcher"}
    assert send(completed).correlation_key.text == "my-org/web#7"
    assert cancelled(stage, scheduler) == [True, True]


@pytest.mark.parametrize("event", ["workflow_run", "check_run", "check_suite"])
def test_a_check_keeps_its_pull_request_after_the_merge(send, event):
    send(check("requested", 7, 0, event))
    about = send(check("completed", None, 5, event))
    assert (about.correlation_key.text, about.attributes["number"]) == ("my-org/web#7", "7")
    assert send(check("completed", None, 5, event, check_id=2)).correlation_key.text == "my-org/web@abc"


def test_a_pipeline_keeps_its_merge_request(send):
    for request in ({"iid": 7, "target_project_id": 3}, None):
        fields = {
            "object_kind": "pipeline",
            "object_attributes": {"id": 5, "sha": "abc"},
            "merge_request": request,
        }
        about = send(read("gitlab", gitlab_merge_request() | fields))
        assert about.correlation_key.text == "My-Group/tools/web!7"


def test_a_repeat_is_read_as_its_first_copy_was(send):
    first = check("requested", None, 0)
    send(first)
    send(check("completed", 7, 5))
    assert send(first).correlation_key.text == "my-org/web@abc"


@pytest.mark.parametrize(
    ("history", "offered"),
    [
        ([("a", 0), ("ab", 1), ("b", 2), ("ab", 3)], ["a", "b", "", "a"]),
        ([("a", 0), ("ab", 0)], ["a", "b"]),
        ([("ab", 1), ("a", 0), ("abc", 2)], ["ab", "", "c"]),
        ([("a", 0), ("b", 2), ("ab", 1)], ["a", "b", ""]),
        ([("a", 0), ("a", 1, "label_cleared"), ("a", 2)], ["a", "", "a"]),
        ([("a", 0, "opened"), ("a", 0)], ["", "a"]),
        ([("a", 0), ("a", 1, "label_updated", 8)], ["a", "a"]),
    ],
)
def test_gitea_offers_only_the_labels_that_are_new(send, history, offered):
    found = [send(labels(*event)) for event in history]
    assert ["".join(about.attributes.get("label", "")) for about in found] == offered
    assert ["".join(kind[2] for kind in about.kinds if kind[2:]) for about in found] == offered


def labeled(name):
    return preview(name, schedule=WebhookTopic(f"gitea/*/pull_request/label_updated/{name}"), cancel_on=None)


@pytest.mark.parametrize("how", ["redelivery", "replay"])
def test_a_second_label_starts_only_its_own_dag_however_often_it_comes(
    sync_dags, stage, scheduler, send, how
):
    sync_dags(labeled("a"))
    send(labels("a", 0))
    recorded = send(labels("ab", 1))
    send(labels("b", 2))
    sync_dags(labeled("a"), labeled("b"))
    if how == "redelivery":
        send(labels("ab", 1))
    else:
        record_id = stage.rows(inbound_delivery)[1].id
        with beside(stage.session):
            process_delivery(replace(labels("ab", 1), description=recorded), repeats=record_id)
    scheduler.step(2)
    assert sorted(run.dag_id for run in stage.runs()) == ["a", "b"]


def test_a_long_history_is_not_read(stage, statements):
    for second in range(REMEMBERED + 2):
        stage.send(labels("ab"[second % 2], second))
    with statements() as sql:
        stage.send(labels("ab", 100))
    assert len(sql.matching(r"subject_digest = ")) == len(sql.matching(r"(?s)subject_digest = .*LIMIT")) == 1


def test_labels_that_are_recorded_at_once_see_each_other(stage, race):
    for number in range(1, ROUNDS + 1):
        one, both = labels("a", 0, number=number), labels("ab", 1, number=number)
        first = race.hold(lambda _, d=one: stage.send(d), before_commit("INSERT INTO inbound_delivery"))
        second = race.start(lambda _, d=both: stage.send(d)).wait_blocked()
        first.result(), second.result()
    assert [row.description["attributes"]["label"] for row in stage.rows(inbound_delivery)] == [
        "a",
        "b",
    ] * ROUNDS

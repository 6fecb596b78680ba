"""A commit is never compared with a repository."""

import pytest

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from airflow_webhooks.shared.keys import differ_in_kind
from webhooks_devel.dags import LABELED, preview

SHA = "a" * 40


@pytest.mark.parametrize(
    ("of_topic", "of_condition", "differ"),
    [
        (["repository"], ["head_sha"], True),
        (["repository", "branch"], ["head_sha"], True),
        (["repository", "branch"], ["repository", "number"], True),
        (["branch"], ["base_branch"], False),
        (["head_sha"], ["$.pull_request.merge_commit_sha"], False),
        (["repository", "branch"], ["$.ref"], False),
        (["object_id"], ["head_sha"], False),
    ],
)
def test_which_are_known_to_differ(of_topic, of_condition, differ):
    assert differ_in_kind(tuple(of_topic), tuple(of_condition)) is differ


def by_repository(key, dag_id="preview", **arguments):
    closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key=key)
    return preview(
        dag_id, **{"schedule": WebhookTopic(LABELED.name, key="repository"), "cancel_on": closed} | arguments
    )


def test_a_cancel_goes_by_the_runs_commit_within_its_repository(start, cancel, stage):
    start(by_repository("head_sha"), 1, sha=SHA)
    start(number=2, sha="b" * 40)
    start(number=1, sha=SHA, repository="my-org/mirror")
    cancel(number=9, sha=SHA)
    assert stage.run_states() == ["failed", "running", "running"]


def test_a_number_is_not_taken_for_a_repositorys_id(start, cancel, stage):
    closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key="number")
    start(
        preview(schedule=WebhookTopic(LABELED.name, key="repository_id"), cancel_on=closed),
        1,
        repository_id=7,
    )
    cancel(number=7, repository_id=7)
    assert stage.run_states() == ["running"]
    cancel(number=1, repository_id=7)
    assert stage.run_states() == ["failed"]


def test_so_it_does_in_a_child(sync_dags, start, trigger, cancel, stage):
    sync_dags(by_repository("head_sha", cancel_on=None), by_repository("head_sha", "child", schedule=None))
    trigger(start(sha=SHA))
    cancel(sha="b" * 40)
    assert stage.run_states("child") == ["running"]
    cancel(sha=SHA)
    assert stage.run_states("child") == ["failed"]

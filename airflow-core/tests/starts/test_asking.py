"""Deliveries that start only Dags that ask for them: a deleted branch, and a folder."""

import pytest

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from airflow_webhooks.shared.matching import must_be_named
from airflow_webhooks.testing import make_delivery, would_start
from webhooks_devel.dags import preview
from webhooks_devel.github import push
from webhooks_devel.senders import TIME, blob_event, read, s3_record

PUSH = "github/my-org/web/push"
GONE = "0" * 40


def on(topic, dag_id="preview", match=None, **arguments):
    return preview(dag_id, schedule=WebhookTopic(topic, match=match), **{"cancel_on": None} | arguments)


def gitlab_push(kind, ref):
    project = {"id": 1, "path_with_namespace": "ops/web"}
    return {"object_kind": kind, "ref": ref, "before": "a" * 40, "after": GONE, "project": project}


BITBUCKET = {
    "repository": {"full_name": "ops/web"},
    "push": {"changes": [{"old": {"type": "branch", "name": "old"}, "new": None, "closed": True}]},
}
DATA_CENTER = {
    "eventKey": "repo:refs_changed",
    "date": TIME,
    "repository": {"id": 1, "slug": "web", "project": {"key": "OPS"}},
    "changes": [{"refId": "refs/heads/old", "fromHash": "c", "toHash": GONE, "type": "DELETE"}],
}


@pytest.mark.parametrize(
    ("source", "payload", "event", "name"),
    [
        ("github", push(deleted=True), "push", "deleted"),
        ("gitea", push(deleted=True), "push", "deleted"),
        ("gitlab", gitlab_push("push", "refs/heads/old"), None, "deleted"),
        ("gitlab", gitlab_push("tag_push", "refs/tags/v1"), None, "deleted"),
        ("bitbucket", BITBUCKET, "repo:push", "deleted"),
        ("bitbucket_server", DATA_CENTER, None, "deleted"),
        ("s3", {"Records": [s3_record("out/")]}, None, None),  # It holds data.
        ("event_grid", blob_event("out/", contentLength=0), None, "is_folder"),
        ("github", push(), "push", None),
        ("github", {"ref": "old", "ref_type": "branch"}, "delete", None),
        ("event_grid", blob_event("out") | {"eventType": "Microsoft.Storage.DirectoryCreated"}, None, None),
    ],
)
def test_which_deliveries_have_to_be_asked_for(source, payload, event, name):
    assert must_be_named(read(source, payload, event).description.facts) == name


def test_a_filter_has_to_name_the_attribute_and_a_cancel_does_not(sync_dags, stage, scheduler):
    on_any_push = WebhookMatch("github", events=["push"], match={"sender": "tidy"})
    sync_dags(
        on(PUSH, "filtered", {"branch": "main"}, cancel_on=on_any_push),
        on(PUSH, "deletions", {"deleted": True}),
        on(PUSH, "both", {"deleted": [True, False]}),
    )
    for payload in (push(), push(deleted=True, sender="tidy")):
        stage.send(payload)
        scheduler.step(2)
    assert stage.run_states("filtered") == ["failed"]
    assert (len(stage.runs("deletions")), len(stage.runs("both"))) == (1, 2)


def test_a_dags_test_says_what_to_add():
    record = s3_record("out/may/")
    record["s3"]["object"]["size"] = 0
    dag = on("s3/lake/*/ObjectCreated", match={"bucket": "lake"})
    verdict = would_start(dag, make_delivery("s3", {"Records": [record]}))
    assert (verdict.happens, verdict.reasons) == (False, ["not_asked_for"])
    assert "match={'is_folder': True}" in verdict.why

"""What ``explain``, ``check`` and the REST API say of child runs."""

from types import SimpleNamespace

import pytest

from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.rest_api.effects import effects_on
from airflow_webhooks.core.ui.relations import link_to_parent, links_to_children
from airflow_webhooks.sdk import WebhookMatch
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery


def test_children_are_predicted_and_explained(sync_dags, send, trigger, stage, scheduler, session):
    sync_dags(preview(), preview("child", schedule=None, cancel_on=None))
    label = send("labeled")
    [parent] = stage.runs()
    awaited = trigger(parent, run_id="awaited", waits=True)
    trigger(parent, run_id="forgotten")
    scheduler.step()
    trigger(awaited, run_id="deepest", waits=True)

    def gist(findings, kind):
        return [(f.run_id, f.reason) for f in findings if f.run_id and f.kind == kind]

    def explain(receipt):
        return explain_stored(receipt.inbound_delivery_id, dag_id="child", session=session)

    assert gist(explain(label), "start") == [
        (r, "child_started") for r in ("awaited", "deepest", "forgotten")
    ]
    closed = github_delivery(pull_request("closed", 7))
    predicted = explain_dry_run(closed, dag_id="child", session=session).findings
    receipt = stage.send(closed)
    scheduler.step()
    expected = [("awaited", "child_cancelled"), ("deepest", "child_cancelled"), ("forgotten", "not_awaited")]
    assert gist(predicted, "cancel") == gist(explain(receipt), "cancel") == expected

    viewer = SimpleNamespace(session=session, sees=lambda *_: True)
    for run in (parent, awaited):
        effects = [(e.kind, e.through_parent) for e in effects_on(run.dag_id, run.run_id, viewer)]
        assert effects == [("started", run is awaited), ("cancelled_run", run is awaited)]


@pytest.mark.ci_only
def test_check_warns_of_a_key_that_a_child_cannot_read(sync_dags, session, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@?store_payload=summary")
    closed = WebhookMatch("github", events=["pull_request"], key="$.pull_request.id")
    sync_dags(preview(cancel_on=closed), preview("child", schedule=None, cancel_on=closed))
    results = check_installation(session=session)
    assert [(r.level, r.dag_id) for r in results if "store_payload" in r.message] == [("warning", "child")]


def test_a_run_with_the_id_of_a_deleted_child_is_no_child(
    sync_dags, send, trigger, trigger_run, stage, session
):
    sync_dags(preview(), preview("child", schedule=None, cancel_on=None))
    send("labeled")
    [parent] = stage.runs()
    child = trigger(parent, run_id="again", waits=True)
    viewer = SimpleNamespace(session=session, sees_runs=bool, sees_tasks=bool)
    [link] = links_to_children(parent, viewer)
    assert (link.run_id, link.is_awaited, link_to_parent(child, viewer)) == ("again", True, link)
    session.delete(child)
    session.commit()
    by_hand = trigger_run("child", run_id="again")
    assert (links_to_children(parent, viewer), link_to_parent(by_hand, viewer)) == ([], None)
    send("closed")
    assert stage.run_states() == ["failed", "running"]

"""Plain topics and asset routes do not ask for a deleted branch, and ``explain`` says how to."""

from airflow.sdk import Asset

from airflow_webhooks.sdk import WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.github import push

PUSH = "github/my-org/web/push"


def test_a_plain_topic_starts_no_run_and_neither_does_a_replay(
    sync_dags, stage, play, only, webhooks, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    sync_dags(preview(schedule=WebhookTopic(PUSH)))
    finding = only(play(push(deleted=True)), "start")
    assert finding.reason == "not_asked_for"
    assert f"WebhookTopic({PUSH!r}, match={{'deleted': True}})" in finding.message
    assert not webhooks("replay", "--dag-id", "preview", "--since", "1h", "--yes").failure
    assert only(play(push("other")), "start").reason == "started"
    assert len(stage.runs()) == 1


def test_a_plain_topic_beside_a_filter_that_asks(sync_dags, stage, play):
    asking = preview("asking", schedule=WebhookTopic(PUSH, match={"deleted": True}))
    sync_dags(asking, preview(schedule=Asset(PUSH)))
    reasons = {
        finding.dag_id: finding.reason for finding in play(push(deleted=True)) if finding.kind == "start"
    }
    assert reasons == {"asking": "started", "preview": "not_asked_for"}
    assert [run.dag_id for run in stage.runs()] == ["asking"]


def test_an_asset_route_records_no_event(sync_dags, stage, play, only):
    sync_dags(preview(schedule=Asset("code")))
    routes = [{"topic": PUSH, "asset": "code"}]
    finding = only(play(push(deleted=True), asset_routes=routes), "route")
    assert (finding.reason, stage.runs()) == ("not_asked_for", [])
    assert "match={'deleted': True}" in finding.message
    assert only(play(push(), asset_routes=routes), "route").reason == "routed"

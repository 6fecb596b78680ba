"""The REST routes that replay and cancel."""

import pytest

from airflow_webhooks.core.db.tables import inbound_event_queue, webhook_cancel_request
from webhooks_devel.auth import GRANTS, Grants
from webhooks_devel.components import beside
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request

REPLAY = {"dag_id": "preview", "since": "2h"}
CANCEL = {"webhook": "github", "key": "my-org/web#1"}


@pytest.fixture
def post(login, session, stage, sync_dags, monkeypatch):
    """Three deliveries have come before the Dags did."""
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    for number in (1, 2, 3):
        post_id = stage.send(pull_request("labeled", number, label="go")).inbound_delivery_id
    sync_dags(preview(), preview("hush_dag"))

    def post(user, path, body=None, **options):
        with beside(session):
            return login(user).post(f"/api/{path}", json=body, **options)

    post.last_id = post_id
    return post


def test_replay_in_pages_then_cancel(post, stage, scheduler, login):
    assert len(post("admin", "replays", REPLAY | {"dry_run": True}).json()["deliveries"]) == 3
    assert stage.rows(inbound_event_queue) == []
    first = post("admin", "replays", REPLAY | {"limit": 2}).json()
    last = post("admin", "replays", REPLAY | {"after": first["next_after"]}).json()
    assert [(page["examined"], page["remaining"]) for page in (first, last)] == [(2, 1), (1, 0)]
    assert (last["deliveries"][0]["result"], last["next_after"]) == ("queued", None)
    scheduler.step()
    assert post("admin", "cancels", CANCEL | {"dry_run": True}).json()["inbound_delivery_id"] is None
    done = post("admin", "cancels", CANCEL).json()
    assert [run["run_id"] for run in done["runs"]] == [stage.runs()[0].run_id]
    scheduler.step()
    assert stage.run_states() == ["failed", "running", "running"]
    events = ("webhook_replay", "webhook_manual_cancel", "webhook_cancel")
    assert [{entry.owner for entry in stage.audit_log(event)} for event in events] == [{"admin"}] * 3
    assert "is queued or running" in post("admin", "cancels", CANCEL).json()["detail"]
    assert "by hand" in login("admin").get(f"/deliveries/{done['inbound_delivery_id']}").text


def test_each_dag_takes_its_permission(post, stage, monkeypatch):
    def grant(*methods):
        grants = Grants(dags=["preview"], connections=["webhook_github"], changes=methods)
        monkeypatch.setitem(GRANTS, "integrator", grants)

    one = {"inbound_delivery_id": post.last_id}
    assert [post(user, "replays", REPLAY).status_code for user in (None, "author", "integrator")] == [
        401,
        403,
        403,
    ]
    grant("POST")
    assert "to edit the runs of 'preview'" in post("integrator", "replays", REPLAY).text
    grant("POST", "PUT")
    assert post("integrator", "replays", REPLAY | {"dag_id": "hush_dag"}).status_code == 404
    refused = post("integrator", "replays", one)
    assert (refused.status_code, "hush" in refused.text, stage.rows(inbound_event_queue)) == (403, False, [])
    assert post("author", "replays", one).status_code == 404
    assert len(post("admin", "replays", one).json()["deliveries"]) == 2
    assert post("admin", "replays", one).status_code == 409

    cancel = CANCEL | {"key": "my-org/web#3"}
    refused = post("integrator", "cancels", cancel)
    assert (refused.status_code, "hush" in refused.text) == (403, False)
    assert (post("author", "cancels", cancel).status_code, stage.rows(webhook_cancel_request)) == (404, [])
    assert post("integrator", "cancels", cancel | {"dag_id": "preview"}).status_code == 200
    assert [row.dag_id for row in stage.rows(inbound_event_queue)] == ["hush_dag"]


def test_other_sites_and_bad_bodies_are_refused(post, login, stage):
    token = login("admin").headers["Authorization"].removeprefix("Bearer ")
    cookie = {"Cookie": f"_token={token}"}
    as_text = {
        "content": '{"dag_id": "preview", "since": "2h"}',
        "headers": cookie | {"Content-Type": "text/plain"},
    }
    assert post(None, "replays", **as_text).status_code == 415
    for site in ("cross-site", "same-site"):
        assert post(None, "replays", REPLAY, headers=cookie | {"Sec-Fetch-Site": site}).status_code == 403
    for bad in (
        {"dryrun": True},
        {"limit": 501},
        {"since": "soon"},
        {"since": None},
        {"key": "\0"},
        {"dag_id": " "},
    ):
        assert post("admin", "replays", REPLAY | bad).status_code == 422
    assert stage.rows(inbound_event_queue) == []
    assert (
        post(None, "replays", REPLAY, headers=cookie | {"Sec-Fetch-Site": "same-origin"}).status_code == 200
    )

"""A recovered delivery does what it would have done had it arrived."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request, push

DOWN = 503


@pytest.fixture
def outcome(job, scheduler, stage):
    def recover():
        scheduler.step()
        job()
        scheduler.step(2)
        return stage.run_states()

    return recover


@pytest.mark.parametrize("clock_error", [-600, 0, 600])
@pytest.mark.parametrize(
    ("first", "second", "state"), [("labeled", "closed", "failed"), ("closed", "labeled", "running")]
)
def test_within_one_second_it_stays_the_older(hub, sync_dags, outcome, first, second, state, clock_error):
    sync_dags(preview())
    hub.clock_error = timedelta(seconds=clock_error)
    now = hub.now()
    missed = hub.send(pull_request(first, label="preview", updated_at=now), status=DOWN)
    hub.send(pull_request(second, label="preview", updated_at=now))
    assert (outcome(), hub.redelivered) == ([state], [missed.delivery_id])


def test_within_one_second_it_stays_the_newer(hub, sync_dags, outcome):
    sync_dags(preview())
    now = hub.now()
    hub.send(pull_request("labeled", label="preview", updated_at=now))
    hub.send(pull_request("closed", updated_at=now), status=DOWN).at -= timedelta(seconds=2)
    assert outcome() == ["failed"]


@pytest.mark.parametrize("key", [None, ["branch"]])
@pytest.mark.parametrize(("is_push_first", "state"), [(True, "failed"), (False, "running")])
def test_it_keeps_its_place_beside_a_delivery_without_a_time(
    hub, sync_dags, outcome, is_push_first, state, key
):
    deleted = WebhookMatch("github", events=["delete"], key=key)
    sync_dags(preview(schedule=WebhookTopic("github/*/push", key=key), cancel_on=[deleted]))
    pushed = push("fix")
    deletion = {"ref": "fix", "ref_type": "branch", "pusher_type": "user", "repository": pushed["repository"]}
    first, second = [(pushed, "push"), (deletion, "delete")][:: 1 if is_push_first else -1]
    missed = hub.send(*first, status=DOWN)
    hub.send(*second)
    assert (outcome(), hub.redelivered) == ([state], [missed.delivery_id])


def test_its_cancel_spares_a_run_that_was_triggered_since(hub, sync_dags, trigger_run, outcome, session):
    sync_dags(preview(schedule=None))
    before, since = (trigger_run("preview", run_id=name, conf={"pr": "my-org/web#1"}) for name in "ab")
    before.queued_at = datetime.now(UTC) - timedelta(minutes=20)
    hub.send(pull_request("closed"), status=DOWN).at = since.queued_at - timedelta(minutes=10)
    session.commit()
    assert outcome() == ["failed", "running"]

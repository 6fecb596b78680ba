"""Filters and keys, from a Dag's file to its runs, on a live Airflow."""

import json
import time

import pytest

from webhooks_devel import github
from webhooks_devel.senders import make_webhook

LIVE_WEBHOOKS = {"billing": {"source_type": "stripe"}}


@pytest.fixture
def send(live):
    def send(payload, event=None):
        return live.github.send(payload, event).raise_for_status().request.headers["X-GitHub-Delivery"]

    return send


def ends_of(live, dag_id, cancelled, spared):
    """Wait for the cancelled runs to end, and only then let the other finish."""
    states = [live.wait_for_run(dag_id, run_id)["state"] for run_id in cancelled]
    live.marks.release(f"work {spared}")
    return [*states, live.wait_for_run(dag_id, spared)["state"]]


def test_a_filter_a_rename_and_a_command(live, send):
    old = {"repository": "matching/old", "repository_id": 15}
    new = old | {"repository": "matching/new"}
    send(github.pull_request("labeled", 4, draft=True, **old))
    send(github.pull_request("labeled", 100, **old))
    labels = [send(github.pull_request("labeled", number, **old)) for number in (1, 2, 3)]
    renamed, commanded, spared = (live.wait_for_run_of("match_pulls", label) for label in labels)
    send(github.comment("Please do not /cancel", 3, **new))
    send(github.pull_request("closed", 3, repository="matching/old", repository_id=16))
    send(github.pull_request("closed", 1, **new))
    send(github.comment("/cancel please", 2, **new))
    assert ends_of(live, "match_pulls", [renamed, commanded], spared) == ["failed", "failed", "success"]
    assert live.wait_for_mark(f"typed {spared}") == [[False, 3]]
    assert len(live.api.runs("match_pulls")) == 3


def test_a_destroyed_merge_group_stops_its_run(live, send):
    repository = github.pull_request(repository="matching/web")["repository"]

    def group(action, sha):
        return send(
            {"action": action, "merge_group": {"head_sha": sha}, "repository": repository}, "merge_group"
        )

    first, second = (live.wait_for_run_of("match_queue", group("checks_requested", sha)) for sha in "ab")
    group("destroyed", "a")
    assert ends_of(live, "match_queue", [first], second) == ["failed", "success"]


def test_an_ended_subscription_stops_the_chasing_of_its_customer(live):
    def send(event, name, customer):
        thing = {"id": name, "customer": customer}
        payload = {"id": f"evt_{name}", "type": event, "created": int(time.time()), "data": {"object": thing}}
        request = make_webhook("stripe").signed_request(json.dumps(payload).encode())
        live.github.http.post(
            "/webhooks/billing", content=request.body, headers=request.headers
        ).raise_for_status()
        return payload["id"]

    first, second = (
        live.wait_for_run_of("match_invoices", send("invoice.payment_failed", f"in_{n}", f"cus_{n}"))
        for n in (1, 2)
    )
    send("customer.subscription.deleted", "sub_1", "cus_1")
    assert ends_of(live, "match_invoices", [first], second) == ["failed", "success"]


def test_only_anothers_approval_resumes_the_wait(live, send):
    run_id = live.api.trigger("match_review")
    live.wait_for_task("match_review", run_id, "approval", "awaiting_input")
    reviews = [("changes_requested", "ann"), ("approved", "the-author"), ("approved", "ann")]
    answers = [
        live.github.send(github.review(state, repository="matching/web", sender=sender)).json()["outcome"]
        for state, sender in reviews
    ]
    assert answers == ["early", "early", "resumed_wait"]
    assert live.wait_for_run("match_review", run_id)["state"] == "success"

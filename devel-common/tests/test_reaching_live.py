"""Which runs deliveries start and cancel, on a live Airflow."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from webhooks_devel import github

REVIEWS = "reach_reviews"


def send(live, payload):
    return live.github.send(payload).raise_for_status().request.headers["X-GitHub-Delivery"]


def review(action, number, repository="reaching/web"):
    return github.pull_request(action, number, repository=repository, label="go")


def finish(live, dag_id, *run_ids):
    """Let runs end, and return their states. A success shows that nothing cancelled one at any time."""
    for run_id in run_ids:
        live.marks.release(f"work {run_id}")
    return [live.wait_for_run(dag_id, run_id)["state"] for run_id in run_ids]


def run_started_by(live, act):
    def run_ids():
        return {run["dag_run_id"] for run in live.api.runs(REVIEWS)}

    before = run_ids()
    act()
    [run_id] = live.wait_until("a new run", lambda: run_ids() - before)
    return run_id


@pytest.fixture(scope="module")
def seven(live):
    """Pull request 7 of reaching/web is closed, beside three runs that only seem to be about it."""
    label = send(live, review("labeled", 7))
    runs = {"real": live.wait_for_run_of(REVIEWS, label)}
    runs["another repository"] = live.wait_for_run_of(
        REVIEWS, send(live, review("labeled", 7, "reaching/api"))
    )
    [event] = live.api.run_events(REVIEWS, runs["real"])
    forged = {"asset_id": event["asset_id"], "extra": event["extra"]}
    runs["REST API"] = run_started_by(live, lambda: live.api.request("POST", "/assets/events", forged))
    runs["outlet"] = run_started_by(live, lambda: live.api.trigger("reach_forger", event["extra"]))
    for run_id in runs.values():
        live.wait_for_mark(f"work {run_id}")
    send(live, review("closed", 7))
    live.wait_for_run(REVIEWS, runs["real"], "failed")
    return label, runs


@pytest.mark.parametrize("where", ["task", "task callback", "Dag callback"])
def test_the_delivery_can_be_read(live, seven, where):
    label, runs = seven
    assert live.wait_for_mark(f"{where} {runs['real']}") == [label]


def test_the_same_number_in_another_repository_is_untouched(live, seven):
    assert finish(live, REVIEWS, seven[1]["another repository"]) == ["success"]


@pytest.mark.parametrize("forger", ["REST API", "outlet"])
def test_a_forged_extra_makes_no_run_cancellable(live, seven, forger):
    run_id = seven[1][forger]
    [event] = live.api.run_events(REVIEWS, run_id)
    assert event["extra"]["correlation_key"] == "reaching/web#7"
    assert finish(live, REVIEWS, run_id) == ["success"]


def test_a_cancelled_run_that_is_cleared_runs_to_its_end(live):
    run_id = live.wait_for_run_of(REVIEWS, send(live, review("labeled", 8)))
    live.wait_for_mark(f"work {run_id}")
    send(live, review("closed", 8))
    live.wait_for_run(REVIEWS, run_id, "failed")
    live.api.clear(REVIEWS, run_id)
    live.wait_for_mark(f"work {run_id}", 2)
    assert finish(live, REVIEWS, run_id) == ["success"]


def test_three_quick_pushes_in_any_order_leave_only_the_newest_alive(live):
    now = datetime.now(UTC)
    ages = {}
    for number, order in enumerate(itertools.permutations(range(3))):
        for age in order:
            pushed_at = now - timedelta(seconds=age)
            ages[
                send(live, github.push(f"order-{number}", repository="reaching/web", pushed_at=pushed_at))
            ] = age
    live.wait_until(
        "a run for each push, with the start date that Airflow 3.3 needs to list its events",
        lambda: sum(bool(run["start_date"]) for run in live.api.runs("reach_latest")) == len(ages),
    )
    runs = {}
    for run in live.api.runs("reach_latest"):
        [event] = live.api.run_events("reach_latest", run["dag_run_id"])
        runs[run["dag_run_id"]] = ages[event["extra"]["delivery_id"]]
    for run_id in (run_id for run_id, age in runs.items() if age):
        assert live.wait_for_run("reach_latest", run_id, "failed")["note"].startswith("Cancelled by webhook")
    assert (
        finish(live, "reach_latest", *(run_id for run_id, age in runs.items() if not age)) == ["success"] * 6
    )


def test_twenty_labels_at_once_give_twenty_runs(live):
    with ThreadPoolExecutor(20) as senders:
        labels = list(senders.map(lambda n: send(live, review("labeled", n, "bursting/web")), range(1, 21)))

    def ended():
        runs = live.api.runs("reach_burst")
        return sum(run["state"] == "success" for run in runs) >= 20 and runs

    runs = live.wait_until("twenty runs", ended)
    events = [live.api.run_events("reach_burst", run["dag_run_id"]) for run in runs]
    consumed = [[event["extra"]["delivery_id"] for event in of_run] for of_run in events]
    assert sorted(consumed) == sorted([label] for label in labels)


def test_githubs_published_samples_start_and_cancel_a_run(live, shared_payloads):
    samples = shared_payloads / "github" / "pull_request"
    run_id = live.wait_for_run_of(
        "reach_samples", send(live, (samples / "labeled.payload.json").read_bytes())
    )
    live.wait_for_mark(f"work {run_id}")
    close = send(live, (samples / "closed.payload.json").read_bytes())
    run = live.wait_for_run("reach_samples", run_id)
    assert run["state"] == "failed"
    assert run["note"].startswith(f"Cancelled by webhook github delivery {close},")


def test_a_malformed_condition_is_an_import_error_that_says_how_to_mend_it(live):
    file = live.dags_folder / "malformed_condition.py"
    file.write_text(
        "from airflow.sdk import DAG, WebhookMatch\n"
        "dag = DAG('malformed_condition', cancel_on=WebhookMatch('github', events='push'))\n"
    )
    try:
        error = live.wait_until("the import error", lambda: live.api.import_errors().get(file.name))
    finally:
        file.unlink()
    assert "['push']" in error.splitlines()[-1]
    live.wait_until("the import error to go", lambda: file.name not in live.api.import_errors())

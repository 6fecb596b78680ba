"""Of pushes that no time tells apart, the last wins in whatever order they arrive."""

import itertools
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.order import BEGINNING, Position, Push, misplaced_end, overtaken_by
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.sdk import PerKey
from airflow_webhooks.shared.digests import digest
from webhooks_devel.dags import CLOSED, PUSHED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request

NOW = timezone.utcnow().replace(microsecond=0)
LAST_FIRST_MIDDLE = ("cd", "ab", "bc")


def place_all(arrivals):
    """Place pushes as the endpoint does. Return the newest's commit and the number of stand-ins."""
    known = []
    for second, (before, after) in enumerate(arrivals):
        received_at = NOW + timedelta(seconds=second)
        child = overtaken_by((before, after), known, since=BEGINNING)
        tiebreak_at = child.tiebreak_at - timedelta(microseconds=1) if child else received_at
        known.append(Push(Position(NOW, tiebreak_at, len(known), received_at), digest(before), digest(after)))
        if line := misplaced_end(known[-1], known):
            known.append(
                Push(line.ahead[-1].position._replace(inbound_delivery_id=len(known)), None, line.last.after)
            )
    return max(known).after, len(known) - len(arrivals)


@pytest.mark.parametrize("commits", ["abc", "abcd", "abcde", "abcdef", "abcdefg", "0abcd", "abcd0", "abcbd"])
def test_the_last_push_is_the_newest_in_every_order(commits):
    for arrivals in itertools.permutations(itertools.pairwise(commits)):
        assert place_all(arrivals)[0] == digest(commits[-1]), arrivals


@settings(max_examples=100)
@given(numbers=st.integers(7, 30).flatmap(lambda length: st.permutations(range(1, length))))
def test_and_in_any_order_of_a_long_line(numbers):
    assert place_all([(str(n), str(n + 1)) for n in numbers])[0] == digest(str(max(numbers) + 1))


@settings(max_examples=200)
@given(commits=st.text("0abcd", min_size=2, max_size=9))
def test_pushes_that_arrive_in_order_need_no_stand_in(commits):
    pushes = [pair for pair in itertools.pairwise(commits) if pair[0] != pair[1]]
    assert not pushes or place_all(pushes)[1] == 0


@pytest.fixture
def push(stage):
    def push(commits, number=7, *, is_timed=True):
        payload = pull_request("synchronize", number, updated_at=NOW, sha=commits[1])
        if not is_timed:
            del payload["pull_request"]["updated_at"]
        return stage.send(payload | {"before": commits[0], "after": commits[1]})

    return push


def commit_of(run):
    newest = max(run.consumed_asset_events, key=lambda event: (event.extra["order"], event.id))
    return newest.extra["attributes"]["head_sha"]


@pytest.mark.parametrize("passes", [0, 2], ids=["at once", "after each has begun"])
@pytest.mark.parametrize(
    ("arguments", "is_timed"),
    [
        ({"cancel_on": PUSHED}, True),
        ({"cancel_on": PUSHED}, False),
        ({"cancel_on": None, "webhook_runs": PerKey(overlap="replace")}, True),
    ],
    ids=["cancel_on", "without times", "replace"],
)
def test_only_the_last_commits_run_is_left(arguments, is_timed, passes, push, sync_dags, stage, scheduler):
    sync_dags(preview(schedule=SYNCHRONIZED, **arguments))
    for commits in LAST_FIRST_MIDDLE:
        push(commits, is_timed=is_timed)
        scheduler.step(passes)
    scheduler.step(4)
    assert [commit_of(run) for run in stage.runs() if run.state != "failed"] == ["d"]


def test_in_a_queue_the_last_commit_runs_last(push, sync_dags, stage, scheduler):
    def finish():
        scheduler.step(2)
        for run in stage.runs():
            stage.put(run, {"deploy": "success", "e2e": "success"})
        scheduler.step(2)

    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=None, webhook_runs=PerKey(overlap="queue")))
    for commits in LAST_FIRST_MIDDLE:
        push(commits)
        finish()
    finish()
    assert commit_of(stage.runs()[-1]) == "d"


def test_a_dag_that_ignores_the_order_runs_each_push_once(
    push, sync_dags, stage, scheduler, session, webhooks, settings, monkeypatch
):
    settings(names="github")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    sync_dags(
        preview("each", schedule=SYNCHRONIZED, cancel_on=None),
        preview(schedule=SYNCHRONIZED, cancel_on=PUSHED),
    )
    first, *_ = map(push, LAST_FIRST_MIDDLE)
    assert push("bc").outcome == "duplicate"
    assert webhooks("replay", "--dag-id=each", "--webhook=github", "--since=1h", "--yes").failure == ""
    scheduler.step(3)
    assert [commit_of(run) for run in stage.runs("each")] == [*"dbc"]
    why, started = explain_stored(stage.rows(inbound_delivery)[-1].id, session=session)[:2]
    assert f"The push record:{first.inbound_delivery_id} arrived before older pushes" in why.message
    assert (started.reason, started.dag_id) == ("started", "preview")


def test_a_close_of_a_later_second_still_wins(push, sync_dags, stage, scheduler):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=[PUSHED, CLOSED]))
    push("cd")
    stage.send(pull_request("closed", 7, updated_at=NOW + timedelta(seconds=1)))
    push("ab")
    push("bc")
    scheduler.step(4)
    assert set(stage.run_states()) == {"failed"}

"""The order of a key's deliveries is total, and goes by the sender's clock alone."""

import itertools
from dataclasses import replace
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, select

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.dags import PUSHED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import ROUNDS, before_commit
from webhooks_devel.senders import bitbucket_pull_request, read
from webhooks_devel.stage import github_delivery

NOW = timezone.utcnow().replace(microsecond=0)
numbers = itertools.count(100)
quick = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def event(action, second, number=7, commits=None, **fields):
    """``second`` is on the sender's clock, or None. ``commits`` is such as "ab"."""
    payload = pull_request(action, number, updated_at=NOW + timedelta(seconds=second or 0), **fields)
    if second is None:
        del payload["pull_request"]["updated_at"]
    if commits:
        payload |= {"before": commits[0], "after": commits[1]}
    return payload


def order_of(stage, history, skew=0, apart=1):
    """Send (second, commits) pairs some seconds apart, and return their indexes, oldest first."""
    number, ids = next(numbers), []
    for index, (second, commits) in enumerate(history):
        action = "synchronize" if commits else "edited"
        payload = event(action, None if second is None else second + skew, number, commits, title=str(index))
        ids.append(
            stage.send(payload, received_at=NOW + timedelta(seconds=index * apart)).inbound_delivery_id
        )
    row = inbound_delivery.c
    query = select(row.id.label("inbound_delivery_id"), row.happened_at, row.tiebreak_at, row.received_at)
    positions = sorted(map(Position.from_row, stage.session.execute(query.where(row.id.in_(ids)))))
    return [ids.index(position.inbound_delivery_id) for position in positions]


steps = st.tuples(st.none() | st.integers(-4, 4), st.none() | st.text("abc", min_size=2, max_size=2))


@quick
@given(history=st.lists(steps, max_size=5), skew=st.integers(-900, 900))
def test_shifting_the_senders_clock_changes_nothing(history, skew, stage):
    assert order_of(stage, history, skew) == order_of(stage, history)


@quick
@given(seconds=st.lists(st.none() | st.integers(-30, 30), min_size=2, max_size=6))
def test_times_decide_and_without_one_receipt_does(seconds, stage):
    rank = order_of(stage, [(second, None) for second in seconds]).index
    for first, later in itertools.combinations(range(len(seconds)), 2):
        known = [second for second in seconds[: first + 1] if second is not None]
        if seconds[later] is None:
            assert rank(first) < rank(later)
        elif seconds[first] is not None:
            assert (rank(first) < rank(later)) == (seconds[first] <= seconds[later])
        else:
            assert (rank(first) < rank(later)) == all(second <= seconds[later] for second in known)


@quick
@given(second=st.none() | st.just(0), length=st.integers(2, 6), data=st.data())
def test_pushes_that_each_adjoin_a_known_one_fall_in_line(second, length, data, stage):
    arrival = [data.draw(st.integers(0, length - 1))]
    while len(arrival) < length:
        ends = [end for end in (min(arrival) - 1, max(arrival) + 1) if 0 <= end < length]
        arrival.append(data.draw(st.sampled_from(ends)))
    order = order_of(stage, [(second, "abcdefg"[n : n + 2]) for n in arrival])
    assert [arrival[index] for index in order] == list(range(length))


@pytest.mark.parametrize("pushes", [["ab", "ba"], ["ab", "bc", "ca"], ["ab", "bc", "cb", "bc"]], ids="-".join)
@pytest.mark.parametrize("second", [0, None])
def test_a_forced_push_back_to_an_earlier_commit_is_the_newest(pushes, second, stage):
    assert order_of(stage, [(second, commits) for commits in pushes]) == list(range(len(pushes)))


@pytest.mark.parametrize(
    ("pushes", "order"),
    [
        (["0a", "b0", "ab"], [0, 2, 1]),
        (["0a", "b0"], [0, 1]),
        (["0a", "ab", "0a"], [0, 1, 2]),
        (["xa", "ab", "ca"], [0, 1, 2]),
        (["ab", "0a"], [1, 0]),
    ],
    ids=["deleted, swapped", "deleted after a gap", "made anew", "forced back after a gap", "created late"],
)
def test_branches_that_come_and_go(pushes, order, stage):
    assert order_of(stage, [(None, commits) for commits in pushes]) == order


@pytest.mark.parametrize(("pushes", "order"), [(["ab", "ca"], [0, 1]), (["xy", "ab", "ya"], [0, 2, 1])])
def test_hours_later_only_a_push_that_fills_a_gap_was_overtaken(pushes, order, stage):
    assert order_of(stage, [(None, commits) for commits in pushes], apart=3600) == order


def test_fractions_count_where_a_sender_always_gives_them(sync_dags, stage, scheduler):
    updated = WebhookMatch("bitbucket", events=["pullrequest:updated"])
    sync_dags(preview(schedule=WebhookTopic("bitbucket/*/pullrequest/updated"), cancel_on=updated))
    for fraction in (0.9, 0.1):
        payload = bitbucket_pull_request(time=(NOW + timedelta(seconds=fraction)).isoformat())
        stage.send(read("bitbucket", payload, "pullrequest:updated"))
    scheduler.step(3)
    assert stage.run_states() == ["running", "failed"]


@settings(quick, max_examples=12)
@given(history=st.lists(st.tuples(steps, st.booleans()), min_size=2, max_size=4))
def test_newest_wins_leaves_exactly_one_run(history, sync_dags, stage, scheduler):
    sync_dags(
        preview(schedule=SYNCHRONIZED, cancel_on=PUSHED, max_active_runs=100)
    )  # Examples share the Dag.
    earlier, number = len(stage.runs()), next(numbers)
    for index, ((second, commits), pause) in enumerate(history):
        stage.send(event("synchronize", second, number, commits, title=str(index)))
        scheduler.step(pause)
    scheduler.step(3)
    states = sorted(stage.run_states()[earlier:])
    assert len(states) >= len(history)  # A push that proves to be the last gets a second run.
    assert states == ["failed"] * (len(states) - 1) + ["running"]


@pytest.mark.parametrize(
    ("sent", "state"),
    [
        ([("closed", 306), ("labeled", 304)], "failed"),
        ([("labeled", 306), ("closed", 304)], "running"),
        ([("labeled", None), ("closed", -20)], "failed"),
        ([("labeled", 300), ("closed", None)], "failed"),
        ([("closed", 300), ("labeled", None)], "running"),
        ([("closed", 10**9), ("labeled", 0)], "running"),
    ],
)
def test_which_of_a_label_and_a_close_wins(sent, state, sync_dags, stage, scheduler):
    sync_dags(preview())
    for action, second in sent:
        stage.send(event(action, second))
        scheduler.step(2)
    assert stage.run_states() == [state]


@pytest.mark.parametrize(
    ("first", "last", "state"), [("labeled", "closed", "failed"), ("closed", "labeled", "running")]
)
def test_a_time_outlives_its_record(first, last, state, sync_dags, stage, scheduler, session):
    sync_dags(preview())
    stage.send(event(first, 300))
    session.execute(delete(inbound_delivery))
    stage.send(event(last, None))
    scheduler.step(2)
    assert stage.run_states() == [state]


def test_another_webhooks_clock_does_not_count(sync_dags, stage, scheduler):
    sync_dags(preview())
    stage.send(event("edited", 600), webhook="enterprise")
    stage.send(event("labeled", None))
    stage.send(event("closed", 0))
    scheduler.step(2)
    assert stage.run_states() == ["failed"]


def test_a_repeat_keeps_its_first_place(sync_dags, stage, scheduler):
    close = github_delivery(event("closed", None))
    stage.send(close)
    sync_dags(preview())
    stage.send(event("labeled", 0))
    stage.send(replace(close, received_at=timezone.utcnow()))
    scheduler.step(2)
    assert stage.run_states() == ["running"]


def test_swapped_pushes_that_are_recorded_at_once_see_each_other(sync_dags, stage, scheduler, race):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=PUSHED, max_active_runs=2 * ROUNDS))
    for number in range(ROUNDS):
        newer, older = (event("synchronize", 0, number + 1, c, sha=c[1]) for c in ("bc", "ab"))
        first = race.hold(lambda _, p=newer: stage.send(p), before_commit("INSERT INTO inbound_delivery"))
        second = race.start(lambda _, p=older: stage.send(p)).wait_blocked()
        first.result(), second.result()
    scheduler.step(2 + ROUNDS // 4)
    alive = [run for run in stage.runs() if run.state == "running"]
    assert [run.consumed_asset_events[0].extra["attributes"]["head_sha"] for run in alive] == ["c"] * ROUNDS

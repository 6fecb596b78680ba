"""A confirmed replay or cancel does what its dry run showed, and a dry run tells what will come."""

import io
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from sqlalchemy import select

from airflow_webhooks.core.db.tables import inbound_event, inbound_start_outcome
from airflow_webhooks.core.per_key import holds, writing
from airflow_webhooks.core.steering import replaying
from airflow_webhooks.core.steering.confirming import confirmation_of
from airflow_webhooks.core.steering.person import Person
from airflow_webhooks.core.steering.replaying import Replay, Selection, replay_for_all
from airflow_webhooks.sdk import PerKey
from webhooks_devel.components import beside
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request

ADA = Person("ada")


@pytest.fixture
def label(stage, webhooks):
    def label(name="go", minute=0):
        at = timezone.utcnow() - timedelta(minutes=30 - minute)
        return stage.send(pull_request("labeled", 7, label=name, updated_at=at)).inbound_delivery_id

    return label


@pytest.fixture
def foresee(session):
    def foresee(again=False, **selection):
        with beside(session):
            return Replay("preview", Selection(**selection), again=again, person=ADA).dry_run().replayed

    return foresee


@pytest.mark.parametrize(
    ("command", "action"),
    [(("cancel", "github"), "labeled"), (("replay", "--dag-id", "new"), "closed")],
    ids=["cancel", "replay"],
)
def test_a_command_shows_the_new_list_if_a_delivery_has_changed_it(
    command, action, sync_dags, label, stage, webhooks, monkeypatch
):
    class Answers(io.StringIO):
        def readline(self):
            if not self.tell():
                stage.send(pull_request(action, 7))
            return super().readline()

    sync_dags(preview())
    label()
    sync_dags(preview(), preview("new"))
    monkeypatch.setattr("sys.stdin", Answers("y\nn\n"))
    before, _, after = webhooks(*command, "--key", "my-org/web#7").out.partition("has changed since")
    shown = {"labeled": "preview: 2 waiting deliveries", "closed": "Left out, as a later delivery"}[action]
    assert (shown in before, shown in after) == (False, True)
    assert stage.audit_log("webhook_manual_cancel") == stage.audit_log("webhook_replay") == []


def test_of_two_replays_that_both_passed_their_check_one_acts(sync_dags, label, stage, scheduler, session):
    label()
    sync_dags(preview())
    both = [Replay("preview", Selection(), again=True, person=ADA) for _ in range(2)]
    results = []
    for replay, shown in [(replay, replay.dry_run()) for replay in both]:
        with beside(session):
            results += replay.carry_out(shown, confirmation=confirmation_of(shown.replayed)).replayed
        scheduler.step()
        stage.runs()[-1].state = "success"
    assert ([one.result for one in results], len(stage.runs())) == (["queued", "changed"], 1)


def test_a_set_is_foreseen_whole_across_batches(sync_dags, label, foresee, monkeypatch):
    monkeypatch.setattr(replaying, "BATCH", 1)
    for minute, name in enumerate(["file", "marker", "file"]):
        label(name, minute)
    sync_dags(preview(webhook_runs=PerKey(until={"label": "marker"})))
    assert [one.outlook for one in foresee()] == [None, None, "awaiting_marker"]


@pytest.fixture
def in_parts(sync_dags, label, monkeypatch):
    """Returns a replay of three deliveries about one key, which commits each by itself, and their ids."""
    monkeypatch.setattr(replaying, "BATCH", 1)
    ids = [label(minute=minute) for minute in range(3)]
    sync_dags(preview(webhook_runs=PerKey(overlap="latest", max_deliveries=1)))
    return Replay("preview", Selection(), person=ADA), ids


@pytest.mark.parametrize("filed_at_once", [1, 250])
def test_a_replay_in_parts_starts_only_what_its_dry_run_showed(
    filed_at_once, in_parts, scheduler, session, stage, monkeypatch
):
    monkeypatch.setattr(writing, "DELIVERIES_PER_POLL", filed_at_once)
    replay, ids = in_parts
    assert [one.inbound_delivery_id for one in replay.dry_run().replayed if one.gets_run] == ids[-1:]
    for _ in replay.batches():
        scheduler.step()
        session.commit()
    scheduler.step(2)
    assert deliveries_with_runs(session) == ids[-1:]


def test_a_new_delivery_does_not_overtake_a_replay_in_parts(in_parts, sync_dags, label, scheduler, session):
    replay, ids = in_parts
    sync_dags(preview(webhook_runs=PerKey(overlap="queue")))
    parts = replay.batches()
    next(parts)
    label(minute=9)
    scheduler.step()
    assert deliveries_with_runs(session) == []
    list(parts)
    scheduler.step()
    assert deliveries_with_runs(session) == ids[:1]


def test_no_run_starts_until_the_last_of_two_replays_has_ended(in_parts, scheduler, session):
    replay, ids = in_parts
    first, second = replay.batches(), Replay("preview", Selection(), person=ADA).batches()
    next(first)
    next(second)
    second.close()
    scheduler.step()
    assert deliveries_with_runs(session) == []
    list(first)
    scheduler.step()
    assert deliveries_with_runs(session) == ids[-1:]


def test_a_replay_that_breaks_off_strands_nothing(in_parts, scheduler, session):
    replay, ids = in_parts
    parts = replay.batches()
    next(parts)
    parts.close()
    scheduler.step()
    assert deliveries_with_runs(session) == ids[:1]


def test_only_a_replay_that_goes_on_keeps_its_hold(in_parts, scheduler, session, monkeypatch):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(holds, "time", clock)
    (replay, ids), now = in_parts, 1000
    stuck, going = replay.batches(), Replay("preview", Selection(), person=ADA).batches()
    next(stuck)
    next(going)
    now += holds.LEASE_SECONDS - 1
    next(going)
    now += 2
    scheduler.step()
    assert deliveries_with_runs(session) == []
    list(going)
    scheduler.step()
    assert deliveries_with_runs(session) == ids[-1:]
    stuck.close()


def test_a_cancel_during_a_hold_drops_its_delivery_right_after(sync_dags, label, stage, scheduler, session):
    sync_dags(preview(webhook_runs=PerKey(debounce=timedelta(hours=1))))
    waiting = label()
    scheduler.step()
    with holds.holding("preview") as hold:
        hold()
        assert (
            stage.send(pull_request("closed", 7, updated_at=timezone.utcnow())).outcome == "cancel_requested"
        )
        scheduler.step(2)
        session.commit()
    scheduler.step()
    outcome = inbound_start_outcome.c
    dropped = session.execute(select(outcome.inbound_delivery_id, outcome.outcome)).all()
    assert dropped == [(waiting, "dropped_by_cancel")]


def deliveries_with_runs(session):
    event = inbound_event.c
    taken = select(event.inbound_delivery_id).where(event.asset_event_id == association_table.c.event_id)
    ids = sorted(session.scalars(taken))
    session.commit()
    return ids


def test_a_delivery_that_is_yet_to_be_filed_counts(sync_dags, label, webhooks):
    older = label()
    sync_dags(preview(webhook_runs=PerKey(overlap="replace", max_deliveries=1)))
    label(minute=1)
    assert "Gets no run, as a newer" in webhooks("replay", older, "--dag-id", "preview").failure


def test_a_delivery_replaces_only_once(sync_dags, label, foresee, stage, scheduler, trigger_run, webhooks):
    sync_dags(preview(webhook_runs=PerKey(overlap="replace")))
    for minute in (0, 1):
        newest = label(minute=minute)
        scheduler.step(3)
    stage.runs()[-1].state = "success"
    by_hand = trigger_run("preview", conf={"pr": "my-org/web#7"})
    [shown] = foresee(again=True, inbound_delivery_id=newest)
    assert (shown.outlook, shown.cancelled_runs) == ("awaiting_active_run", ())
    done = webhooks("replay", "--dag-id", "preview", "--run-id", stage.runs()[1].run_id, "--again", "--yes")
    assert "1  Queued for a run, which waits for the end of the active run" in done.out
    scheduler.step(2)
    assert by_hand.state == "running"


def test_a_replay_names_the_task_that_it_resumes_and_no_task_that_has_stopped(
    stage, make_wait, session, webhooks
):
    record_id = stage.send(pull_request("closed", 7)).inbound_delivery_id
    stopped, waiting = make_wait(takes_early=False), make_wait(takes_early=False)
    stage.put(stopped, {"deploy": "failed"})
    with beside(session):
        _, [shown] = replay_for_all(record_id, person=ADA, dry_run=True)
    assert shown.message.endswith(f"The task is 'deploy' in the run {waiting.run_id!r}")

"""What a triggered run inherits, and which cancels reach it."""

import functools
from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.sdk import DAG, Asset
from fastapi import HTTPException

from airflow_webhooks.core.db.cleaning import delete_orphans
from airflow_webhooks.core.db.tables import webhook_awaited_run, webhook_child_run
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.runs.work import CHILD_LIMIT
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.person import ForbiddenError, Person
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import REPOSITORY, pull_request

PUSHED = WebhookMatch(
    "github", events=["pull_request"], match={"action": "synchronize"}, correlation_key_conf="pr"
)


def child(dag_id="child", cancel_on=None, **arguments):
    return preview(dag_id, **{"schedule": None, "cancel_on": cancel_on} | arguments)


def with_teardown(dag_id="preview", schedule=LABELED, cancel_on=CLOSED):
    with DAG(dag_id, schedule=schedule, cancel_on=cancel_on) as dag:
        Work(task_id="deploy") >> Work(task_id="destroy").as_teardown()
    return dag


def closed_by(key):
    return WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key=key)


def ago(seconds):
    return timezone.utcnow() - timedelta(seconds=seconds)


def deliveries_of(run):
    return [event.extra["inbound_delivery_id"] for event in run.consumed_asset_events]


@pytest.mark.parametrize("state", ["running", "deferred"])
def test_a_cancel_follows_the_tasks_that_wait_to_any_depth(
    sync_dags, start, trigger, send, stage, scheduler, state
):
    sync_dags(preview(), child(), child("grandchild"))
    parent, other = start(7), start(8)
    # Runs of different Dags often share an id.
    awaited = trigger(parent, waits=True, run_id=parent.run_id)
    others = [trigger(parent), trigger(other, waits=True)]
    scheduler.step()
    deepest = trigger(awaited, "grandchild", waits=True, run_id=parent.run_id)
    stage.put(parent, {"deploy": state})
    send("closed", 7)
    assert [run.state for run in (parent, awaited, deepest)] == ["failed"] * 3
    assert [run.state for run in others] == ["running"] * 2
    assert stage.task_states(awaited) == {"deploy": "failed", "e2e": "skipped"}
    assert stage.task_states(deepest) == {"deploy": "skipped", "e2e": "skipped"}
    assert sorted(c.dag_id for c in stage.dag_callbacks()) == ["child", "grandchild", "preview"]
    assert deliveries_of(deepest) == deliveries_of(parent) != deliveries_of(other)


def test_a_cancel_by_hand_takes_awaited_children_and_their_permission(
    sync_dags, start, trigger, stage, scheduler, session
):
    sync_dags(preview(cancel_on=None), child())
    parent = start(7)
    awaited, forgotten = trigger(parent, waits=True), trigger(parent)
    scheduler.step()
    cancel = functools.partial(cancel_by_hand, "github", f"{REPOSITORY}#7", dag_id="preview")
    with beside(session):
        with pytest.raises(ForbiddenError):
            cancel(person=Person("bob", lambda right, dag_id: dag_id == "preview"))
        listed = [(run.dag_id, run.through_parent) for run in cancel(person=Person("ada")).runs]
    assert listed == [("child", True), ("preview", False)]
    scheduler.step()
    assert [run.state for run in (parent, awaited, forgotten)] == ["failed", "failed", "running"]
    assert awaited.note.startswith("Cancelled by hand by ada")


@pytest.mark.ci_only
def test_a_tasks_own_cancel_takes_its_child_alone(sync_dags, trigger_run, scheduler, trigger, send):
    sync_dags(preview(cancel_on=None, deploy={"cancel_on": CLOSED}), child())
    parent = trigger_run("preview", conf={"pr": f"{REPOSITORY}#7"})
    scheduler.step()
    runs = [trigger(parent, task_id=task_id, waits=True) for task_id in ("deploy", "e2e")]
    send("closed")
    assert [run.state for run in runs] == ["failed", "running"]


@pytest.mark.ci_only
def test_a_run_that_the_task_failed_to_trigger_is_not_its_child(sync_dags, start, trigger, send):
    sync_dags(preview(), child())
    theirs = trigger(start(8), run_id="taken", waits=True)
    with pytest.raises(HTTPException, match="already_exists"):
        trigger(start(7), run_id="taken", waits=True)
    send("closed", 7)
    assert theirs.state == "running"


@pytest.mark.parametrize("run_id", ["new", "old"])
def test_a_cancelled_task_starts_no_child(
    sync_dags, start, trigger, call_trigger, send, stage, session, run_id
):
    sync_dags(preview(), child())
    parent = start()
    trigger(parent, run_id="old").state = "success"
    send("closed")
    task_instance_id = stage.task_instances(parent, "deploy")[0].id
    session.commit()
    with pytest.raises(HTTPException, match=r"410.*task_cancelled"):
        call_trigger(task_instance_id, "child", run_id, reset_dag_run=True)
    session.expire_all()
    assert stage.run_states("child") == ["success"]


def test_a_late_older_push_spares_the_newest_pushs_child(sync_dags, start, trigger, send):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=None), child(cancel_on=PUSHED))
    run = trigger(start(action="synchronize", updated_at=ago(20)), conf={"pr": f"{REPOSITORY}#7"})
    send("synchronize", updated_at=ago(30))
    assert run.state == "running"
    send("synchronize", updated_at=ago(10))
    assert run.state == "failed"


def test_a_child_that_comes_after_its_dags_cancel_starts_no_task(
    sync_dags, start, trigger, send, stage, scheduler
):
    sync_dags(preview(cancel_on=None), child(cancel_on=CLOSED))
    parent, other = start(7), start(8)
    trigger(other, run_id="reset").state = "success"
    send("closed", 7)
    runs = [trigger(parent), trigger(parent, run_id="reset", reset_dag_run=True), trigger(other)]
    scheduler.step(2)
    assert [run.state for run in runs] == ["failed", "failed", "running"]
    assert stage.task_states(runs[0]) == {"deploy": "skipped", "e2e": "skipped"}


@pytest.mark.ci_only
def test_a_run_that_is_reset_changes_parents(sync_dags, start, trigger, send):
    sync_dags(preview(), child(cancel_on=CLOSED))
    first, second = start(7), start(8)
    run = trigger(first, run_id="only", waits=True)
    trigger(second, run_id="only", waits=True, reset_dag_run=True)
    assert (run.clear_number, deliveries_of(run)) == (1, deliveries_of(second))
    send("closed", 7)
    assert run.state == "running"
    send("closed", 8)
    assert run.state == "failed"


def test_the_children_of_a_rerun_by_hand_run(sync_dags, start, trigger, send, stage, scheduler):
    sync_dags(preview(), child(cancel_on=[CLOSED, PUSHED]))
    parent = start()
    send("closed")
    stage.clear(parent)
    scheduler.step()
    run = trigger(parent, waits=True)
    scheduler.step(2)
    assert run.state == "running"
    send("synchronize")
    assert (parent.state, run.state) == ("running", "failed")


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_teardowns_runs_are_spared_the_cancel_that_it_follows(
    sync_dags, start, trigger, send, stage, scheduler, is_pending
):
    sync_dags(with_teardown(), child(cancel_on=[CLOSED, PUSHED]), child("grandchild", CLOSED))
    parent = start()
    stage.put(parent, {"deploy": "success" if is_pending else "up_for_retry"})
    stage.send(pull_request("closed", 7))
    scheduler.step(0 if is_pending else 1)
    run = trigger(parent, task_id="destroy", waits=True, conf={"pr": f"{REPOSITORY}#7"})
    scheduler.step(2)
    deepest = trigger(run, "grandchild")
    scheduler.step(2)
    assert [run.state, deepest.state] == ["running"] * 2
    assert deliveries_of(deepest) == deliveries_of(parent)
    send("synchronize")
    assert run.state == "failed"


@pytest.mark.ci_only
def test_a_teardowns_run_of_its_own_dag_does_not_wait_for_the_teardown(
    sync_dags, start, trigger, send, stage, scheduler
):
    sync_dags(with_teardown())
    parent = start()
    stage.put(parent, {"deploy": "up_for_retry"})
    send("closed")
    run = trigger(parent, "preview", task_id="destroy", waits=True)
    scheduler.step()
    assert (parent.state, run.state) == ("running", "running")


@pytest.mark.ci_only
def test_a_child_without_conditions_tears_down_after_its_work_and_before_the_next(
    sync_dags, start, trigger, send, stage, scheduler
):
    sync_dags(preview(), with_teardown("child", None, None))
    parent = start()
    old = trigger(parent, waits=True)
    scheduler.step()
    stage.put(old, {"deploy": "running"})
    stage.put(parent, {"deploy": "up_for_reschedule"})
    send("closed")
    assert (old.state, stage.task_states(old)) == ("running", {"deploy": "failed", "destroy": None})
    new = trigger(start())
    scheduler.step()
    assert new.state == "queued"


@pytest.mark.parametrize(
    ("of_topic", "of_parent", "of_child", "stored"),
    [
        ("number", None, "$.pull_request.number", "full"),
        (None, None, "$.pull_request.number", "full"),
        (None, "$.pull_request.number", "$.pull_request.number", "none"),
    ],
)
def test_keys_are_inherited(
    sync_dags, start, trigger, send, scheduler, of_topic, of_parent, of_child, stored
):
    topic = WebhookTopic("github/*/pull_request/labeled", key=of_topic)
    never = WebhookMatch("github", events=["issues"], key=of_parent)
    sync_dags(preview(schedule=topic, cancel_on=never), child("middle"), child(cancel_on=closed_by(of_child)))
    middles = [trigger(start(number, options={"store_payload": stored}), "middle") for number in (7, 8)]
    scheduler.step()
    runs = [trigger(middle) for middle in middles]
    send("closed", 7, repository="another/repository")
    assert [run.state for run in runs] == ["failed", "running"]


@pytest.mark.ci_only
def test_a_child_has_the_key_of_its_own_parents_topic(sync_dags, start, trigger, send, stage):
    by_number, by_sender = (
        WebhookTopic("github/*/pull_request/labeled", key=k) for k in ("number", "sender")
    )
    parents = (
        preview(schedule=by_number, cancel_on=None),
        preview("other", schedule=by_sender, cancel_on=None),
    )
    sync_dags(*parents, child(cancel_on=closed_by("$.pull_request.number")))
    runs = [trigger(start()), trigger(stage.runs("other")[0])]
    send("closed")
    assert [run.state for run in runs] == ["failed", "running"]


@pytest.mark.ci_only
def test_a_child_is_cancelled_under_its_repositorys_new_name(sync_dags, start, trigger, stage, scheduler):
    sync_dags(preview(cancel_on=None), child(cancel_on=CLOSED))
    run = trigger(start())
    closed = pull_request("closed", 7)
    closed["repository"]["full_name"] = "renamed/since"
    stage.send(closed)
    scheduler.step()
    assert run.state == "failed"


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.ci_only
def test_a_dag_that_schedules_on_the_delivery_still_gets_its_own_run(
    sync_dags, start, trigger, send, stage, scheduler, batches
):
    schedule = LABELED & SYNCHRONIZED if batches else LABELED
    sync_dags(preview(), child(schedule=schedule, max_active_runs=1))
    if not batches:
        start(6)
    parent = start(7)
    trigger(parent)
    for run in stage.runs("child"):
        run.state = "success"
    send("synchronize")
    scheduler.step(2)
    own = stage.runs("child")[-1]
    assert own.run_type == "asset_triggered"
    assert set(deliveries_of(parent)) <= set(deliveries_of(own))


@pytest.mark.ci_only
def test_other_assets_events_are_not_inherited(sync_dags, start, trigger, session):
    from airflow.models.asset import AssetEvent

    sync_dags(preview(schedule=LABELED | Asset("table")), child())
    parent = start()
    [of_delivery] = parent.consumed_asset_events
    parent.consumed_asset_events.append(AssetEvent(asset_id=of_delivery.asset_id, extra=of_delivery.extra))
    assert trigger(parent).consumed_asset_events == [of_delivery]


@pytest.mark.ci_only
def test_links_are_cleaned_with_their_runs(sync_dags, start, trigger, stage, session):
    sync_dags(preview(), child())
    parents = start(7), start(8)
    gone, kept = (trigger(parent, waits=True) for parent in parents)
    session.delete(gone)
    session.delete(parents[0])
    session.commit()
    delete_orphans(session=session)
    for table in (webhook_child_run, webhook_awaited_run):
        assert [row.run_id for row in stage.rows(table)] == [kept.run_id]


@pytest.mark.ci_only
def test_the_conf_picks_one_of_a_parents_keys(sync_dags, send, trigger, stage, scheduler):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED, cancel_on=None), child(cancel_on=CLOSED))
    send("labeled", 7)
    send("synchronize", 8)
    scheduler.step()
    [parent] = stage.runs()
    runs = [trigger(parent, conf={"pr": key}) for key in (f"{REPOSITORY}#7", f"{REPOSITORY}#8", 8)]
    send("closed", 7)
    assert [run.state for run in runs] == ["failed", "running", "failed"]


@pytest.mark.ci_only
def test_a_manual_run_that_was_reset_ends_as_any_cancelled_child(
    sync_dags, start, trigger_run, trigger, send, stage, scheduler
):
    sync_dags(preview(), with_teardown("child", None, None))
    run = trigger_run("child", run_id="by_hand")
    trigger(start(), run_id="by_hand", waits=True, reset_dag_run=True)
    scheduler.step()
    stage.put(run, {"deploy": "running"})
    send("closed")
    scheduler.step()
    assert (run.state, stage.task_states(run)) == ("running", {"deploy": "failed", "destroy": None})
    stage.put(run, {"destroy": "success"})
    scheduler.step(2)
    assert run.state == "failed"


@pytest.mark.ci_only
def test_cancelled_children_do_not_count_towards_pausing_their_dag(
    sync_dags, start, trigger_run, trigger, send, stage, scheduler
):
    sync_dags(preview(), child(max_consecutive_failed_dag_runs=2))
    trigger(start(), waits=True)
    send("closed")
    for is_paused in (False, True):
        run = trigger_run("child")
        scheduler.step()
        stage.put(run, {"deploy": "success", "e2e": "failed"})
        scheduler.step()
        assert (run.state, run.dag_model.is_paused) == ("failed", is_paused)


@pytest.mark.ci_only
def test_a_childs_keys_do_not_pass_to_other_runs_of_its_dag(sync_dags, start, trigger, send, stage):
    plain, by_sender = (WebhookTopic("github/*/pull_request/labeled", key=k) for k in (None, "sender"))
    parents = preview(schedule=plain, cancel_on=None), preview("keyed", schedule=by_sender, cancel_on=None)
    sync_dags(*parents, child(schedule=by_sender, cancel_on=closed_by("number")))
    parent = start()
    [own] = stage.runs("child")
    runs = [trigger(parent), trigger(stage.runs("keyed")[0]), own]
    send("closed")
    assert [run.state for run in runs] == ["failed", "running", "running"]


def test_a_late_delivery_does_not_follow_a_newer_child(sync_dags, send, start, trigger, stage, scheduler):
    child = preview("child", schedule=SYNCHRONIZED, webhook_runs=PerKey(overlap="latest"))
    sync_dags(preview(), child)
    now = timezone.utcnow()
    send("synchronize", updated_at=now - timedelta(minutes=2))
    trigger(start(updated_at=now))
    scheduler.step()
    send("synchronize", updated_at=now - timedelta(minutes=1))
    for run in stage.runs("child"):
        stage.put(run, {"deploy": "success", "e2e": "success"})
    scheduler.step(3)
    assert stage.run_states("child") == ["success", "success"]


@pytest.mark.parametrize("how", ["retried", "cleared"])
def test_a_cancel_takes_the_child_of_an_earlier_try(how, sync_dags, start, trigger, send, stage, session):
    sync_dags(preview(deploy={"retries": 1}), child())
    parent = start()
    first = trigger(parent, waits=True)
    if how == "cleared":
        stage.put(parent, {"deploy": "failed"})
        stage.clear(parent, "deploy")
    else:
        [task] = stage.task_instances(parent, "deploy")
        task.task = preview(deploy={"retries": 1}).task_dict["deploy"]
        task.handle_failure("Lost", session=session)
    second = trigger(parent, waits=True)
    delete_orphans(session=session)
    send("closed")
    assert (first.state, second.state) == ("failed", "failed")
    assert first.note.endswith("It went with the task preview.deploy, which was waiting for this run.")


def test_a_child_that_is_deleted_and_triggered_again_is_cancelled_again(
    sync_dags, start, trigger, send, stage, scheduler, session
):
    sync_dags(preview(cancel_on=None), child(cancel_on=CLOSED))
    parent = start()
    first = trigger(parent, run_id="again")
    send("closed")
    assert first.state == "failed"
    session.delete(first)
    session.commit()
    second = trigger(parent, run_id="again")
    scheduler.step(2)
    assert (second.state, set(stage.task_states(second).values())) == ("failed", {"skipped"})


def test_a_parents_teardown_waits_for_its_child_and_that_ones_teardown(
    sync_dags, start, trigger, send, stage, scheduler, session
):
    sync_dags(with_teardown(), with_teardown("child", schedule=None, cancel_on=None))
    parent = start()
    awaited = trigger(parent, waits=True)
    scheduler.step()
    stage.put(awaited, {"deploy": "running"})
    send("closed")
    stage.report_stopped()
    following = send("labeled", title="Again").inbound_delivery_id
    scheduler.step()
    assert (stage.task_states(parent)["destroy"], stage.task_states(awaited)["destroy"]) == (None, "queued")
    [held] = [f for f in explain_stored(following, session=session) if f.reason == "awaiting_cancelled_run"]
    assert "A child run of its task 'deploy' has yet to end, and is waited for until" in held.message
    stage.put(awaited, {"destroy": "success"})
    scheduler.step(2)
    assert stage.task_states(parent)["destroy"] == "queued"


def test_it_waits_for_a_child_that_has_failed_and_is_still_stopping(
    sync_dags, start, trigger, send, stage, scheduler
):
    sync_dags(with_teardown(), child(cancel_on=PUSHED))
    parent = start()
    awaited = trigger(parent, waits=True)
    scheduler.step()
    stage.put(awaited, {"deploy": "running"})
    stage.put(parent, {"deploy": "up_for_reschedule"})
    send("synchronize")
    send("closed")
    assert (awaited.state, stage.task_states(parent)["destroy"]) == ("failed", None)
    stage.report_stopped()
    scheduler.step()
    assert stage.task_states(parent)["destroy"] == "queued"


def test_a_child_that_is_rerun_later_holds_no_run_of_its_parent(
    sync_dags, start, trigger, send, stage, scheduler
):
    sync_dags(preview(), child(cancel_on=None))
    awaited = trigger(start(), waits=True)
    send("closed")
    stage.report_stopped()
    assert awaited.state == "failed"
    stage.clear(awaited)
    send("labeled", title="Again")
    assert [run.state for run in stage.runs() if run.dag_id == "preview"] == ["failed", "running"]


def test_it_waits_no_longer_than_the_limit(sync_dags, start, trigger, send, stage, scheduler):
    sync_dags(with_teardown(), with_teardown("child", schedule=None, cancel_on=None))
    parent = start()
    awaited = trigger(parent, waits=True)
    scheduler.step()
    stage.put(awaited, {"deploy": "running"})
    send("closed")
    with time_machine.travel(timezone.utcnow() + CHILD_LIMIT):
        scheduler.step()
    assert (stage.task_states(parent)["destroy"], awaited.state) == ("queued", "running")

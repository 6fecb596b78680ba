import io
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.sdk import DAG, Asset, WebhookMatch, WebhookTopic
from sqlalchemy import delete

from airflow_webhooks.core.cancels.details import details_of_run
from airflow_webhooks.core.cancels.stopping import notice_for
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_start_outcome, webhook_cancel_request
from airflow_webhooks.core.diagnostics.webhooks import check_webhook
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.keys import TypedKey
from airflow_webhooks.core.steering.person import Person, SteeringError
from airflow_webhooks.sdk import PerKey
from airflow_webhooks.shared.keys import CorrelationKey, Key
from webhooks_devel.dags import LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import before

KEY = "my-org/web#7"


def labeled(number=7, label="preview", **fields):
    return pull_request("labeled", number, label=label, **fields)


@pytest.fixture
def cancel(webhooks):
    return lambda key=KEY, *more: webhooks("cancel", "github", "--key", key, "--yes", *more)


def test_a_dag_without_conditions_tears_down_and_hears_who(
    sync_dags, stage, scheduler, make_scheduler, cancel, webhooks, session
):
    with DAG("plain", schedule=LABELED) as dag:
        Work(task_id="deploy") >> Work(task_id="clean").as_teardown()
    sync_dags(dag)
    stage.send(labeled()), stage.send(labeled(8))
    scheduler.step()
    run, other = stage.runs()
    stage.put(run, {"deploy": "running"})
    unaware = make_scheduler()
    unaware.step()

    done = cancel(" My-Org/Web#7 ")
    assert f"plain / {run.run_id}, and tear down" in done.out
    scheduler.step()
    unaware.step()
    assert stage.task_states(run) == {"clean": None, "deploy": "failed"}
    assert (run.state, other.state) == ("running", "running")
    assert run.note.startswith("Cancelled by hand by ada")
    assert notice_for(stage.task_instances(run, "deploy")[0].id, session=session).message == run.note
    assert details_of_run(run, session=session) == {
        "cause": "manual",
        "person": "ada",
        "scope": "run",
        "delivery": None,
    }
    for event in ("webhook_manual_cancel", "webhook_cancel"):
        assert [(entry.owner, entry.dag_id) for entry in stage.audit_log(event)] == [("ada", "plain")]
    explained = webhooks("explain", stage.rows(inbound_delivery)[-1].id).out
    assert f"'ada' cancelled the runs about '{KEY}' by hand" in explained
    assert "It cancelled the run, which fails once" in explained
    assert other.run_id not in explained
    assert "nothing left to stop" in cancel().failure


def test_a_later_delivery_starts_whatever_its_time(sync_dags, stage, scheduler, cancel):
    sync_dags(preview())
    stage.send(labeled())
    scheduler.step()
    cancel()
    stage.send(labeled(label="late", updated_at=timezone.utcnow() - timedelta(minutes=5)))
    scheduler.step(), scheduler.step()
    first, second = stage.runs()
    assert (first.state, second.state) == ("failed", "running")
    stage.clear(first)
    scheduler.step(), scheduler.step()
    assert first.note.startswith("Cleared and run again. It had been cancelled by hand by ada")


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_active_runs": 1},
        {"webhook_runs": PerKey(debounce=timedelta(hours=1))},
        {"schedule": LABELED & SYNCHRONIZED},
    ],
    ids=["queued", "per_key", "joined"],
)
def test_waiting_deliveries_are_dropped(arguments, sync_dags, stage, scheduler, cancel, webhooks):
    sync_dags(preview(cancel_on=None, **arguments))
    stage.send(labeled(8))
    waiting = stage.send(labeled()).inbound_delivery_id
    scheduler.step()
    assert "preview: 1 waiting delivery" in cancel().out
    scheduler.step()
    assert [(row.inbound_delivery_id, row.outcome) for row in stage.rows(inbound_start_outcome)] == [
        (waiting, "dropped_by_cancel")
    ]
    assert "a person cancelled it by hand" in webhooks("explain", waiting).out
    assert "no delivery about it waits" in cancel().failure
    assert cancel("my-org/web#8", "--dry-run").failure == ""


def test_a_delivery_that_gets_its_run_meanwhile_is_not_missed(sync_dags, stage, scheduler, session, race):
    sync_dags(preview(cancel_on=None))
    stage.send(labeled())
    session.commit()
    cancelling = race.hold(
        lambda _: cancel_by_hand("github", KEY, person=Person("ada")), before("inbound_event_queue")
    )
    scheduler.step()
    assert len(cancelling.result().runs) == 1
    scheduler.step()
    assert stage.run_states() == ["failed"]


def test_keys_of_every_kind(sync_dags, stage, scheduler, trigger_run, cancel, session):
    by_label = WebhookTopic(LABELED.name, key=["repository", "label"])
    sync_dags(preview(), preview("by_label", schedule=by_label, cancel_on=None))
    stage.send(labeled(1, "one")), stage.send(labeled(2, "two"))
    manual = trigger_run("preview", conf={"pr": "my-org/web#3"})
    scheduler.step()
    run_ids = {(d, n): stage.runs(d)[n - 3].run_id for d in ("preview", "by_label") for n in (1, 2)}

    def reached(key, *more):
        out = cancel(key, "--dry-run", *more).out
        return {which for which, run_id in (run_ids | {"manual": manual.run_id}).items() if run_id in out}

    assert reached("my-org/web#1") == {("preview", 1), ("by_label", 1)}
    assert reached("my-org/web#1", "--dag-id", "preview") == {("preview", 1)}
    assert reached("MY-ORG/web, Two") == {("by_label", 2)}
    assert reached("My-Org/web#3") == {"manual"}
    stable = stage.rows(inbound_delivery)[1].description["stable_key"]
    assert reached(stable) == {("preview", 2), ("by_label", 2)}
    assert stage.rows(webhook_cancel_request) == []
    session.execute(delete(inbound_delivery).filter_by(correlation_key="my-org/web#1"))
    for key in ("My-Org/web#1", "my-org/web,two", "my-org/web#3"):
        assert cancel(key).failure == ""
    scheduler.step()
    assert [run.run_id for run in stage.runs() if run.state == "running"] == [run_ids["preview", 2]]


def test_letter_case_counts_where_it_tells_keys_apart():
    fix, upper = (CorrelationKey(f"org/web@{branch}", len("org/web")) for branch in ("fix", "FIX"))
    assert TypedKey("Org/Web@fix").choose([fix, upper]) == [fix]
    assert TypedKey("org/web@Fix").choose([upper]) == [upper]
    with pytest.raises(SteeringError, match="differ only in letter case"):
        TypedKey("org/web@Fix").choose([fix, upper])
    with_comma = Key.written("a, b", ("$.name",))
    assert TypedKey("a, b").choose([with_comma, fix]) == [with_comma]


def test_mistakes_and_doubts_do_nothing(sync_dags, stage, scheduler, cancel, webhooks, monkeypatch):
    sync_dags(preview(), preview("idle", schedule=Asset("other")))
    stage.send(labeled())
    scheduler.step()
    assert "No delivery to 'github' has the key '7'" in cancel("7").failure
    assert "The key is empty" in cancel(" ").failure
    assert "--dag-id is empty" in cancel(KEY, "--dag-id", "").failure
    assert "no Dag 'prevew'" in cancel(KEY, "--dag-id", "prevew").failure
    assert "No run of 'idle' about" in cancel(KEY, "--dag-id", "idle").failure
    assert "Did you mean 'github'?" in webhooks("cancel", "githb", "--key", KEY).failure
    for answer, failure in {"": "give --yes", "\n": "Nothing was done", "y\n": ""}.items():
        assert stage.rows(webhook_cancel_request) == []
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert failure in webhooks("cancel", "github", "--key", KEY).failure
    assert len(stage.rows(webhook_cancel_request)) == 1


def test_its_record_is_no_delivery(sync_dags, stage, scheduler, cancel, webhooks, make_wait):
    sync_dags(preview(), preview("anything", schedule=None, cancel_on=WebhookMatch("github")))
    stage.send(labeled())
    scheduler.step()
    cancel()
    sent, record = stage.rows(inbound_delivery)
    assert check_webhook("github", session=stage.session).last_received_at == sent.received_at
    run = make_wait(match={"event": "manual_cancel"})
    assert (record.outcome, stage.task_states(run)["deploy"]) == ("manual_cancel", "awaiting_input")
    assert "is no sender's delivery" in webhooks("replay", record.id).failure

"""``airflow_webhooks.testing``, and what it shows of the example Dags. The how-to's file covers more."""

import json
import os
import runpy
from datetime import timedelta

import pytest
from airflow import settings as airflow_settings
from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, Asset, task

from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.sdk import (
    CommitStatus,
    Not,
    PerKey,
    WaitForWebhookOperator,
    WebhookMatch,
    WebhookTopic,
    WebhookWaitTimeoutError,
    get_webhook_cancel,
    get_webhook_deliveries,
)
from airflow_webhooks.testing import (
    make_deliveries,
    make_delivery,
    run_dag,
    would_cancel,
    would_show,
    would_start,
)
from webhooks_devel import github
from webhooks_devel.environment import EXAMPLE_DAGS

OPENED = WebhookTopic("github/*/pull_request/opened")
CLOSED = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
slow = pytest.mark.ci_only


def pull(action="opened", number=7, **fields):
    return make_delivery("github", github.pull_request(action, number, **fields), event="pull_request")


def dag_of(schedule=OPENED, **arguments):
    with DAG("tested", schedule=schedule, **arguments) as dag:
        task(task_id="work")(lambda: None)()
    return dag


def example(path):
    return runpy.run_path(str(EXAMPLE_DAGS / f"{path}.py"))[os.path.basename(path)]()


def test_a_delivery_is_what_the_source_reads(tmp_path):
    file = tmp_path / "labeled.json"
    file.write_text(json.dumps(github.pull_request("labeled", 7, label="🚀")))
    delivery = make_delivery("ci", file, event="pull_request", extra={"source_type": "github"})
    assert (delivery.correlation_key, delivery.attributes["label"]) == ("my-org/web#7", "🚀")
    assert "ci/my-org/web/pull_request/labeled/🚀" in delivery.topics


def test_each_event_of_a_batch_is_a_delivery_and_no_cloud_need_sign_it():
    files = [{"bucket": {"name": "raw"}, "object": {"key": name}} for name in ("a.csv", "b.csv")]
    records = [{"eventSource": "aws:s3", "eventName": "ObjectCreated:Put", "s3": file} for file in files]
    arn = "arn:aws:sns:eu-west-1:111122223333:uploads"
    message = {"Type": "Notification", "TopicArn": arn, "Message": json.dumps({"Records": records})}
    message |= {"MessageId": "m", "Timestamp": "2026-01-01T00:00:00Z"}
    made = make_deliveries("sns", message, extra={"topic_arns": [arn]})
    assert ["b.csv" in str(each.receive().payload) for each in made] == [False, True]
    with pytest.raises(ValueError, match="holds 2 events"):
        make_delivery("sns", message, extra={"topic_arns": [arn]})


@pytest.mark.parametrize(
    ("webhook", "payload", "cause"),
    [
        ("github", {}, "X-GitHub-Event header"),
        ("ci", {}, "no source 'ci'.*as extra="),
        ("slack", {"type": "url_verification", "challenge": "c"}, "handshake"),
        ("github", "labeled.json", "Give a dict, bytes or a pathlib.Path"),
    ],
)
def test_what_is_no_delivery_is_refused_with_the_cause(webhook, payload, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make_delivery(webhook, payload)


def test_a_start_is_judged_by_topic_filter_and_schedule_and_nothing_is_left_changed():
    before = dict(os.environ), airflow_settings.engine, get_settings()
    assert would_start(dag_of(is_paused_upon_creation=True), pull())
    assert would_start(dag_of(), pull("closed")).reasons == ["topic_differs"]
    misspelled = would_start(dag_of(WebhookTopic(OPENED.name, match={"drft": Not(True)})), pull())
    assert not misspelled
    assert "Did you mean 'draft'?" in repr(misspelled)
    both = dag_of(OPENED & WebhookTopic("github/*/pull_request/closed"))
    assert would_start(both, pull("closed")).reasons == ["awaiting_other_assets"]
    assert would_start(both, pull("closed"), after=pull())
    assert (dict(os.environ), airflow_settings.engine, get_settings()) == before


@slow
def test_routes_repeats_and_ignored_events_are_judged_too():
    extra = {"asset_routes": [{"topic": OPENED.name, "asset": "pulls"}]}
    routed = make_delivery("github", github.pull_request(), event="pull_request", extra=extra)
    assert would_start(dag_of(Asset("pulls")), routed)
    assert would_start(dag_of(), routed, after=routed).reasons == ["duplicate"]
    event = {"id": "evt_1", "type": "charge.refunded", "livemode": False, "account": "acct_1"}
    verdict = would_start(dag_of(WebhookTopic("stripe/charge.refunded")), make_delivery("stripe", event))
    assert verdict.reasons == ["ignored"]


def test_a_cancel_is_judged_by_key_and_order_across_webhooks():
    dag, opened = dag_of(cancel_on=CLOSED), pull()
    assert would_cancel(dag, pull("closed"), started_by=opened).whole_run
    earlier = pull("closed", updated_at=opened.receive().received_at - timedelta(hours=1))
    assert "newer_run" in would_cancel(dag, earlier, started_by=opened).reasons
    with pytest.raises(ValueError, match=r"would not start 'tested'.*nearest topic"):
        would_cancel(dag, pull("closed"), started_by=pull("reopened"))

    refund = WebhookMatch("stripe", events=["charge.refunded"], key="$.data.object.pull")
    keyed = dag_of(WebhookTopic(OPENED.name, key="number"), cancel_on=refund)
    for number, cancels in ((7, True), (8, False)):
        event = {"id": "evt_1", "type": "charge.refunded", "data": {"object": {"pull": number}}}
        assert bool(would_cancel(keyed, make_delivery("stripe", event), started_by=opened)) is cancels


@slow
def test_runs_per_key_are_judged_by_their_rules():
    first, second = pull(), pull(title="Again")
    skipping = dag_of(webhook_runs=PerKey(overlap="skip"))
    assert would_start(skipping, second, after=first).reasons == ["skipped"]
    assert would_start(skipping, pull(number=8), after=first)
    assert would_start(dag_of(webhook_runs=PerKey(overlap="queue")), second, after=first)
    replacing = dag_of(webhook_runs=PerKey(overlap="replace"))
    assert would_cancel(replacing, second, started_by=first).whole_run
    assert not would_cancel(replacing, pull(number=8), started_by=first)
    with DAG("batched", schedule=OPENED, webhook_runs=PerKey(debounce=timedelta(hours=1))) as dag:
        task(task_id="count")(lambda: len(get_webhook_deliveries()))()
    assert run_dag(dag, [first, second]).returned == {"count": 2}


@slow
def test_a_gate_opens_fails_or_times_out():
    def review(state, sender, number=7):
        payload = github.review(state, number, sender=sender)
        return make_delivery("github", payload, event="pull_request_review")

    def reviewed(state):
        return WebhookMatch("github", events=["pull_request_review"], match={"review_state": state})

    with DAG("gated", schedule=OPENED) as dag:
        conditions = {"until": reviewed("approved"), "fail_on": reviewed("changes_requested")}
        WaitForWebhookOperator(task_id="gate", for_each={"sender": 2}, timeout=3600, **conditions)
    run = run_dag(dag, pull(), then=[review("approved", "ana"), review("approved", "ben")])
    assert (run.state, len(run.returned["gate"]["deliveries"])) == ("success", 2)
    run = run_dag(dag, pull(), then=[review("approved", "ana"), review("approved", "ben", number=8)])
    assert isinstance(run.errors["gate"], WebhookWaitTimeoutError)
    run = run_dag(dag, pull(), then=[review("changes_requested", "ana"), review("approved", "ben")])
    assert (run.state, len(run.unsent)) == ("failed", 1)


def waiting_dag():
    with DAG("waiting", schedule=OPENED, cancel_on=CLOSED) as dag:
        wait = WaitForWebhookOperator(
            task_id="wait", webhook="github", match={"action": "edited"}, timeout=timedelta(days=3)
        )

        @task
        def tidy():
            cancel = get_webhook_cancel()
            return cancel and (cancel.cause, cancel.delivery.attributes["action"])

        wait >> tidy().as_teardown()
    return dag


@slow
def test_a_wait_gets_the_later_deliveries_and_then_times_out():
    dag, edited, spare = waiting_dag(), pull("edited"), pull("reopened")
    run = run_dag(dag, pull(), then=[pull("assigned"), edited, spare])
    assert (run.state, run.returned["wait"]["attributes"], run.unsent) == (
        "success",
        edited.attributes,
        [spare],
    )
    run = run_dag(dag, pull())
    assert (run.state, type(run.errors["wait"])) == ("failed", WebhookWaitTimeoutError)


@slow
def test_a_later_delivery_cancels_the_run_and_its_teardown_runs():
    run = run_dag(waiting_dag(), pull(), then=pull("closed"))
    assert (run.state, run.task_states, run.errors) == ("failed", {"wait": "failed", "tidy": "success"}, {})
    assert run.returned == {"tidy": ("webhook", "closed")}


@slow
def test_mapped_tasks_triggers_and_questions():
    with DAG("parent") as dag:
        task(task_id="invert")(lambda n: 1 / n).expand(n=[0, 2])
        TriggerDagRunOperator(task_id="trigger", trigger_dag_id="tested")
    run = run_dag(dag, others=[dag_of(None)])
    assert run.task_states == {"invert[0]": "failed", "invert[1]": "success", "trigger": "success"}
    assert (run.returned["invert[1]"], type(run.errors["invert[0]"])) == (0.5, ZeroDivisionError)
    with DAG("asking") as dag:
        ApprovalOperator(task_id="ask", subject="Go on?")
    with pytest.raises(RuntimeError, match="ask waits for a person"):
        run_dag(dag)


@slow
@pytest.mark.parametrize("waits", [True, False])
def test_a_child_has_its_parents_delivery_and_is_cancelled_with_a_task_that_waits(waits):
    with DAG("parent", schedule=OPENED, cancel_on=CLOSED) as parent:
        TriggerDagRunOperator(task_id="trigger", trigger_dag_id="child", wait_for_completion=waits)
    with DAG("child") as child:
        task(task_id="read")(lambda key: key)("{{ webhook_delivery.correlation_key }}")
    assert run_dag(child, pull(), parent=parent).returned == {"read": "my-org/web#7"}
    verdict = would_cancel(child, pull("closed"), started_by=pull(), parent=parent)
    assert (bool(verdict), verdict.whole_run) == (waits, waits), verdict
    if waits:
        with pytest.raises(ValueError, match="trigger would wait for ever"):
            run_dag(parent, pull(), others=[child])


@slow
def test_the_merge_gate_works_by_hand():
    merges = [pull("closed", number, merged=True) for number in (8, 7)]
    run = run_dag(example("merge_gate"), conf={"pr": "my-org/web#7"}, then=merges)
    assert (run.state, run.returned["merged"]["attributes"]["number"]) == ("success", "7")


@slow
@pytest.mark.airflow("3.4")
def test_the_review_loop_works_by_hand():
    states = ("commented", "approved")
    reviews = [make_delivery("github", github.review(s, 7), event="pull_request_review") for s in states]
    run = run_dag(example("3.4/review_loop"), conf={"pr": "my-org/web#7"}, then=reviews)
    assert (run.state, run.unsent) == ("success", [])


def test_a_process_keeps_its_own_bundles():
    before = DagBundlesManager().get_all_bundle_names()
    opened = make_delivery("github", github.pull_request(), event="pull_request")
    assert would_start(DAG("d", schedule=OPENED), opened)
    assert DagBundlesManager().get_all_bundle_names() == before == ["dags-folder"]


def test_the_status_that_a_story_ends_with():
    reports = {"webhook_status": CommitStatus("nowhere"), "cancel_on": CLOSED}
    debounced = dag_of(webhook_runs=PerKey(debounce=timedelta(minutes=1)), **reports)
    shown = would_show(debounced, [pull(sha="a" * 40), pull("opened", 8, sha="b" * 40), pull("closed")])
    assert {sha[0]: status.state for sha, status in shown.items()} == {"a": "cancelled", "b": "queued"}
    status = run_dag(dag_of(**reports), pull()).status
    assert (status.name, status.state, status.description) == (
        "airflow/tested",
        "success",
        "The run succeeded",
    )

from datetime import timedelta

import pytest
from airflow.sdk import DAG, Asset, PartitionedAssetTimetable
from airflow.settings import dag_policy

from airflow_webhooks.sdk import PerKey
from airflow_webhooks.sdk.cancel_on import can_be_cancelled
from airflow_webhooks.sdk.webhook_runs import gather_webhook_runs
from airflow_webhooks.shared.per_key import WebhookRuns
from webhooks_devel.dags import LABELED, SYNCHRONIZED, preview

MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"overlap": "cancel"}, "Use one of 'allow'"),
        ({"debounce": 20}, "Give a timedelta"),
        ({"debounce": timedelta(days=8)}, "1 second to 7 days"),
        ({"min_interval": timedelta()}, "from 1 second"),
        ({"max_delay": MINUTE}, "no debounce"),
        ({"debounce": 2 * MINUTE, "max_delay": MINUTE}, "less than its debounce"),
        ({"max_deliveries": True}, "whole number"),
        ({"max_deliveries": 10_001}, "1 to 10,000"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        PerKey(**arguments)


@pytest.mark.parametrize(
    ("schedule", "webhook_runs", "cause"),
    [
        (LABELED, "queue", "Give a PerKey"),
        (None, PerKey(), "no delivery starts it"),
        ("@daily", PerKey(), "no delivery starts it"),
        (PartitionedAssetTimetable(assets=Asset("orders")), PerKey(), "partitioned"),
        (LABELED & SYNCHRONIZED, PerKey(until={"draft": False}), "Join the topics with"),
    ],
)
def test_a_dag_that_it_cannot_act_on_is_refused(schedule, webhook_runs, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        dag_policy(DAG("d", schedule=schedule, webhook_runs=webhook_runs))


def test_the_stored_form_is_whole():
    schedule = (LABELED & Asset.ref(uri="s3://a/b")) | SYNCHRONIZED
    runs = gather_webhook_runs(preview(schedule=schedule, webhook_runs=PerKey(debounce=MINUTE)))
    assert WebhookRuns.from_json(runs.to_json()) == runs
    assert list(runs.schedule.assets(only_joined=True)) == [("name", LABELED.name), ("uri", "s3://a/b")]


@pytest.mark.parametrize(("overlap", "expected"), [("replace", True), ("queue", False)])
def test_a_worker_watches_for_its_replacement(overlap, expected):
    dag = preview(cancel_on=None, webhook_runs=PerKey(overlap=overlap))
    assert can_be_cancelled(dag.get_task("deploy")) is expected

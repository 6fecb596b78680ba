from types import SimpleNamespace

import attrs
import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.exceptions import AirflowClusterPolicyError
from airflow.sdk import DAG, WebhookTopic, get_webhook_delivery

from airflow_webhooks.sdk.delivery import in_callback_of
from webhooks_devel.dags import LABELED, Work

NAME = "github/my-org/web/pull_request/labeled/🚀 deploy-preview"


def test_a_name_and_its_parts_give_the_same_asset():
    topic = WebhookTopic(
        webhook="github",
        path="my-org/web",
        event="pull_request",
        action="labeled",
        detail="🚀 deploy-preview",
    )
    assert topic == WebhookTopic(NAME) == attrs.evolve(topic)
    assert (topic.name, topic.uri, topic.group) == (*[NAME.replace("🚀", "%F0%9F%9A%80")] * 2, "webhook")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({}, "either a whole name"),
        ({"webhook": "github"}, "either a whole name"),
        ({"name": NAME, "event": "push"}, "either a whole name"),
        ({"webhook": "github", "event": "issues", "detail": 7}, "takes strings"),
        ({"name": NAME, "uri": "s3://x"}, "cannot have a uri"),
        ({"name": "github/my-org/web/*"}, "No delivery offers"),
    ],
)
def test_a_mistake_is_refused(arguments, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        WebhookTopic(**arguments)


def test_a_topic_is_no_outlet():
    with DAG("d") as dag:
        Work(task_id="t", outlets=[LABELED])
    with pytest.raises(AirflowClusterPolicyError, match="only deliveries record events"):
        DagBag(collect_dags=False).bag_dag(dag)


def event(number, source_task_id=None):
    blank = [
        "webhook",
        "source_type",
        "event",
        "path",
        "attributes",
        "delivery_id",
        "correlation_key",
        "payload",
    ]
    extra = dict.fromkeys(blank) | {
        "from_webhook": True,
        "inbound_delivery_id": number,
        "payload_truncated": False,
    }
    return SimpleNamespace(extra=extra, source_task_id=source_task_id)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], None),
        ([SimpleNamespace(extra={"from_webhook": True}, source_task_id=None)], None),
        ([event(2), event(3), event(1)], 3),
        ([event(2), event(3, source_task_id="copies_an_extra")], 2),
    ],
)
def test_the_delivery_is_the_last_that_the_run_consumed(events, expected):
    with in_callback_of(SimpleNamespace(consumed_asset_events=events)):
        delivery = get_webhook_delivery()
    assert (delivery and delivery.inbound_delivery_id) == expected

"""Looking up a delivery that has too many combinations of values to try each."""

import json

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries import index
from airflow_webhooks.core.starts.subscribers import subscribers_taking
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel import senders
from webhooks_devel.components import write_dags
from webhooks_devel.dags import preview
from webhooks_devel.waits import Try

VALUES = list(range(100))


def wide(**fields):
    """A delivery with a million combinations of values."""
    webhook = senders.make_webhook("hmac_json", attribute_paths={name: name for name in "abc"})
    return senders.read(webhook, {"kind": "done", "job": {"id": 1}} | dict.fromkeys("abc", VALUES) | fields)


def filtering(dag_id, value):
    schedule = WebhookTopic("hmac_json/done", match=dict.fromkeys("abc", value))
    return preview(dag_id, schedule=schedule, cancel_on=None)


def test_a_delivery_with_many_values_finds_filters_conditions_and_waits(
    sync_dags, stage, trigger_run, settings, monkeypatch, statements
):
    settings(names="hmac_json")
    extra = senders.EXTRAS["hmac_json"] | {"attribute_paths": {name: name for name in "abc"}}
    connection = {"conn_type": "inbound_webhook", "password": "secret", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_HMAC_JSON", json.dumps(connection))
    met, missed = {"a": 1, "b": [2, 200], "c": 3}, {"a": 1, "b": 2, "c": 300}
    sync_dags(
        filtering("started", 7),
        filtering("not_started", 700),
        preview("cancelled", cancel_on=[WebhookMatch("hmac_json", match=met)]),
        preview("waiting", cancel_on=[WebhookMatch("hmac_json", match=missed)]),
    )
    run = trigger_run("waiting")
    run.state = "running"
    stage.put(run, {"deploy": "running", "e2e": "running"})
    tasks = [Try(ti.id) for ti in stage.task_instances(run)]
    stage.session.commit()
    for task, match in zip(tasks, (met, missed), strict=True):
        task.register(webhook="hmac_json", events=["done"], match=match).park()
    with statements() as sql:
        stage.send(wide())
    [record] = stage.rows(inbound_delivery)
    assert [event["dag_ids"] for event in record.actions["asset_events"]] == [["started"]]
    assert record.actions["cancel_requests"] == [{"dag_id": "cancelled"}]
    assert [task.state for task in tasks] == ["scheduled", "awaiting_input"]
    assert len(sql) < 100


def test_a_filter_that_is_edited_as_the_patterns_are_read_is_not_missed(sync_dags, session, monkeypatch):
    sync_dags(filtering("edited", 7))
    read_patterns, edits = index._read_patterns, [filtering("edited", 8)]

    def read_and_edit(*arguments):
        patterns = read_patterns(*arguments)
        if edits:
            write_dags(edits.pop())
        return patterns

    monkeypatch.setattr(index, "_read_patterns", read_and_edit)
    assert [one.dag_id for one in subscribers_taking("hmac_json", wide().description, session=session)] == [
        "edited"
    ]

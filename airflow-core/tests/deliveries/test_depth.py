"""The deepest payload that is taken fits wherever it is stored. MariaDB has the least room."""

import json

from airflow.models.asset import AssetEvent
from airflow.models.xcom import XComModel
from airflow.sdk.serde import serialize
from sqlalchemy import select

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.payloads import payload_of
from airflow_webhooks.core.sources.payloads import KEPT_DEPTH, MAX_DEPTH
from airflow_webhooks.sdk import WebhookDelivery
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.waits import Try


def nested(levels, inner=1):
    return {"in": nested(levels - 1, inner)} if levels else inner


SENT = {"deep": nested(MAX_DEPTH - 1)}
KEPT = nested(KEPT_DEPTH - 1, json.dumps(nested(MAX_DEPTH - KEPT_DEPTH)))


def through_xcom(value, run, session):
    task = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": "deploy"}
    XComModel.set("returned", serialize(value), **task, serialize=False, session=session)
    return session.scalar(select(XComModel.value))


def test_in_a_record_an_event_and_an_xcom(sync_dags, stage, scheduler, session):
    sync_dags(preview())
    assert stage.send(pull_request("labeled") | SENT).outcome == "accepted"
    scheduler.step()
    [record], [run], extra = (
        stage.rows(inbound_delivery),
        stage.runs(),
        session.scalar(select(AssetEvent.extra)),
    )
    assert payload_of(record)["deep"] == extra["payload"]["deep"] == KEPT

    delivery = WebhookDelivery(**{name: extra[name] for name in WebhookDelivery.__annotations__})
    assert through_xcom([delivery], run, session)[0]["__data__"]["payload"]["deep"] == KEPT


def test_in_a_resumed_task_and_its_xcom(make_wait, stage, session):
    run = make_wait()
    assert stage.send(pull_request("closed", 7) | SENT).outcome == "resumed_wait"
    event = Try(stage.task_instances(run, "deploy")[0].id).event
    assert through_xcom(event, run, session)["payload"]["deep"] == KEPT

"""A Dag whose file is renamed or moved misses no delivery, and one that stays gone stops collecting them."""

from datetime import timedelta

import pytest
from airflow.dag_processing.manager import DagFileProcessorManager
from airflow.models import DagModel
from airflow.models.asset import DagScheduleAssetReference
from airflow.sdk import Asset
from sqlalchemy import select

from airflow_webhooks.core.db.tables import dag_cancel_condition, inbound_event_queue
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.sdk import PerKey, WebhookTopic
from webhooks_devel.commands import airflow
from webhooks_devel.components import beside, write_dags
from webhooks_devel.dags import LABELED, preview
from webhooks_devel.github import pull_request

PREVIEWS = Asset("previews")
ROUTE = [{"topic": LABELED.name, "asset": PREVIEWS.name}]


@pytest.fixture
def store(session):
    def store(file, bundle="dags-folder", dag_id="preview", **arguments):
        dag = preview(dag_id, **arguments)
        dag.relative_fileloc = file
        with beside(session):
            write_dags(dag, bundle=bundle)

    return store


@pytest.fixture
def remove_files(session):
    """Does what the Dag processor does when it finds the bundle empty, some days after it last parsed it."""

    def remove(days=0):
        for dag in session.scalars(select(DagModel)):
            dag.last_parsed_time -= timedelta(days=days)
        with beside(session):
            for _ in range(2):  # The first marks the Dags as stale, and the second drops their references.
                DagFileProcessorManager(max_runs=1).deactivate_deleted_dags("dags-folder", set())

    return remove


@pytest.fixture
def label(stage):
    return lambda number: stage.send(pull_request("labeled", number, label="preview"), asset_routes=ROUTE)


def reasons(receipt, session):
    found = explain_stored(receipt.inbound_delivery_id, session=session)
    return [finding.reason for finding in found if finding.kind == "start"]


@pytest.mark.parametrize(
    ("bundle", "arguments"),
    [
        ("dags-folder", {}),
        ("another", {}),
        ("dags-folder", {"schedule": WebhookTopic(LABELED.name, match={"number": [1, 2, 3, 4]})}),
        ("dags-folder", {"schedule": PREVIEWS}),
        ("dags-folder", {"webhook_runs": PerKey()}),
    ],
    ids=["renamed", "moved", "filtered", "routed", "per key"],
)
def test_deliveries_run_once_the_new_file_is_parsed(
    bundle, arguments, store, remove_files, label, stage, scheduler
):
    store("old.py", **arguments)
    label(1)
    remove_files()
    assert [label(number).outcome for number in (2, 3, 4)] == ["accepted"] * 3
    assert stage.send(pull_request("closed", 3)).outcome == "cancel_requested"
    scheduler.step(timers=True)
    assert stage.runs() == []
    store("new.py", bundle, **arguments)
    scheduler.step(3)
    running = [run for run in stage.runs() if run.state == "running"]
    assert sorted(run.consumed_asset_events[0].extra["attributes"]["number"] for run in running) == [*"124"]


def test_explain_and_check_say_what_the_deliveries_wait_for(store, remove_files, label, session):
    store("old.py")
    remove_files()
    assert [one for one in check_installation(session=session) if one.dag_id] == []
    assert reasons(label(1), session) == ["dag_stale"]
    [result] = [one for one in check_installation(session=session) if one.dag_id]
    assert (result.level, result.dag_id) == ("warning", "preview")
    assert result.message.startswith("Deliveries that wait for it: 1. The Dag is stale")


@pytest.mark.parametrize(
    "command",
    [("webhooks", "clean"), ("db", "clean", "-y", "--tables=log", "--clean-before-timestamp=2020-01-01")],
    ids=["webhooks clean", "db clean"],
)
def test_a_dag_that_stays_gone_collects_nothing_after_the_retention(
    command, store, remove_files, label, stage, session
):
    def clean():
        with beside(session):
            assert airflow(*command).failure == ""

    store("old.py")
    remove_files(days=6)
    waiting = label(1)
    clean()
    assert len(stage.rows(inbound_event_queue)) == len(stage.rows(dag_cancel_condition)) == 1
    remove_files(days=2)
    assert label(2).outcome == "early"
    clean()
    assert (stage.rows(inbound_event_queue), reasons(waiting, session)) == ([], ["topic_dropped"])
    assert stage.send(pull_request("closed", 1)).outcome == "early"
    store("old.py")
    assert (label(3).outcome, stage.send(pull_request("closed", 3)).outcome) == (
        "accepted",
        "cancel_requested",
    )


def test_a_gone_dags_active_run_can_still_be_cancelled(
    store, remove_files, label, stage, scheduler, webhooks
):
    store("old.py")
    label(1)
    scheduler.step()
    remove_files(days=8)
    webhooks("clean")
    stage.send(pull_request("closed", 1))
    scheduler.step()
    assert stage.run_states() == ["failed"]


def test_a_dag_that_takes_no_deliveries_loses_its_references_at_once(store, remove_files, session):
    store("ours.py")
    store("other.py", dag_id="other", schedule=Asset("orders"), cancel_on=None)
    remove_files()
    assert session.scalars(select(DagScheduleAssetReference.dag_id)).all() == ["preview"]

"""Registering through the real Execution API, with a task's own token."""

import dataclasses
import uuid

import pytest
from airflow._shared.timezones import timezone
from fastapi import FastAPI
from fastapi.testclient import TestClient

from airflow_webhooks.core.db import transactions
from airflow_webhooks.core.db.tables import inbound_wait
from airflow_webhooks.sdk.messages import RegisterWebhookWait
from airflow_webhooks.sdk.waits.forwarding import forward
from airflow_webhooks.shared import seams
from webhooks_devel.waits import wait_request


@pytest.fixture
def ask(supervisor_of):
    """Has a supervisor forward a task's request, and returns the answer."""

    def ask(task, *, as_task=None, api=None, **fields):
        request = dataclasses.asdict(wait_request(match={"number": ["7"]})) | fields
        message = RegisterWebhookWait(**request | {"token": str(request["token"])})
        return forward(supervisor_of(task, as_task=as_task, api=api), message)

    return ask


def test_a_request_that_is_sent_twice_is_one_wait(ask, gate, stage):
    token = uuid.uuid4()
    assert ask(gate, token=token) == ask(gate, token=token)
    [row] = stage.rows(inbound_wait)
    assert (row.state, row.task_id, (row.deadline - row.created_at).total_seconds()) == (
        "registered",
        "a",
        3600,
    )


def test_the_default_timeout_applies(ask, gate, stage, settings):
    settings(default_wait_timeout=90)
    ask(gate, timeout=None)
    [row] = stage.rows(inbound_wait)
    assert (row.deadline - row.created_at).total_seconds() == 90


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"webhook": "gitub"}, "'gitub' is not served. Did you mean 'github'?"),
        ({"webhook": "unconnected"}, "has no connection webhook_unconnected"),
        ({"match": {"acton": ["closed"]}}, "no attribute 'acton'. Did you mean 'action'?"),
        ({"match": {"action": []}}, "match['action'] is empty"),
        ({"timeout": None}, "no timeout. Pass timeout=, or set [webhooks] default_wait_timeout"),
        ({"timeout": 366 * 24 * 3600}, "at most 365 days"),
    ],
)
def test_a_wait_that_cannot_work_is_refused_with_the_cause(fields, cause, ask, gate, stage):
    assert cause in ask(gate, **fields)["refusal"]
    assert stage.rows(inbound_wait) == []


def test_a_teams_dag_is_refused(ask, gate, give_to_team, session):
    give_to_team()
    session.commit()
    assert "the webhook 'github' is not open to the team 'web'" in ask(gate)["refusal"]


@pytest.mark.parametrize(
    "stop", [lambda t: t.retry(), lambda t: t.report("failed", end_date=timezone.utcnow())]
)
def test_a_task_that_is_no_longer_running_is_refused(stop, ask, gate):
    stop(gate)
    assert "no longer running" in ask(gate)["refusal"]


def test_an_api_server_without_this_package_is_named(ask, gate):
    with TestClient(FastAPI()) as stock:
        assert "the API server does not have airflow-webhooks" in ask(gate, api=stock)["refusal"]


def test_a_missing_migration_is_named(ask, gate, monkeypatch):
    monkeypatch.setattr(transactions, "is_migrated", lambda session: False)
    assert "Run `airflow db migrate`" in ask(gate)["refusal"]


def test_a_task_cannot_register_a_wait_for_another(ask, start, stage):
    a, b = start()
    assert "answered 403" in ask(b, as_task=a)["refusal"]
    assert stage.rows(inbound_wait) == []


def test_a_misfit_in_a_module_that_this_process_has_not_imported_is_named(ask, gate, monkeypatch):
    monkeypatch.setattr(seams, "_seams", seams.declared())
    seams.extend("another_components_module:Runner", feature="waiting for a webhook", reason="")(print)
    assert "could not attach to another_components_module:Runner" in ask(gate)["refusal"]

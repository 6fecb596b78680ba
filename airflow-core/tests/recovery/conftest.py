import contextlib
import json
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import update
from starlette.applications import Starlette

from airflow_webhooks.core.db.tables import webhook_missed_delivery, webhook_recovery
from airflow_webhooks.core.ingress.endpoint import Endpoint
from airflow_webhooks.core.recovery import asking
from airflow_webhooks.core.recovery.senders import GitHubApi
from airflow_webhooks.core.recovery.state import read_recovery
from webhooks_devel import github
from webhooks_devel.code_hosts import GitHubHost, GitLabHost
from webhooks_devel.components import beside


@pytest.fixture
def connect(settings, monkeypatch):
    settings(names="github,gitlab", connection_cache_ttl=0)

    def connect(name, **extras):
        connection = {"conn_type": "inbound_webhook", "password": github.SECRET, "extra": extras}
        monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{name.upper()}", json.dumps(connection))

    return connect


@pytest.fixture
def make_host(session, connect, monkeypatch):
    """A stand-in that delivers to the real endpoint, and the connection that recovers from it."""
    monkeypatch.setattr(GitHubApi, "pace", (1, 0))
    monkeypatch.setattr(asking, "_LOOK_SECONDS", 0.02)
    monkeypatch.setattr(asking, "_LIST_SECONDS", 0.05)
    monkeypatch.setattr(asking, "ANSWER_SECONDS", 120)
    monkeypatch.setattr(asking, "TURN_SECONDS", 120)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(TestClient(Endpoint(Starlette())))

        def make(name, *path):
            def post(body, headers):
                return client.post(f"/webhooks/{name}", content=body, headers=headers).status_code

            host = stack.enter_context({"github": GitHubHost, "gitlab": GitLabHost}[name](post, *path))
            connect(name, **host.extras)
            return host

        yield make


@pytest.fixture
def hub(make_host):
    return make_host("github")


@pytest.fixture
def lab(make_host):
    return make_host("gitlab")


@pytest.fixture
def job(session):
    """One run of the schedulers' job."""

    def run():
        with beside(session):
            return asking.recover_all(lambda: None)

    return run


@pytest.fixture
def state(session):
    def read(name="github"):
        session.rollback()
        return read_recovery(name, session=session).hooks[0]

    return read


@pytest.fixture
def let_time_pass(session, stage):
    """As far as waiting between two requests goes."""

    def let_pass(**span):
        missed = webhook_missed_delivery.c
        for row in stage.rows(webhook_missed_delivery):
            if row.asked_at:
                earlier = update(webhook_missed_delivery).values(asked_at=row.asked_at - timedelta(**span))
                session.execute(earlier.where(missed.delivery_id == row.delivery_id))
        session.execute(update(webhook_recovery).values(paused_until=None))
        session.commit()

    return let_pass

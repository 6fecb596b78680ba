"""Webhooks come and go while the endpoint runs, and what it refuses is counted."""

import asyncio
import json
from datetime import timedelta

import httpx
import pytest
from airflow._shared.timezones import timezone
from airflow.models import Connection
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from starlette.responses import PlainTextResponse

from airflow_webhooks.core.connections import cache
from airflow_webhooks.core.connections.refusals import KEPT, Bucket, Cause, Tally, add_refusals, hour_of
from airflow_webhooks.core.db.tables import inbound_refusal
from airflow_webhooks.core.diagnostics.refusals import label_of, recent_refusals
from airflow_webhooks.core.ingress import refusals
from airflow_webhooks.core.ingress.endpoint import Endpoint
from webhooks_devel import github
from webhooks_devel.statements import observe


class Server:
    def __init__(self):
        self._endpoint = Endpoint(PlainTextResponse("Airflow"))
        self.client = httpx.AsyncClient(
            transport=httpx.ASGITransport(self._endpoint), base_url="http://a.test"
        )

    async def post(self, name="github", payload=None, secret=github.SECRET):
        body, headers = github.sign(payload or github.pull_request(), "pull_request", secret=secret)
        return (await self.client.post(f"/webhooks/{name}", content=body, headers=headers)).status_code

    async def write_refusals(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(refusals, "WRITE_INTERVAL_SECONDS", 0)
            self._endpoint._refusals._writer.cancel()
            await self._endpoint._refusals._write()


@pytest.fixture
def webhooks(webhooks, monkeypatch):
    monkeypatch.setattr(cache, "SWITCH_SECONDS", 0)
    monkeypatch.setattr(cache, "SLOW_BACKEND_SECONDS", 60)
    monkeypatch.setattr(refusals, "WRITE_INTERVAL_SECONDS", 3600)
    monkeypatch.setenv(
        "AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps({"conn_type": "inbound_webhook", "password": github.SECRET})
    )
    return webhooks


def outage(moment, statement, _):
    if moment == "before":
        raise OperationalError(statement, None, ConnectionError("down"))


def counts(session):
    session.rollback()
    return {(row.webhook, row.cause): row.requests for row in session.execute(select(inbound_refusal))}


async def test_add_disable_and_enable_reach_a_running_server(webhooks, settings):
    settings(names="")
    server = Server()
    assert await server.post("ci") == 404
    secret = webhooks("add", "ci", "--source-type", "github", "-o", "json").json()["secret"]
    assert await server.post("ci", secret=secret) == 202
    assert webhooks("disable", "ci").failure == ""
    assert await server.post("ci", secret=secret) == 404
    assert webhooks("enable", "ci").failure == ""
    assert await server.post("ci", secret=secret) == 202


async def test_disable_overrules_the_setting(webhooks):
    server = Server()
    webhooks("disable", "github")
    assert await server.post() == 404
    assert "warning  The webhook 'github' is disabled" in webhooks("check").out
    assert "is disabled" in webhooks("explain", "github", "--event", "ping", "--data", "{}").failure


async def test_a_connection_alone_opens_nothing(webhooks, session):
    extra = '{"source_type": "github"}'
    session.add(Connection("webhook_ci", "inbound_webhook", password=github.SECRET, extra=extra))
    session.commit()
    server = Server()
    assert await server.post("ci") == 404
    assert "Run `airflow webhooks enable ci`" in webhooks("check").out
    webhooks("enable", "ci")
    assert await server.post("ci") == 202


def test_a_mistyped_name_switches_nothing(webhooks):
    for command in ("enable", "disable"):
        assert "Did you mean 'github'?" in webhooks(command, "githb").failure
        assert "lower-case" in webhooks(command, "GitHub").failure
    assert "githb" not in webhooks("check").out


def test_a_disabled_webhook_without_a_connection_is_gone(webhooks, session):
    webhooks("add", "gitlab")
    webhooks("disable", "gitlab")
    assert "Webhook gitlab" in webhooks("check").out
    session.delete(session.scalars(select(Connection)).one())
    assert "gitlab" not in webhooks("check").out


async def test_in_an_outage_the_last_switches_hold_and_without_any_senders_are_asked_to_retry(webhooks):
    webhooks("disable", "github")
    old, new = Server(), Server()
    await old.post()
    with observe(outage):
        assert [await old.post(), await new.post(), await new.post("added")] == [404, 503, 503]
    assert await new.post() == 404


async def test_refusals_are_counted_by_cause_across_servers_and_unknown_names_share_a_row(webhooks, session):
    for server in (Server(), Server()):
        for n in range(3):
            await server.post(secret="wrong")
            await server.post(f"nobody-{n}")
        await server.post(payload=b"{")
        await server.client.get("/webhooks/github")
        await server.write_refusals()
    totals = {one.cause: one.last_day for one in recent_refusals("github", session=session)}
    assert list(totals.items()) == [("wrong_method", 2), ("malformed", 2), ("not_verified", 6)]
    assert {key for key in counts(session) if key[0] != "github"} == {("other", "unknown_name")}


async def test_check_shows_a_wrong_secret_until_a_delivery_is_accepted(webhooks, scheduler):
    server = Server()
    await server.post(secret="wrong")
    await server.write_refusals()
    checked = webhooks("check")
    assert checked.failure == ""
    assert "warning  The latest requests were refused. No delivery is on record." in checked.out
    assert "warning  Not verified: refused 1 in the last day and 1 in the last week" in checked.out
    await server.post()
    out = webhooks("check").out
    assert ("were refused" in out, "The last delivery was accepted at" in out) == (False, True)


async def test_what_an_outage_refused_is_written_after_it(webhooks, session, monkeypatch):
    server, store, tries = Server(), refusals._store, []

    def store_on_second_try(tallies):
        tries.append(tallies)
        with observe(outage if len(tries) == 1 else lambda *_: None):
            store(tallies)

    await server.post()
    with observe(outage):
        assert await server.post() == 503
    monkeypatch.setattr(refusals, "_store", store_on_second_try)
    await server.write_refusals()
    assert (len(tries), counts(session)) == (2, {("github", "database"): 1})


async def test_the_counts_are_written_with_no_further_request(webhooks, session, monkeypatch):
    monkeypatch.setattr(refusals, "WRITE_INTERVAL_SECONDS", 0)
    before = asyncio.all_tasks()
    await Server().post(secret="wrong")
    await asyncio.gather(*asyncio.all_tasks() - before)
    assert counts(session) == {("github", "not_verified"): 1}


def test_counts_age(session):
    now = timezone.utcnow()
    times = [now, now - timedelta(days=2), now - timedelta(days=7, hours=2), now - KEPT - timedelta(hours=1)]
    add_refusals({Bucket("a", hour_of(at), Cause.FAULT): Tally(5, at) for at in times}, session=session)
    add_refusals({Bucket("a", hour_of(now), Cause.FAULT): Tally(1, hour_of(now))}, session=session)
    [found] = recent_refusals("a", session=session)
    assert (found.last_day, found.last_week, found.last_at) == (6, 11, now)
    assert len(session.execute(select(inbound_refusal)).all()) == 3
    assert all(map(label_of, Cause))

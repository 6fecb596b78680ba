"""Several events in a request, handshakes and tokens in the URL, through the endpoint on a real database."""

import itertools
import json
from datetime import UTC, datetime
from urllib.parse import parse_qsl

import httpx
import pytest
from airflow.models.asset import AssetEvent
from sqlalchemy import func, select
from sqlalchemy.exc import DataError
from starlette.responses import PlainTextResponse
from structlog.testing import capture_logs

from airflow_webhooks.core import dispatch
from airflow_webhooks.core.db import transactions
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.ingress.endpoint import Endpoint
from airflow_webhooks.core.sources.payloads import MAX_EVENTS
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.clouds import SNS, Clouds, signed_by_amazon
from webhooks_devel.dags import preview
from webhooks_devel.environment import ROOT
from webhooks_devel.github import pull_request, push
from webhooks_devel.races import after, before, before_commit
from webhooks_devel.senders import (
    EXTRAS,
    TOPIC_ARN,
    TYPICAL,
    alert,
    read,
    read_all,
    s3_record,
    sns_message,
    storage_message,
)
from webhooks_devel.stage import github_delivery

TOKEN = "hidden-token"
JOBS = {"source_type": "token_header", "event_name": "done", "delivery_id_field": "id"}


@pytest.fixture
def serve(session, settings, monkeypatch):
    def serve(name, options=None, **extra):
        connection = {
            "conn_type": "inbound_webhook",
            "password": TOKEN,
            "extra": EXTRAS.get(name, {}) | extra,
        }
        monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{name.upper()}", json.dumps(connection))
        settings(names=name, **(options or {}))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(Endpoint(PlainTextResponse(""))))

        def send(body=None, method="POST", query="", headers=None):
            headers = {"Authorization": f"Bearer {TOKEN}"} if headers is None else headers
            return client.request(
                method, f"http://airflow.test/webhooks/{name}{query}", json=body, headers=headers
            )

        return send

    return serve


def count(session, model=inbound_delivery):
    session.rollback()
    return session.scalar(select(func.count()).select_from(model))


def outcomes(answer):
    return answer.status_code, [entry["outcome"] for entry in answer.json()["deliveries"]]


async def test_each_event_has_its_own_repeats(serve, sync_dags, session):
    send = serve("alertmanager")
    sync_dags(preview(schedule=WebhookTopic("alertmanager/*/firing"), cancel_on=None))
    assert outcomes(await send({"alerts": [alert("a"), alert("a")]})) == (202, ["accepted", "duplicate"])
    group = {"alerts": [alert("b"), alert("a")]}
    assert outcomes(await send(group)) == (202, ["accepted", "duplicate"])
    assert outcomes(await send(group)) == (200, ["duplicate", "duplicate"])
    assert outcomes(await send({"alerts": [alert("a", startsAt="2026-03-05T00:00:00Z")]})) == (
        202,
        ["accepted"],
    )
    assert (count(session), count(session, AssetEvent)) == (3, 3)


async def test_all_events_are_committed_or_none(serve, session, monkeypatch):
    send, insert = serve("jobs", **JOBS), dispatch.record_events

    def fail_on_the_last(delivery, *arguments, **options):
        if delivery.description.delivery_id == "last":
            raise DataError("INSERT", None, ValueError("no room"))
        return insert(delivery, *arguments, **options)

    monkeypatch.setattr(dispatch, "record_events", fail_on_the_last)
    for events, status, said in [
        ([{"id": 1}, {"id": "last"}], 503, "not recorded"),
        ([{"id": 1}, {"id": "x" * 256}], 400, "event 2"),
        ([{"id": 1}, 2], 400, "not an object"),
        ([{}] * (MAX_EVENTS + 1), 413, "5,000"),
        ([], 200, "deliveries"),
    ]:
        answer = await send(events)
        assert (answer.status_code, said in answer.text) == (status, True)
    assert count(session) == 0


async def test_a_configured_source_has_the_shared_pieces(serve, session):
    send = serve("jobs", **JOBS, batch_field="events", challenge_field="data.challenge", success_status="204")
    assert (await send({"data": {"challenge": "c"}})).json() == {"challenge": "c"}
    answer = await send({"events": [{"id": 1}, {"id": 2}]}, query=f"?token={TOKEN}", headers={})
    assert (answer.status_code, answer.content, count(session)) == (204, b"", 2)
    assert (await send({"id": 3})).status_code == 400


async def test_a_token_in_the_url_is_left_nowhere(serve, session):
    serve("airbyte")
    endpoint, statuses = Endpoint(PlainTextResponse("")), []

    async def receive():
        return {"type": "http.request", "body": json.dumps(TYPICAL["airbyte"].payload).encode()}

    async def send(message):
        statuses.append(message.get("status"))

    with capture_logs() as logs:
        for name, token in (("airbyte", TOKEN), ("airbyte", f"{TOKEN}2"), ("typo", TOKEN)):
            scope = {"type": "http", "method": "POST", "path": f"/webhooks/{name}", "headers": []}
            await endpoint(scope := scope | {"query_string": f"token={token}".encode()}, receive, send)
            assert TOKEN not in str(scope)
    assert statuses[::2] == [202, 401, 404]
    assert TOKEN not in f"{logs}{session.execute(select(inbound_delivery)).all()}"


async def test_event_grids_handshakes(serve, session):
    send = serve("event_grid")
    event = {"eventType": "Microsoft.EventGrid.SubscriptionValidationEvent", "data": {"validationCode": "c"}}
    answer = await send([event], query=f"?token={TOKEN}", headers={})
    assert (answer.status_code, answer.json()) == (200, {"validationResponse": "c"})
    assert (await send([event], headers={})).status_code == 401
    asking = {"WebHook-Request-Origin": "eventgrid.azure.net"}
    consent = (await send(method="OPTIONS", headers=asking)).headers
    assert (consent["WebHook-Allowed-Origin"], consent["WebHook-Allowed-Rate"]) == (
        "eventgrid.azure.net",
        "*",
    )
    assert (await send(method="OPTIONS")).status_code == 405
    assert (await serve("github")(method="OPTIONS", headers=asking)).status_code == 405
    assert count(session) == 0


async def test_only_a_test_passes_unsigned(serve, session):
    send, ping = serve("bitbucket_server"), {"X-Event-Key": "diagnostics:ping"}
    assert (await send(TYPICAL["bitbucket_server"].payload, headers=ping)).status_code == 200
    assert (await send({"test": True}, headers=ping | {"X-Hub-Signature": "sha256=0"})).status_code == 401
    send = serve("fivetran")
    assert (await send({"connector_id": "_connector_1"})).status_code == 200
    assert (await send(TYPICAL["fivetran"].payload)).status_code == 401
    assert count(session) == 0


async def test_senders_get_the_statuses_that_they_need(serve):
    send = serve("alertmanager", {"rate_limit_per_minute": 1})
    assert [(await send({"alerts": []})).status_code for _ in "12"] == [200, 503]
    headers = {"Content-Type": "application/cloudevents+avro"}
    assert (
        await serve("cloudevents")({}, query=f"?access_token={TOKEN}", headers=headers)
    ).status_code == 415


async def test_sns_confirms_only_its_own_topic_at_its_own_host(serve, session, monkeypatch):
    clouds, send = Clouds(monkeypatch), serve("sns")
    asking = sns_message(
        "Confirm", Type="SubscriptionConfirmation", Token="t&1", SubscribeURL="https://a.test/"
    )
    assert (await send(signed_by_amazon(asking | {"TopicArn": f"{TOPIC_ARN}2"}))).status_code == 401
    assert (await send(signed_by_amazon(asking | {"Type": "UnsubscribeConfirmation"}))).status_code == 200
    assert (await send(signed_by_amazon(asking))).status_code == 200
    [(origin, query)] = (url.split("?") for url in clouds.fetched[1:])
    assert (origin, dict(parse_qsl(query))) == (
        SNS,
        {"Action": "ConfirmSubscription", "TopicArn": TOPIC_ARN, "Token": "t&1"},
    )
    clouds.is_down = True
    assert (await send(signed_by_amazon(asking))).status_code == 503
    assert (await send(signed_by_amazon(TYPICAL["sns"].payload))).status_code == 202
    assert count(session) == 1


def test_sequencers_give_the_order_whatever_the_times_and_arrival(stage):
    now = datetime.now(UTC)
    for number, arrival in enumerate(itertools.permutations(["9", "0A", "B0", "100"])):
        # The clocks agree, or say the opposite.
        times = {one: now.replace(microsecond=999 - int(one, 16) * (number % 2)) for one in arrival}
        records = [s3_record(str(number), sequencer=one, time=times[one].isoformat()) for one in arrival]
        dispatch.process_deliveries(read_all("s3", {"Records": records}))
    rows = sorted(
        stage.rows(inbound_delivery),
        key=lambda row: (row.correlation_key, row.happened_at, row.tiebreak_at, row.id),
    )
    assert [row.description["sequence"] for row in rows] == ["9", "a", "b0", "100"] * 24


def test_an_overwrite_cancels_the_old_files_run_and_not_the_new_ones(serve, stage, sync_dags, scheduler):
    serve("pubsub")
    deleted = WebhookMatch("pubsub", events=["OBJECT_DELETE"])
    sync_dags(preview(schedule=WebhookTopic("pubsub/lake/*/OBJECT_FINALIZE"), cancel_on=[deleted]))
    for event, generation in (("OBJECT_FINALIZE", 1), ("OBJECT_FINALIZE", 2), ("OBJECT_DELETE", 1)):
        stage.send(read("pubsub", storage_message(event, generation)))
        scheduler.step()
    assert stage.run_states() == ["failed", "running"]


def test_the_how_to_loads_files_in_batches(serve, stage, sync_dags, scheduler):
    serve("sns")
    page, names = (ROOT / "docs" / "how-to" / "load-files-in-batches.md").read_text(), {}
    exec(page.partition("```python\n")[2].partition("```")[0].replace("=100", "=3"), names)
    sync_dags(names["load"]())
    files = ["in/a.csv", "in/a.tmp", "out/a.csv", "in/2026/b.csv", "in/c.csv", "in/d.csv"]
    dispatch.process_deliveries(read_all("sns", sns_message({"Records": list(map(s3_record, files))})))
    scheduler.step()
    [run] = stage.runs()
    loaded = sorted(event.extra["attributes"]["object"] for event in run.consumed_asset_events)
    assert loaded == ["in/2026/b.csv", "in/a.csv", "in/c.csv"]


def test_requests_with_the_same_events_in_opposite_orders_take_turns(race, stage, sync_dags):
    sync_dags(preview(schedule=WebhookTopic("alertmanager/*/firing"), cancel_on=None))
    group = read_all("alertmanager", {"alerts": [alert("a"), alert("b")]})
    first = race.hold(lambda _: dispatch.process_deliveries(group), before("INSERT INTO inbound_delivery"))
    second = race.start(lambda _: dispatch.process_deliveries(group[::-1])).wait_blocked()
    assert [one.outcome for one in first.result() + second.result()] == ["accepted"] * 2 + ["duplicate"] * 2


def test_a_request_locks_all_its_waits_before_it_records_an_event(
    race, stage, make_wait, trigger_run, scheduler
):
    make_wait(match={"number": 1})
    run = trigger_run("waiter")
    scheduler.step()
    make_wait(run, match={"number": 2})
    events = [github_delivery(pull_request("closed", number)) for number in (1, 2)]
    first = race.hold(lambda _: dispatch.process_deliveries(events), before("INSERT INTO inbound_delivery"))
    other = github_delivery(pull_request("edited", 2))
    second = race.start(lambda _: dispatch.process_delivery(other)).wait_blocked()
    assert [one.outcome for one in first.result()] == ["resumed_wait"] * 2
    assert second.result().outcome == "early"


def test_a_push_and_a_request_with_several_do_not_deadlock_over_a_wait(race, make_wait, monkeypatch):
    make_wait(match={"branch": "main"})
    monkeypatch.setattr(transactions, "TRIES", 1)  # A second try would hide it.
    alone, *several = (
        github_delivery(push(branch, sha=letter * 40))
        for branch, letter in (("main", "a"), ("main", "b"), ("next", "c"))
    )
    first = race.hold(lambda _: dispatch.process_delivery(alone), after("FOR UPDATE OF task_instance"))
    second = race.start(lambda _: dispatch.process_deliveries(several)).wait_blocked()
    assert first.result().outcome == "resumed_wait"
    assert [one.outcome for one in second.result()] == ["early"] * 2


def test_a_request_holds_up_no_other_webhook(race):
    group = read_all("s3", {"Records": [s3_record(str(number)) for number in range(3)]})
    first = race.hold(
        lambda _: dispatch.process_deliveries(group), before_commit("INSERT INTO inbound_delivery")
    )
    same_key = read("sns", sns_message({"Records": [s3_record("1")]}))
    assert not race.start(lambda _: dispatch.process_delivery(same_key)).wait_blocked_or_done()
    assert len(first.result()) == 3

"""A wait's own URL, through the endpoint in the test process."""

import asyncio
import json
from datetime import timedelta

import httpx
import pytest
import time_machine
from airflow._shared.timezones import timezone
from starlette.responses import PlainTextResponse
from structlog.testing import capture_logs

from airflow_webhooks.core.connections import switches
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_match_entry, inbound_wait
from airflow_webhooks.core.deliveries.payloads import payload_of
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.ingress import refusals
from airflow_webhooks.core.ingress.endpoint import Endpoint
from airflow_webhooks.core.sources.calls import parse_call
from airflow_webhooks.core.sources.request import MalformedError
from airflow_webhooks.core.steering.person import Person, SteeringError
from airflow_webhooks.core.steering.replaying import replay_for_all
from airflow_webhooks.core.waits.callbacks import take_call
from airflow_webhooks.core.waits.registering import WaitRefusedError
from airflow_webhooks.core.waits.resuming import set_on_cancel
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.sdk import WebhookMatch
from webhooks_devel.github import pull_request
from webhooks_devel.races import before_commit

DONE = {"$.status": ["succeeded", "failed"]}
FORM = "application/x-www-form-urlencoded"


@pytest.fixture
def serve(settings, monkeypatch):
    """No webhook is served."""
    monkeypatch.setattr(refusals, "WRITE_INTERVAL_SECONDS", 3600)

    def serve(**options):
        settings(names="", **{"public_url": "https://hooks.test"} | options)
        app = Endpoint(PlainTextResponse("Airflow"))

        def call(url, method="POST", **request):
            async def send():
                client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://hooks.test")
                return await client.request(method, url, **request)

            return asyncio.run(send())

        call.app = app
        return call

    return serve


@pytest.fixture
def call(serve):
    return serve()


def records(stage):
    stage.session.rollback()
    return stage.rows(inbound_delivery)


def payload(row):
    return payload_of(row)


@pytest.mark.parametrize(
    ("body", "content_type", "read"),
    [
        (b"", "", None),
        (b'{"a": [1, "\\u0000"]}', FORM, {"a": [1, "\ufffd"]}),
        (b"[1]", "text/plain", [1]),
        (b"12", "application/json", 12),
        (b"12", "text/plain", "12"),
        (b'{"cut', "text/plain", '{"cut'),
        (b"payload=x&a=1&a=%C3%A9", f"{FORM}; charset=utf-8", {"payload": "x", "a": ["1", "é"]}),
        (b"all done", FORM, "all done"),
        (b"\xff\x00", "audio/wav", {"data_base64": "/wA="}),
        (
            b'--b\r\nContent-Disposition: form-data; name="status"\r\n\r\nd\xc3\xa9j\xc3\xa0\r\n'
            b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n\xff\r\n--b--\r\n',
            "multipart/form-data; boundary=b",
            {"status": "déjà", "file": "/w=="},
        ),
    ],
)
def test_any_body_is_read(body, content_type, read):
    assert parse_call(body, content_type) == read


def test_a_multipart_form_is_whole_and_of_bounded_length():
    def form(fields):
        request = httpx.Request(
            "POST", "http://hooks.test", data={"é": ["1"] * (fields - 1)}, files={"f": b""}
        )
        return request.read(), request.headers["Content-Type"]

    body, content_type = form(1000)
    assert parse_call(body, content_type) == {"é": ["1"] * 999, "f": ""}
    for broken in (form(1001), (body[:-20], content_type), (body, "multipart/form-data")):
        with pytest.raises(MalformedError, match="multipart form"):
            parse_call(*broken)


def test_a_call_resumes_its_own_wait_alone_and_once(call, start, stage):
    mine, other = (task.register_callback().park() for task in start())
    assert call(mine.url, "PUT").json() == {"delivery_id": None, "outcome": "resumed_wait"}
    assert (mine.states, other.states) == (("scheduled", "resumed"), ("awaiting_input", "registered"))
    again = call(f"{mine.url}&attempt=2", json={"a": 1})
    assert (again.status_code, again.json()["outcome"]) == (200, "duplicate")
    assert (mine.event["webhook"], mine.event["event"], mine.event["payload"]) == (
        "_callback",
        "callback",
        None,
    )
    assert [(row.outcome, row.copies) for row in records(stage)] == [("resumed_wait", 2)]
    assert stage.rows(inbound_match_entry) == []


def test_broken_json_is_refused_with_its_cause_and_text_can_be_matched(call, gate):
    gate.register_callback({"$": "done"}).park()
    for body, cause in ((b'{"cut', "not valid JSON"), (b"[" * 50 + b"]" * 50, "levels deep")):
        answer = call(gate.url, content=body, headers={"Content-Type": "application/json"})
        assert (answer.status_code, cause in answer.text) == (400, True)
    assert [call(gate.url, content=text).json()["outcome"] for text in ("busy", "done")] == [
        "no_subscribers",
        "resumed_wait",
    ]


def test_a_call_before_the_task_parks_is_held(call, gate):
    gate.register_callback(DONE)
    assert call(gate.url, data={"status": "failed"}).status_code == 202
    assert gate.states == ("running", "received")
    assert call(gate.url, json={"status": "succeeded"}).status_code == 200
    assert (gate.park().state, gate.event["payload"]) == ("scheduled", {"status": "failed"})


def test_the_token_is_stored_and_logged_nowhere(call, gate, stage):
    token = gate.register_callback(DONE).park().url.partition("=")[2]
    with capture_logs() as logs:
        call(gate.url, "GET")
        for status in ("starting", "succeeded"):
            call(gate.url, json={"status": status, "webhook": gate.url})
    assert [payload(row)["webhook"] for row in records(stage)] == ["/webhooks/_callback?token=***"] * 2
    assert token not in repr([logs, records(stage), stage.rows(inbound_wait)])


def test_calls_that_miss_share_one_bounded_record_which_says_why(call, gate, stage):
    def explained():
        [finding] = explain_stored(records(stage)[-1].id, session=stage.session)
        assert finding.task_id == "a"
        return finding.reason, finding.message

    gate.register_callback(DONE).park()
    assert call(gate.url).status_code == 202
    assert explained() == (
        "call_differs",
        "The call missed the wait's match. Its body was empty. The task goes on waiting.",
    )
    call(gate.url, json={"status": "processing", "logs": "x" * 100_000, "y" * 100_000: 1})
    assert len(json.dumps(payload(*records(stage)))) < 3000
    assert "does not meet" in call(gate.url, json={"status": "Succeeded"}).json()["detail"]
    assert "Of 3 calls" in explained()[1]
    assert "the delivery has 'Succeeded'. Letter case counts." in explained()[1]
    assert gate.states == ("awaiting_input", "registered")
    with pytest.raises(SteeringError, match="cannot be replayed"):
        replay_for_all(records(stage)[0].id, person=Person("ana"))
    call(gate.url, json={"status": "succeeded"})
    assert explained()[0] == "resumed"
    assert [row.outcome for row in records(stage)] == ["no_subscribers", "resumed_wait"]


def test_links_that_are_followed_resume_nothing(call, gate):
    gate.register_callback().park()
    for method in ("GET", "HEAD", "OPTIONS"):
        answer = call(gate.url, method)
        assert (answer.status_code, answer.headers["allow"]) == (405, "POST, PUT")
    assert gate.state == "awaiting_input"


def test_an_unknown_token_costs_one_read_and_no_body_and_is_counted(call, gate, statements):
    async def body():
        raise AssertionError("The body was read.")
        yield

    url = gate.register_callback().park().url
    for wrong, reads in ((url[:-3] + "abc", 1), (url + "a", 0), (url.partition("?")[0], 0)):
        with statements() as sql:
            assert call(wrong, content=body()).status_code == 404
        assert len(sql) == reads
    counted = {(b.webhook, b.cause): tally.requests for b, tally in call.app._refusals._unwritten.items()}
    assert set(counted) == {("_callback", "unknown_token")}
    assert gate.state == "awaiting_input"


def test_the_url_of_a_wait_that_ended_otherwise_is_gone(call, start, stage, scheduler):
    closed = WebhookMatch("github", events=["pull_request"], correlation_key_conf="pr")
    late, timed_out, retried = start("ends", 1, "abc")
    late.register_callback(DONE, timeout=60).park()
    timed_out.register_callback(timeout=30).park()
    second = retried.register_callback().retry().register_callback().park()
    cancelled = start("cancelled", 2, "a", cancel_on=closed)[0].register_callback().park()
    stage.send(pull_request("closed", 2))
    scheduler.step()
    with time_machine.travel(timezone.utcnow() + timedelta(seconds=45)):
        sweep_waits()
    with time_machine.travel(timezone.utcnow() + timedelta(seconds=90)):
        assert [call(task.url).status_code for task in (late, timed_out, retried, cancelled)] == [410] * 4
    assert timed_out.event["error_type"] == "timeout"
    assert [row.webhook for row in records(stage)] == ["github"]
    assert call(second.url).status_code == 202


def test_a_held_call_goes_to_no_wait_of_the_next_try(call, gate, settings, stage):
    call(url := gate.register_callback().url)
    settings(names="github")
    assert gate.retry().register(events=None, match={}).park().state == "awaiting_input"
    assert call(url).status_code == 200
    [record] = records(stage)
    [finding] = explain_stored(record.id, session=stage.session)
    assert (record.outcome, finding.reason == "call_differs") == ("resumed_wait", False)


def test_the_limits_of_any_delivery_hold(serve, start, stage):
    call = serve(max_body_bytes=100, store_payload="summary", rate_limit_per_minute=2)
    first, second = (task.register_callback({"$.job.state": "done"}).park() for task in start())
    assert call(first.url, content=b"x" * 101).status_code == 413
    call(first.url, json={"job": {"state": "done"}, "id": 1})
    assert first.event["payload"] == {"id": 1}
    assert call(second.url).status_code == 429


def test_of_two_calls_at_once_one_resumes(call, gate, race):
    wait = gate.register_callback().park().wait
    first = race.hold(
        lambda _: take_call(wait, "first", timezone.utcnow()), before_commit("INSERT INTO inbound_delivery")
    )
    second = race.start(lambda _: take_call(wait, "second", timezone.utcnow())).wait_blocked()
    assert (first.result(), second.result(), gate.event["payload"]) == ("resumed_wait", "duplicate", "first")


def test_a_mark_stops_the_job_where_there_is_no_webhook(call, gate, stage):
    gate.register_callback()
    assert set_on_cancel(
        gate.id, gate.wait_id, {"method_name": "stop", "arguments": "{}"}, session=stage.session
    )
    stage.session.commit()
    gate.park()
    switches._any_known_lately.cache_clear()
    stage.task_instances(stage.runs()[0], "a")[0].set_state("failed", session=stage.session)
    stage.session.commit()
    switches._any_known_lately.cache_clear()
    assert len(stage.task_callbacks()) == 1
    said = [result.message for result in check_installation(session=stage.session)]
    assert "Callbacks get URLs at https://hooks.test/webhooks/_callback." in said
    assert not any("There is no webhook" in message for message in said)


def test_refusals_name_their_cause(serve, gate, conf_vars):
    serve()
    with pytest.raises(WaitRefusedError, match=r"write '\$.status'"):
        gate.register_callback({"status": "done"})
    conf_vars({("api", "base_url"): "/airflow"})
    serve(public_url="")
    with pytest.raises(WaitRefusedError, match=r"Set \[webhooks\] public_url"):
        gate.register_callback()

"""The example Dags that call a vendor and Slack, on a live Airflow. Their runs go side by side."""

import contextlib
import json
from types import SimpleNamespace

import httpx
import pytest
import sqlalchemy as sa

from webhooks_devel import github, senders
from webhooks_devel.processes import HOST, reserve_port
from webhooks_devel.services import API_KEY, Slack, Vendor

LIVE_WEBHOOKS = {"s3": {}, "slack": {}}
ANA, BEN = "U01ANA", "U02BEN"
KEPT, DELETED = "s3://recordings/kept.wav", "s3://recordings/deleted.wav"


def tell_of_object(live, url, name="ObjectCreated:Put", sequencer="0A"):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    record = senders.s3_record(key, name, sequencer)
    record["s3"]["bucket"]["name"] = bucket
    answer = httpx.post(
        f"{live.url}/webhooks/s3", json={"Records": [record]}, auth=("s3", github.SECRET), trust_env=False
    )
    return answer.raise_for_status().json()["deliveries"][0]["delivery_id"]


def pull_request(action, number, **fields):
    return github.pull_request(action, number, repository="my-org/shop", **fields)


@pytest.fixture(scope="module")
def began(live):
    with Vendor() as vendor, Slack() as slack:
        for conn_id, conn_type, fields in (
            ("vendor", "generic", {"host": vendor.url}),
            ("slack_api_default", "slack", {"extra": json.dumps({"base_url": f"{slack.url}/"})}),
        ):
            connection = {"connection_id": conn_id, "conn_type": conn_type, "password": API_KEY}
            live.api.request("POST", "/connections", connection | fields)
        live.api.trigger("calling", run_id="mapped")
        uploads = {file: tell_of_object(live, file) for file in (KEPT, DELETED)}
        labels = {
            number: live.github.send(pull_request("labeled", number, label="deploy")).json()["delivery_id"]
            for number in (1, 2, 3)
        }
        tell_of_object(live, "s3://lake/orders/dt=2026-03-01/_SUCCESS")
        live.api.pause("nightly_load", paused=False)
        for day in ("2026-03-01", "2026-03-02"):
            run = {"dag_run_id": day, "logical_date": f"{day}T04:00:00Z"}
            live.api.request("POST", "/dags/nightly_load/dagRuns", run)
        live.wait_for_task("nightly_load", "2026-03-02", "landed", "awaiting_input")
        # Two hours pass. The scheduler's sweep finds that while the other tests go on.
        engine = sa.create_engine(live.database_url, poolclass=sa.NullPool)
        with engine.begin() as database:
            of_run = "dag_id = 'nightly_load' AND run_id = '2026-03-02'"
            database.execute(sa.text(f"UPDATE inbound_wait SET deadline = created_at WHERE {of_run}"))
        yield SimpleNamespace(vendor=vendor, slack=slack, uploads=uploads, labels=labels)
        live.api.pause("nightly_load")


def parked_job(live, began, file):
    run_id = live.wait_for_run_of("transcribe", began.uploads[file])
    live.wait_for_task("transcribe", run_id, "job", "awaiting_input")
    return run_id


def test_a_vendors_job_resumes_its_task_and_its_token_is_in_no_log(live, began):
    run_id, vendor = parked_job(live, began, KEPT), began.vendor
    parked_job(live, began, DELETED)
    assert vendor.report(KEPT, status="processing").json()["outcome"] == "no_subscribers"
    assert vendor.report(KEPT, status="succeeded", text="Hello").json()["outcome"] == "resumed_wait"
    assert live.wait_for_run("transcribe", run_id)["state"] == "success"
    assert live.api.xcom("transcribe", run_id, "publish") == "Hello"
    assert (vendor.report(KEPT).status_code, vendor.jobs[KEPT]["cancels"]) == (200, 0)

    address, _, token = vendor.jobs[KEPT]["callback_url"].partition("?token=")
    assert address == f"{live.url}/webhooks/_callback"
    assert live.api.xcom("transcribe", run_id, "job")["payload"]["callback_url"] == f"{address}?token=***"
    assert [log for log in live.home.rglob("*.log") if token in log.read_text()] == []


def test_a_cancel_stops_the_vendors_job(live, began):
    run_id, job = parked_job(live, began, DELETED), lambda: began.vendor.jobs[DELETED]
    tell_of_object(live, DELETED, "ObjectRemoved:Delete", "0B")
    assert live.wait_for_run("transcribe", run_id)["state"] == "failed"
    live.wait_for_callback("the vendor's job to be stopped", lambda: job()["status"] == "canceled")
    assert (began.vendor.report(DELETED).status_code, job()["cancels"]) == (410, 1)


def test_mapped_jobs_call_a_server_of_their_own_before_they_park_or_are_stopped_by_a_mark(live, began):
    def status_of_call(name):
        [url] = live.wait_for_mark(f"calling {name} url")
        with contextlib.suppress(httpx.ConnectError):
            return httpx.put(
                url.replace(live.url, f"http://{HOST}:{port}"), content=name, trust_env=False, timeout=60
            ).status_code

    port = reserve_port()
    live.add_process("only-webhooks", "api-server", "--port", str(port), "--apps", "webhooks")
    live.start("only-webhooks")
    try:
        assert live.wait_until("the server to answer", lambda: status_of_call("held")) == 202
        live.marks.release("calling held")
        live.wait_for_task("calling", "mapped", "job[0]", "success")
        live.wait_for_task("calling", "mapped", "job[1]", "awaiting_input")
        live.api.request("PATCH", "/dags/calling/dagRuns/mapped", {"state": "failed"})
        assert live.wait_for_mark("calling stopped") == [{"name": "marked"}]
        assert status_of_call("marked") == 410
    finally:
        live.stop("only-webhooks")
        del live.processes["only-webhooks"]
    assert live.api.xcom("calling", "mapped", "job", map_index=0)["payload"] == "held"
    assert f"Printed {live.url}/webhooks/_callback?token=***" in live.task_log("calling", "mapped", "job")


def asked(live, began, number):
    run_id = live.wait_for_run_of("approved_deploy", began.labels[number])
    message = live.wait_until("the question", lambda: began.slack.find(f"my-org/shop#{number} at"))

    def click(user, label):
        began.slack.click(f"{live.url}/webhooks/slack", message, user, label).raise_for_status()

    return run_id, message, click


def test_two_named_people_approve_a_deployment(live, began):
    run_id, message, click = asked(live, began, 1)
    live.wait_for_task("approved_deploy", run_id, "approved", "awaiting_input")
    for user in (ANA, ANA, "U03EVE"):
        click(user, "Approve")
    click("U03EVE", "Reject")
    asked(live, began, 2)[2](BEN, "Approve")
    assert live.api.task_states("approved_deploy", run_id)["approved"] == "awaiting_input"
    click(BEN, "Approve")
    assert live.wait_for_run("approved_deploy", run_id)["state"] == "success"
    assert message["text"].startswith(f"Deployed, as <@{ANA}> and <@{BEN}> approved: my-org/shop#1")
    assert message["blocks"] == []


def test_the_message_shows_a_rejection_and_a_cancel(live, began):
    rejected, cancelled = asked(live, began, 2), asked(live, began, 3)
    rejected[2](ANA, "Reject")
    live.wait_for_task("approved_deploy", cancelled[0], "approved", "awaiting_input")
    live.github.send(pull_request("closed", 3))
    for (run_id, message, _), outcome in ((rejected, "Not approved"), (cancelled, "Cancelled")):
        assert live.wait_for_run("approved_deploy", run_id)["state"] == "failed"
        assert live.api.task_states("approved_deploy", run_id)["deploy"] != "success"
        assert message["text"].startswith(f"{outcome}: ")


def test_a_nightly_load_waits_for_its_marker_and_alerts_without_it(live, began):
    assert live.wait_for_run("nightly_load", "2026-03-01")["state"] == "success"
    assert live.api.xcom("nightly_load", "2026-03-01", "load") == "s3://lake/orders/dt=2026-03-01"
    assert live.wait_for_run("nightly_load", "2026-03-02")["state"] == "failed"
    alert = live.wait_until("the alert", lambda: began.slack.find("have not landed"))
    assert alert["text"] == "The orders have not landed in s3://lake/orders/dt=2026-03-02."
    assert "about 'lake/orders/dt=2026-03-02/_SUCCESS'" in live.task_log(
        "nightly_load", "2026-03-02", "landed"
    )

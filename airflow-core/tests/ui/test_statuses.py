"""Commit statuses in the REST API and on the pages."""

import json

import pytest
from airflow import settings

from airflow_webhooks.sdk import CommitStatus
from webhooks_devel import dags, github
from webhooks_devel.code_hosts import TOKEN, Reply
from webhooks_devel.reporting import SteppedReporter
from webhooks_devel.status_hosts import GitHubStatuses

A = "a" * 40


@pytest.fixture
def reporting(session, sync_dags, stage, scheduler, monkeypatch):
    """A pull request's run is running. Gives the host, the job and the delivery's record."""
    reporter = SteppedReporter(session)
    with GitHubStatuses() as host:
        monkeypatch.setenv("AIRFLOW_CONN_HOST", json.dumps(host.connection))
        sync_dags(dags.preview(webhook_status=CommitStatus("host", "<b>preview</b>")))
        receipt = stage.send(github.pull_request("labeled", 7, label="preview", sha=A))
        scheduler.step()
        yield host, reporter, receipt.inbound_delivery_id
    reporter.real.close()


def test_a_refusal_shows_on_the_tab_the_deliverys_page_and_in_the_api(login, reporting):
    host, reporter, record_id = reporting
    host.faults = [Reply(403, {"message": f"<i>No</i> for {TOKEN}"})]
    reporter.step()
    admin = login("admin")
    for path in ("/dag?dag_id=preview", f"/deliveries/{record_id}"):
        page = admin.get(path).raise_for_status().text
        assert "needs write access to the repository" in page
        assert not any(text in page for text in (TOKEN, "<i>No", "<b>preview</b>"))
    assert "Status not written for" in admin.get("/deliveries").text
    found = admin.get("/api/commit-statuses", params={"dag_id": "preview"}).json()
    assert found["problems"][-1]["level"] == "problem"
    assert [(s["head_sha"], s["state"], s["is_written"]) for s in found["statuses"]] == [
        (A, "running", False)
    ]
    assert (
        admin.get("/api/commit-statuses", params={"dag_id": "preview", "head_sha": "b"}).json()["statuses"]
        == []
    )
    assert login(None).get("/api/commit-statuses", params={"dag_id": "preview"}).status_code == 401


def test_a_runs_tab_and_its_timeline_say_what_the_commit_shows(login, reporting, stage):
    _, reporter, _ = reporting
    reporter.step()
    assert "Status running for" in login("admin").get("/deliveries").text
    run = {"dag_id": "preview", "run_id": stage.runs()[0].run_id}
    for path, params in {"/run": run, "/timeline": {"correlation_key": "my-org/web#7"}}.items():
        page = " ".join(login("admin").get(path, params=params).text.split())
        assert '&lt;b&gt;preview&lt;/b&gt;</bdi></b> shows <span class="badge pending">running' in page


def test_a_mark_through_airflows_api_shows_at_the_next_look(login, reporting, stage):
    host, reporter, _ = reporting
    url = f"http://testserver/api/v2/dags/preview/dagRuns/{stage.runs()[0].run_id}"
    for state in ("failed", "success"):
        stage.session.commit()
        login("admin").patch(url, json={"state": state}).raise_for_status()
        if settings.async_engine:  # Its connections belong to the event loop of one request.
            settings.async_engine.sync_engine.dispose(close=False)
        reporter.step()
    assert host.states(A) == ["failure", "success"]

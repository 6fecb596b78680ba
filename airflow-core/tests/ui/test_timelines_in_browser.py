"""What timelines and tabs say in Chromium. The test process answers its requests, so nothing is served."""

import contextlib
import json
import re
from datetime import timedelta
from importlib import resources
from urllib.parse import urlencode

import pytest
from airflow._shared.timezones import timezone
from airflow.sdk import DAG
from airflow.timetables.assets import AssetOrTimeSchedule
from airflow.timetables.trigger import CronTriggerTimetable
from playwright.sync_api import expect

from airflow_webhooks.core.waits.callbacks import take_call
from airflow_webhooks.sdk import CommitStatus, PerKey, WaitForWebhookOperator, WebhookMatch, WebhookTopic
from webhooks_devel import dags, github
from webhooks_devel.browser import CHROMIUM
from webhooks_devel.reporting import SteppedReporter
from webhooks_devel.status_hosts import GitHubStatuses
from webhooks_devel.waits import Try

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"), pytest.mark.ci_only]

KEY = "my-org/web#1"
HOUR = timedelta(hours=1)
VIEWPORT = {"width": 1400, "height": 800}


@pytest.fixture
def show(tab, session, settings, monkeypatch, pytestconfig, tmp_path):
    settings(names="github", public_url="https://hooks.test")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")

    def show(path, run=None, **params):
        params |= {"dag_id": run.dag_id, "run_id": run.run_id} if run else {}
        params = params or {"correlation_key": KEY}
        session.commit()
        assert tab.goto(f"http://testserver/inbound-webhooks/{path}?{urlencode(params)}").ok
        if pytestconfig.option.screenshots:
            tab.screenshot(path=tmp_path / f"{path}.png", full_page=True)
        return tab

    yield show
    tab.goto("about:blank")  # Or it would go on refreshing.


def words(page, selector="main"):
    return " ".join(page.locator(selector).inner_text().split())


def attempts(page, run):
    titles = page.locator(".bar title", has_text=run.run_id).all_text_contents()
    return [title.removeprefix(f"{run.run_id}: ") for title in titles]


def test_each_attempt_of_a_run_is_drawn_as_it_was(show, sync_dags, send, stage, scheduler):
    def try_again(deploy):
        stage.report_stopped()
        stage.clear(run)
        scheduler.step(2)
        stage.put(run, {"deploy": deploy})
        scheduler.step(2)

    sync_dags(dags.preview())
    send("labeled")
    [run] = stage.runs()
    stage.put(run, {"deploy": "failed"})
    scheduler.step(2)
    try_again("failed")
    for title in ("first", "second"):
        try_again("running")
        send("closed", title=title)
    try_again("success")
    stage.put(run, {"e2e": "success"})
    scheduler.step()
    page = show("timeline")
    assert attempts(page, run) == ["a task failed", "a task failed", "cancelled", "cancelled", "success"]
    expect(page.locator(".cleared")).to_have_count(4)


def test_an_earlier_attempt_has_the_state_of_its_leaves(show, sync_dags, send, stage, scheduler):
    sync_dags(dags.preview(default_args={"trigger_rule": "all_done"}))
    send("labeled")
    [run] = stage.runs()
    for leaf in ("success", "failed"):
        stage.put(run, {"deploy": "failed"})
        scheduler.step()
        stage.put(run, {"e2e": leaf})
        scheduler.step(2)
        assert run.state == leaf
        stage.clear(run)
        scheduler.step(2)
    assert attempts(show("timeline"), run) == ["succeeded, though a task failed", "a task failed", "running"]


def test_a_commits_status_shows_on_the_feed_and_the_timeline(show, sync_dags, send, session, monkeypatch):
    with GitHubStatuses() as host, contextlib.closing((reporter := SteppedReporter(session)).real):
        monkeypatch.setenv("AIRFLOW_CONN_HOST", json.dumps(host.connection))
        sync_dags(dags.preview(webhook_status=CommitStatus("host", "ci/preview")))
        send("labeled", sha="a" * 40)
        reporter.step()
    assert "Status running for preview" in words(show("deliveries"), ".did")
    assert "ci/preview shows running" in words(show("timeline"), "#story")


def test_a_retry_is_no_attempt_of_the_run(show, sync_dags, send, stage, scheduler):
    sync_dags(dags.preview(deploy={"retries": 1}))
    send("labeled")
    [run] = stage.runs()
    Try(stage.task_instances(run, "deploy")[0].id).start().retry()
    stage.session.expire_all()
    stage.put(run, {"deploy": "success"})
    stage.put(run, {"e2e": "success"})
    scheduler.step()
    stage.clear(run, "e2e")
    assert attempts(show("timeline"), run) == ["no task failed", "queued"]


def test_each_deleted_run_is_accounted_for(show, sync_dags, send, stage, session):
    sync_dags(dags.preview())
    for label in "abcdefg":
        send("labeled", label=label)
    for run in stage.runs():
        session.delete(run)
    assert words(show("timeline"), "#story").count("Started a run, since deleted, of preview") == 7


def test_a_delivery_that_waits_for_its_run_says_so(show, sync_dags, stage):
    sync_dags(dags.preview())
    stage.send(github.pull_request("labeled"))
    told = words(show("timeline"), "#story")
    assert ("In preview:" in told, "deleted" in told) == (True, False)


def test_a_key_is_due_when_explain_says_and_is_named_in_full(show, login, sync_dags, send):
    topic = WebhookTopic(dags.LABELED.name, key="$.pull_request.title")
    policy = PerKey(debounce=HOUR, group="site")
    sync_dags(*(dags.preview(name, schedule=topic, webhook_runs=policy) for name in ("preview", "other")))

    def due():
        [key] = login("admin").get("/api/runs-per-key?dag_id=preview").json()["waiting"]
        return key["due_at"]

    send("labeled", label="a", title="Blue")
    first = due()
    second = send("labeled", label="b", title="Blue").inbound_delivery_id
    assert due() > first
    findings = login("admin").get(f"/api/deliveries/{second}?dag_id=preview").json()["explanation"]
    [said] = [re.search("due at (.*) UTC", f["message"])[1] for f in findings if f["reason"] == "debouncing"]
    told = words(show("dag", dag_id="preview"), "#per-key")
    assert f"Blue 2 Each waits for its key to be quiet {said}" in told
    assert "take turns with those of other." in told


def test_a_cancel_stops_both_only_while_the_task_waits(show, sync_dags, send, stage, trigger):
    sync_dags(dags.preview(), dags.preview("child", schedule=None, cancel_on=None))
    send("labeled")
    [parent] = stage.runs()
    child = trigger(parent, waits=True)
    assert ["stops both" in words(show("run", run)) for run in (parent, child)] == [True, True]
    stage.put(parent, {"deploy": "success"})
    assert ["stops both" in words(show("run", run)) for run in (child, parent)] == [False, False]


def test_a_replaced_run_leads_to_its_successor(show, sync_dags, send, stage, scheduler):
    sync_dags(dags.preview(webhook_runs=PerKey(overlap="replace", max_deliveries=1)))
    send("labeled", label="a")
    stage.put(stage.runs()[0], {"deploy": "running"})
    send("labeled", label="b")
    scheduler.step()
    send("labeled", label="c")  # It supersedes the delivery that replaced the run.
    stage.report_stopped()
    scheduler.step(2)
    old, new = stage.runs()
    assert f"Replaced the run with {new.run_id}" in words(show("run", old), "#history")
    page = show("timeline")
    expect(page.locator(".mark.failed")).to_have_text("replaced")
    expect(
        page.locator("#story li li", has_text="Replaced").get_by_role("link", name=new.run_id)
    ).to_be_visible()


def test_a_gate_tells_red_from_missing_and_names_the_check_that_failed_it(show, sync_dags, send, stage):
    def checks(conclusion):
        return WebhookMatch("github", events=["check_run"], match={"conclusion": conclusion})

    sync_dags(dags.preview())
    send("labeled")
    [run] = stage.runs()
    gate = Try(stage.task_instances(run, "deploy")[0].id).start()
    wanted = {"workflow": ["docs", "lint", "test", "types"]}
    gate.register_gate(until=checks("success"), fail_on=checks("timed_out"), for_each=wanted).park()
    for name, conclusion in {"docs": "success", "lint": "failure", "test": None}.items():
        event = github.check_run(name, conclusion)
        event["check_run"]["check_suite"] = {"id": 1}
        stage.send(event)
    assert "did not meet until lint under way test missing types" in words(show("run", run), "#waits")
    stage.send(github.check_run("types", "timed_out"))
    told = words(show("run", run))
    assert "Failed deploy, as types met fail_on" in told
    assert "resumed" not in told.lower()
    expect(show("timeline").locator(".mark.failed")).to_have_text("failed")


def test_a_dags_tab_spells_things_as_its_file_does(show, sync_dags):
    a, b = (WebhookTopic(dags.LABELED.name, match={"label": label}) for label in "ab")
    nightly = CronTriggerTimetable("0 2 * * *", timezone="UTC")
    with DAG(
        "spelled", schedule=AssetOrTimeSchedule(timetable=nightly, assets=a | dags.SYNCHRONIZED | b)
    ) as dag:
        WaitForWebhookOperator(task_id="gate", until=dags.PUSHED, lookback=25 * HOUR, timeout=3601)
    sync_dags(dag)
    page = show("dag", dag_id="spelled")
    expect(page.locator(".way")).to_have_count(3)
    assert "The timetable 0 2 * * *" in words(page, "#topics")
    assert "lookback 25 h 3,601 s" in words(page, "#declared")


def test_a_gate_shows_what_it_is_about(show, sync_dags, send, stage, trigger_run, scheduler):
    with DAG("gated") as dag:
        WaitForWebhookOperator(task_id="gate", until=dags.CLOSED, about="my-org/web#{{ params.number }}")
    sync_dags(dag)
    assert "about my-org/web#{{ params.number }}" in words(show("dag", dag_id="gated"), "#declared")
    run = trigger_run("gated")
    scheduler.step()
    Try(stage.task_instances(run, "gate")[0].id).start().register_gate(until=dags.CLOSED, about=KEY).park()
    assert f"about {KEY!r}" in words(show("run", run), "#waits")
    assert f"about {KEY!r}" in words(show("task", run, task_id="gate"), "#waits")
    assert f"about {KEY!r}" in words(show("dag", dag_id="gated"), "#waits")
    send("closed")
    assert f"Resumed gate in the run {run.run_id}" in words(show("timeline"), "#story")


def test_a_run_by_hand_has_the_key_in_its_conf(show, sync_dags, trigger_run, stage, scheduler):
    sync_dags(dags.preview())
    run = trigger_run("preview", conf={"pr": KEY})
    trigger_run("preview", conf={"pr": "my-org/web#2"})
    scheduler.step()
    page = show("run", run)
    assert f"About {KEY}" in words(page, "#about")
    expect(page.get_by_role("link", name="Cancel runs…")).to_be_visible()
    page = show("timeline", correlation_key=KEY.upper())
    assert attempts(page, run) == ["running"]
    expect(page.locator(".lanes .run")).to_have_count(1)
    page = show("timeline")
    page.get_by_role("link", name="Cancel runs…").click()
    expect(page.get_by_role("link", name=run.run_id)).to_be_visible()


def test_a_dags_tab_tells_failures_from_cancels(show, login, sync_dags, send, stage, scheduler):
    sync_dags(dags.preview())
    for number in (1, 2, 3, 4):
        send("labeled", number=number)
    passed, failed, _, _ = stage.runs()
    stage.put(passed, {"deploy": "success", "e2e": "success"})
    stage.put(failed, {"deploy": "success", "e2e": "failed"})
    send("closed", number=3)
    page = show("dag", dag_id="preview")
    assert "Its last 4 runs 1 succeeded 1 failed 1 cancelled 1 active" in words(page, "#recent")
    assert words(page, "#recent tbody tr").startswith(f"{failed.run_id} e2e ")

    def read(user):
        return login(user).get("/api/recent-runs?dag_id=preview").json()

    assert [failure["failed_tasks"] for failure in read("no_tasks")["failures"]] == [[]]
    assert not any(read("no_runs").values())


def test_a_timeline_has_markers_and_what_acted_under_another_key(show, sync_dags, send, stage):
    sync_dags(dags.preview(webhook_runs=PerKey(until={"label": "done"})))
    send("labeled", label="part")
    send("labeled", label="done")
    [run] = stage.runs()
    Try(stage.task_instances(run, "deploy")[0].id).start().register(7).park()
    send("closed", number=7)
    job = Try(stage.task_instances(run, "e2e")[0].id).start().register_callback().park()
    take_call(job.wait, {}, timezone.utcnow())
    assert words(show("run", run), "#history").count("as its marker") == 1
    assert re.search(
        "callback.*Resumed e2e.*closed about my-org/web#7 Resumed deploy.*done.*as its marker.*part",
        words(show("timeline"), "#story"),
    )


def test_airflow_may_write_to_its_storage_while_a_page_is_still_loading(show, tab):
    def after_writing(route):
        route.fulfill(body=f"{script}\ndispatchEvent(new StorageEvent('storage'));")

    script = resources.files("airflow_webhooks.core.ui").joinpath("static/frame.js").read_text()
    errors = []
    tab.on("pageerror", lambda error: errors.append(error.message))
    tab.route("**/frame.js*", after_writing, times=1)
    expect(show("timeline").locator("#zone")).to_have_text("Times are in UTC")
    assert errors == []

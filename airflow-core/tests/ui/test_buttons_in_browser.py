"""The dialogs and the answer form in Chromium. The server and the scheduler run in the test process."""

import asyncio
import re
import socket
import threading
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import uvicorn
from airflow import settings as airflow_settings
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.models.hitl import HITLDetail
from playwright.sync_api import expect

from airflow_webhooks.core.ui import answers
from airflow_webhooks.sdk import PerKey, WebhookTopic
from webhooks_devel.browser import CHROMIUM, chromium
from webhooks_devel.dags import LABELED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.processes import HOST
from webhooks_devel.waiting import TIMEOUT, wait_until

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"),
    pytest.mark.postgres,
    pytest.mark.ci_only,
]

KEY = "my-org/web#7"
BROWSE = "/plugin/webhook-deliveries"


@pytest.fixture(scope="module")
def site(login):
    server = uvicorn.Server(uvicorn.Config(login(None).app, lifespan="off", log_config=None, ws="none"))

    async def serve():
        await server.serve([listener])
        await airflow_settings.async_engine.dispose()  # Its connections belong to this event loop.

    login("admin"), login("integrator")  # A test client cannot run once Playwright has the event loop.
    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        thread.start()
        try:
            with chromium() as browser, browser:
                url = f"http://{HOST}:{listener.getsockname()[1]}"
                yield SimpleNamespace(
                    url=url, context=browser.new_context(), requests=server.server_state.tasks
                )
        finally:
            server.should_exit = True
            thread.join(TIMEOUT)
    assert not thread.is_alive(), "The server is still answering a request."


@pytest.fixture
def visit(site, login, session, monkeypatch):
    """Opens one of our pages in a new tab."""
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    errors = []

    def visit(path, user="admin", within="", **query):
        session.commit()
        token = login(user).headers["Authorization"].removeprefix("Bearer ")
        site.context.add_cookies([{"name": "_token", "value": token, "url": site.url}])
        page = site.context.new_page()
        page.on("pageerror", lambda error: None if within else errors.append(error))
        page.goto(f"{site.url}{within}/inbound-webhooks/{path}?{urlencode(query)}")
        return page

    yield visit
    for page in site.context.pages:
        page.close()
    # A tab refreshes itself, and the reset of the database closes the session of any request under way.
    wait_until("the server to answer its last request", lambda: not site.requests, interval=0.01)
    assert errors == []


@pytest.fixture
def label(stage, scheduler):
    def label(number=7, minute=0, passes=1):
        at = timezone.utcnow() - timedelta(minutes=30 - minute)
        receipt = stage.send(pull_request("labeled", number, label="go", updated_at=at))
        scheduler.step(passes)
        return receipt.inbound_delivery_id

    return label


@pytest.fixture
def end_runs(stage, scheduler):
    def end_runs():
        scheduler.step()
        for run in stage.runs():
            run.state = "success"
        stage.session.commit()

    return end_runs


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(tab, name):
    """Click a tab's button. The dialog opens without Airflow's page around it, which is slow to load."""

    def unframe(route):
        route.fulfill(status=302, headers={"location": route.request.url.replace(BROWSE, "")})

    tab.route(re.compile(BROWSE), unframe)
    tab.get_by_role("link", name=name, exact=True).click()
    return tab


def expect_done(page, message):
    expect(page.get_by_role("heading", name="What was done")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text(message)


def test_a_cancel_asks_again_when_more_runs_have_started(visit, sync_dags, label, stage, scheduler):
    sync_dags(preview())
    label()
    page = visit("cancel", webhook="github", key="#7")
    expect(page.get_by_role("status")).to_have_text(f"This would cancel 1 run about '{KEY}'.")
    expect(page.locator("#dry-run time")).to_have_count(1)
    label(minute=1), label(minute=2)
    press(page, "Cancel these")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was done")
    expect(page.locator(".effects li")).to_have_count(3)
    scheduler.step()
    assert stage.run_states() == ["running"] * 3
    press(page, "Cancel these")
    expect_done(page, f"Cancelled 3 runs about '{KEY}'.")
    scheduler.step()
    assert stage.run_states() == ["failed"] * 3
    page.get_by_role("link", name="See what came of it").click()
    expect(page.locator("#effects")).to_contain_text("as admin asked")


def test_a_cancel_is_made_once_and_a_refusal_is_told_once(visit, sync_dags, label, scheduler):
    sync_dags(preview())
    label()
    first, second, third = (visit("cancel", webhook="github", key=KEY) for _ in range(3))
    press(first, "Cancel these")
    expect_done(first, f"Cancelled 1 run about '{KEY}'.")
    press(second, "Cancel these")
    expect(second.get_by_role("alert")).to_contain_text("has been cancelled since")
    scheduler.step()
    press(third, "Cancel these")
    expect(third.get_by_role("alert")).to_have_text("Nothing was done.")
    expect(third.get_by_text("is queued or running")).to_have_count(1)


def test_a_cancels_key_takes_what_the_search_takes(visit, sync_dags, stage, scheduler):
    sync_dags(preview())
    payload = pull_request("labeled", 7)
    stage.send(payload, delivery_id="8f1c22d0-77aa")
    scheduler.step()
    head = payload["pull_request"]["head"]
    page = visit("cancel")
    url = "https://github.com/my-org/web/pull/7/files"
    for typed in ("PR 7", "web#7", KEY.upper(), url, "my-org/web", head["ref"], head["sha"][:7], "8f1c22d0…"):
        page.get_by_label("Key").fill(typed)
        press(page, "Dry run")
        expect(page.get_by_role("status")).to_have_text(f"This would cancel 1 run about '{KEY}'.")


def test_a_cancel_names_a_key_from_the_payload_as_text(visit, sync_dags, stage, scheduler):
    title = """<img src="x"> & `a` record:1"""
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key="$.pull_request.title")))
    stage.send(pull_request("labeled", title=title))
    scheduler.step()
    page = visit("cancel", webhook="github", key=title)
    expect(page.get_by_role("status")).to_have_text(f"This would cancel 1 run about '{title}'.")
    press(page, "Cancel these")
    expect_done(page, f"Cancelled 1 run about '{title}'.")
    expect(visit("run", dag_id="preview", run_id=stage.runs()[0].run_id).locator("h1")).to_contain_text(title)


def test_a_search_with_several_keys_and_a_run_by_hand(visit, sync_dags, label, stage, scheduler, trigger_run):
    sync_dags(preview())
    label()
    stage.send(pull_request("labeled", 7, repository="my-org/api"))
    by_hand = trigger_run("preview", conf={"pr": "my-org/web#8"})
    page = visit("cancel", webhook="github", key="7")
    expect(page.locator("#dry-run a")).to_have_text(["my-org/api#7", KEY])
    page.get_by_label("Key").fill("my-org/web#8")
    press(page, "Dry run")
    expect(page.locator(".effects li")).to_contain_text([by_hand.run_id])
    press(page, "Cancel these")
    expect_done(page, "Cancelled 1 run about 'my-org/web#8'.")
    scheduler.step()
    assert [run for run in stage.runs() if run.state == "failed"] == [by_hand]


def test_a_replay_runs_once_for_a_lost_answer_and_two_tabs(visit, sync_dags, label, stage, end_runs):
    sync_dags(preview())
    path = f"deliveries/{label()}/replay"
    end_runs()
    first, second = (visit(path, dag_id="preview", again="true") for _ in range(2))
    expect(first.locator("header")).to_contain_text(re.compile(rf"About\s+{KEY}\s*, received 20"))
    first.route("**/api/replays", lambda route: (route.fetch(), route.abort()), times=1)
    press(first, "Replay")
    expect(first.get_by_role("alert")).to_contain_text("Airflow does not answer")
    for page in (first, second):
        end_runs()
        press(page, "Replay")
        expect(page.get_by_role("alert")).to_contain_text("has been replayed since")
    end_runs()
    assert len(stage.runs()) == 2


@pytest.mark.parametrize(
    ("overlap", "minute", "said"),
    [
        ("latest", 0, "Gets no run, as a newer delivery"),
        ("skip", 0, "Gets no run, as another run"),
        ("replace", 9, "It replaces '{}'"),
    ],
)
def test_a_replay_says_what_overlap_makes_of_it(overlap, minute, said, visit, sync_dags, label, stage):
    missed = label(minute=minute)
    sync_dags(preview(webhook_runs=PerKey(overlap=overlap)))
    label(minute=5)
    page = visit(f"deliveries/{missed}/replay", dag_id="preview")
    expect(page.locator(".finding")).to_contain_text(said.format(stage.runs()[0].run_id))
    expect(page.locator("[data-post]")).to_have_count(int(overlap == "replace"))


def test_a_childs_cancel_lists_its_parent(visit, sync_dags, label, stage, scheduler, trigger):
    sync_dags(preview(), preview("child", schedule=None, cancel_on=None))
    label()
    [parent] = stage.runs()
    child = trigger(parent, waits=True)
    page = visit("cancel", webhook="github", key=KEY, dag_id="child")
    expect(page.locator(".effects li")).to_contain_text([child.run_id, f"{parent.run_id} of preview is not"])
    press(page, "Cancel these")
    expect_done(page, f"Cancelled 1 run about '{KEY}'.")
    scheduler.step()
    assert f"was waiting for the run `{child.run_id}`" in parent.note


def test_all_of_a_runs_deliveries_are_replayed(visit, sync_dags, label, stage, end_runs):
    sync_dags(preview(webhook_runs=PerKey(debounce=timedelta(hours=1), max_deliveries=2)))
    label(), label(minute=1)
    end_runs()
    page = follow(visit("run", dag_id="preview", run_id=stage.runs()[0].run_id), "Replay…")
    press(page, "Replay")
    expect_done(page, "Replayed 2 deliveries for 'preview'.")
    end_runs()
    assert [len(run.consumed_asset_events) for run in stage.runs()] == [2, 2]


def test_a_paused_dag_is_named_and_caught_up(visit, sync_dags, label, stage, scheduler, session):
    sync_dags(preview(is_paused_upon_creation=True))
    label(8)
    expect(visit(f"deliveries/{label()}/replay").locator(".finding")).to_contain_text("the Dag is paused")
    refused = visit("replay", user="integrator", dag_id="preview")
    expect(refused.locator("#dry-run")).to_contain_text(re.compile(r"You may not do this\s+This takes perm"))
    page = follow(visit("dag", dag_id="preview"), "Catch up…")
    expect(page.locator(".finding")).to_contain_text(["my-org/web#8", KEY])
    assert session.get(DagModel, "preview").is_paused
    press(page, "Unpause and replay")
    expect_done(page, "Replayed 2 deliveries for 'preview'. The Dag is unpaused.")
    scheduler.step()
    assert stage.run_states() == ["running"] * 2


def test_the_form_refuses_what_the_task_would(visit, sync_dags, label, stage, session, monkeypatch):
    monkeypatch.setattr(answers, "open_request", lambda ti, session: ti.hitl_detail)
    sync_dags(preview())
    label()
    ti = stage.task_instances(stage.runs()[0])[0]
    ti.state = "awaiting_input"
    reason = {"value": "fine", "description": None, "schema": {"type": "string", "minLength": 3}}
    asked = HITLDetail(ti_id=ti.id, subject="Go on?", options=["Yes"], params={"reason": reason})
    session.add(asked)
    page = visit("task", dag_id=ti.dag_id, run_id=ti.run_id, task_id=ti.task_id)
    page.get_by_label("Yes").check()
    page.get_by_label("reason").fill("")
    press(page, "Respond")
    expect(page.get_by_role("alert")).to_have_text("reason is too short. Its least length is 3.")
    page.get_by_label("reason").fill("tested")
    with page.expect_navigation():
        press(page, "Respond")
    session.expire_all()
    assert asked.params_input == {"reason": "tested"}


def test_an_ended_login_leads_from_airflows_frame_to_the_login(visit, site, sync_dags, label):
    def end_login(route):
        site.context.clear_cookies()
        route.fulfill(response=route.fetch(headers={"content-type": "application/json"}))

    sync_dags(preview())
    label()
    page = visit("cancel", within=BROWSE, webhook="github", key=KEY)
    page.route("**/api/cancels", end_login)
    with page.expect_request(
        lambda request: request.is_navigation_request() and "/auth/login" in request.url
    ):
        press(page.frame_locator("iframe"), "Cancel these")

"""The tabs, the timeline and the answer form, inside Airflow's own UI."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from webhooks_devel import github
from webhooks_devel.browser import CHROMIUM
from webhooks_devel.questions import Question

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"), pytest.mark.ci_only]

REPOSITORY = "tabs/web"


def send(live, action, number, **fields):
    payload = github.pull_request(action, number, repository=REPOSITORY, **fields)
    live.github.send(payload).raise_for_status()


def path_of(dag_id, run_id):
    return f"/dags/{dag_id}/runs/{quote(run_id, safe='')}"


def test_a_run_from_its_gate_to_its_cancel_its_rerun_and_its_deletion(live, open_window, shots):
    send(live, "labeled", 1, label="go")
    # Not by its events, which Airflow 3.3 cannot list while the child is queued.
    run_id = live.wait_until("the run", lambda: live.api.runs("tabs_gated"))[0]["dag_run_id"]
    window = open_window()
    frame = window.frame
    window.open(f"{path_of('tabs_gated', run_id)}/plugin/webhooks-dag_run")
    expect(frame.locator("#about")).to_contain_text(f"About {REPOSITORY}#1")
    live.github.send(github.check_run("lint", repository=REPOSITORY))
    expect(frame.locator("#waits")).to_contain_text("has 'lint' and lacks 'test'")
    expect(frame.locator("#children")).to_contain_text("tabs_child")
    window.photograph(shots, "gated-run")
    frame.get_by_role("link", name="Cancel runs…").click()
    expect(frame.get_by_role("button", name="Cancel these")).to_be_visible()

    for number in range(50):
        live.github.send(github.check_run(f"job-{number}", None, repository=REPOSITORY))
    window.page.set_viewport_size({"width": 640, "height": 950})
    window.open(f"/plugin/webhook-deliveries/inbound-webhooks/timeline?correlation_key={REPOSITORY}%231")
    canvas, fold = frame.locator(".canvas"), frame.locator("summary")
    expect(fold).to_contain_text("51 deliveries that changed no run")
    canvas.evaluate("canvas => canvas.scrollTo(30, 0)")
    fold.click()
    send(live, "closed", 1)
    expect(frame.locator(".mark.failed")).to_have_text("cancelled")
    expect(fold).to_be_focused()
    expect(frame.locator("details")).to_have_attribute("open", "")
    assert canvas.evaluate("canvas => canvas.scrollLeft") == 30
    window.page.reload()
    expect(frame.locator(".card", has_text="closed")).to_be_in_viewport(ratio=0.9)
    window.photograph(shots, "narrow-timeline")

    window.page.set_viewport_size({"width": 1700, "height": 950})
    live.api.clear("tabs_gated", run_id, ["checks"])
    live.wait_for_task("tabs_gated", run_id, "checks", "awaiting_input")
    live.github.send(github.check_run("test", repository=REPOSITORY))
    live.wait_for_run("tabs_gated", run_id, "success")
    window.page.reload()
    expect(frame.locator(".cleared")).to_have_count(1)
    expect(frame.locator(".bar", has_text=run_id)).to_have_class(["bar failed", "bar success"])
    window.photograph(shots, "cleared-timeline")

    live.api.request("DELETE", path_of("tabs_gated", run_id).replace("/runs/", "/dagRuns/"))
    window.page.reload()
    expect(frame.locator("#story")).to_contain_text("(deleted since)")


def test_a_dags_tab_follows_what_waits_and_what_keeps_it_from_starting(live, open_window, shots):
    send(live, "labeled", 2, label="a")
    window = open_window()
    frame = window.frame
    window.open("/dags/tabs_joined/plugin/webhooks-dag")
    expect(frame.locator("#topics")).to_contain_text(re.compile("Any one.*All of these.*tabs_site", re.S))
    expect(frame.locator("#declared")).to_contain_text("number = {{ params.number }}")
    expect(frame.locator("#per-key")).to_contain_text("waits for the rest of the schedule")
    live.api.pause("tabs_joined")
    expect(frame.locator("#blockers")).to_contain_text("The Dag is paused. Run airflow dags unpause")
    window.photograph(shots, "joined-dag")
    live.api.pause("tabs_joined", False)


def test_airflows_page_leads_to_a_form_that_keeps_what_is_typed(live, open_window, shots):
    question = Question(live, "tabs_asking", live.api.trigger("tabs_asking"), "ask").wait("running")
    run = path_of("tabs_asking", question.run_id)
    window = open_window()
    page, frame = window.page, window.frame
    window.open(f"{run}/tasks/ask/required_actions")
    link = page.get_by_role("link", name="answer on its Webhooks tab")
    page.goto(link.evaluate("link => link.href"))
    frame.get_by_label("Approve").check()
    frame.get_by_label("note").fill("half a thou")
    for _ in range(2):  # The first has been shown by the time that the second is asked for.
        page.wait_for_event("request", lambda request: "/inbound-webhooks/task?" in request.url)
    page.keyboard.type("ght")
    window.photograph(shots, "nullable")
    frame.get_by_role("button", name="Respond").click()
    expect(frame.get_by_role("status")).to_contain_text("Answered Approve")
    assert question.read()["params_input"] == {"notify": None, "note": "half a thought"}

    window.open(f"{run}/tasks/expire/plugin/webhooks-task_instance")
    expect(frame.get_by_role("status")).to_contain_text("Timed out, default used: Approve")


@pytest.mark.airflow("3.4")
def test_a_loops_tab_shows_the_pass_that_airflow_shows(live, open_window, shots):
    run_id = live.api.trigger("asking_loop")
    window = open_window()
    frame = window.frame
    window.open(f"{path_of('asking_loop', run_id)}/plugin/webhooks-dag_run")
    frame.get_by_role("link", name="Done?").click()
    frame.get_by_label("again").check()
    frame.get_by_role("button", name="Respond").click()
    frame.get_by_role("link", name="Pass 2").click()
    frame.get_by_label("done").check()
    window.photograph(shots, "loop")
    frame.get_by_role("button", name="Respond").click()
    expect(frame.get_by_role("status")).to_contain_text("Answered done")
    frame.get_by_role("link", name="Pass 1").click()
    expect(frame.get_by_role("status")).to_contain_text("Answered again")

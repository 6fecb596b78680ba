"""The pages inside Airflow's own UI."""

import contextlib
import re
from urllib.parse import quote, unquote

import httpx
import pytest
from playwright.sync_api import expect

from webhooks_devel import github
from webhooks_devel.browser import CHROMIUM
from webhooks_devel.processes import HOST, reserve_port
from webhooks_devel.questions import Question
from webhooks_devel.screenshots import play_pull_request

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

NUMBER = 7001
KEY = f"{github.REPOSITORY}#{NUMBER}"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def prefixed(live):
    """The URL of another API server, whose base_url has a path. It starts while other tests run."""
    port, name = reserve_port(), "api-server-with-path"
    url = f"http://{HOST}:{port}/data/airflow"
    live.add_process(name, "api-server", "--port", str(port), env={"AIRFLOW__API__BASE_URL": url})
    live.start(name)
    yield url
    live.stop(name)
    del live.processes[name]


@pytest.fixture(scope="module")
def run_id(live, prefixed):
    return play_pull_request(live, NUMBER)


def expect_run(window, run_id):
    window.page.wait_for_url(lambda url: unquote(url) == f"{window.url}/dags/preview/runs/{run_id}")
    expect(window.page.locator("iframe")).to_have_count(0)
    expect(window.page.get_by_role("heading", name=run_id)).to_be_visible()


def ask(live, window, dag_id, run_id=None):
    question = Question(live, dag_id, live.api.trigger(dag_id, run_id=run_id), "ask")
    # Airflow adds a tab for the question, and moves those that no longer fit into a menu.
    window.page.set_viewport_size({"width": 2400, "height": 950})
    window.open(f"/dags/{dag_id}/runs/{quote(question.run_id, safe='')}/tasks/ask")
    window.open_tab()
    return question


def test_from_the_menu_to_the_cancelled_run_and_its_timeline(live, open_window, run_id, shots):
    window = open_window()
    page, frame = window.page, window.frame
    window.open_feed()
    expect(frame.get_by_role("link", name=KEY)).to_have_count(3)
    window.photograph(shots, "feed")

    frame.get_by_label("Search").fill(f" {KEY.upper()} ")
    frame.get_by_label("Outcome").select_option("cancel_requested")
    frame.get_by_role("button", name="Filter").click()
    page.wait_for_url(re.compile(r"search=\+MY-ORG%2FWEB%237001\+&outcome=cancel_requested$"))
    page.reload()
    expect(frame.locator("tbody tr")).to_have_count(2)
    expect(frame.locator("time").first).to_have_attribute("title", re.compile("^Asia/Tokyo"))

    frame.get_by_role("link", name="pull_request closed").click()
    topic = "github/my-org/web/pull_request/closed"
    frame.locator(f"[data-copy='{topic}']").click()
    frame.get_by_label("Dag id").press("Control+V")
    expect(frame.get_by_label("Dag id")).to_have_value(topic)
    frame.get_by_label("Dag id").fill("preview")
    frame.get_by_role("button", name="Ask about one Dag").click()
    page.wait_for_url(re.compile(r"dag_id=preview$"))
    expect(frame.locator("#explanation")).to_contain_text("It cancelled the run.")
    window.photograph(shots, "delivery")

    frame.locator("#effects").get_by_role("link", name=run_id).click()
    expect_run(window, run_id)
    page.go_back()
    frame.locator("#effects").get_by_role("link", name=run_id).click()
    window.open_tab()
    expect(frame.locator("#history tbody tr")).to_contain_text(["Started", "Skipped e2e", "Cancelled"])
    window.photograph(shots, "run")

    frame.get_by_role("link", name=KEY).first.click()
    expect(frame.locator(".card b")).to_have_text(["labeled", "synchronize", "closed"])
    expect(frame.locator(".mark text")).to_have_text(["started", "skipped", "cancelled"])
    skip = frame.locator(".mark.skipped circle").bounding_box()
    lane = frame.locator(".lanes .task", has_text="e2e").bounding_box()
    assert lane["y"] + lane["height"] / 2 == pytest.approx(skip["y"] + skip["height"] / 2, abs=1)
    window.photograph(shots, "timeline")

    frame.locator(".lanes").get_by_role("link", name="e2e").click()
    window.open_tab()
    expect(frame.locator("#history")).to_contain_text("Skipped e2e")
    window.photograph(shots, "task")


@pytest.mark.ci_only
def test_pages_work_under_a_base_url_with_a_path(live, open_window, prefixed, run_id, shots):
    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{prefixed}/api/v2/version", trust_env=False).is_success

    live.wait_until("the API server with a path", answers)
    live.github.send(github.pull_request("labeled", repository="browser/tests", label=MARKUP))
    window = open_window(prefixed)
    frame = window.frame
    window.open("/dags/preview")
    window.open_tab()
    expect(frame.locator("#topics")).to_contain_text("github/my-org/web/pull_request/labeled/deploy-preview")
    window.photograph(shots, "dag")
    frame.locator("#topics").get_by_role("link", name="github").click()
    expect(frame.get_by_text(MARKUP)).to_be_visible()
    frame.get_by_role("link", name="Webhooks", exact=True).click()
    expect(frame.get_by_text(f"{prefixed}/webhooks/github", exact=True)).to_be_visible()
    window.photograph(shots, "webhooks")
    frame.get_by_role("link", name="Deliveries").click()
    frame.get_by_role("link", name=KEY).first.click()
    frame.locator(".lanes .run a").click()
    expect_run(window, run_id)

    question = ask(live, window, "ui_approval")
    expect(frame.get_by_role("heading", name="Deploy <b>now</b>?")).to_be_visible()
    frame.get_by_label("Approve").check()
    frame.get_by_role("button", name="Respond").click()
    expect(frame.get_by_role("status")).to_contain_text("Answered Approve by admin")
    assert live.wait_for_run("ui_approval", question.run_id)["state"] == "success"


@pytest.mark.ci_only
def test_a_polling_task_takes_several_options_and_typed_params(live, open_window, shots):
    window = open_window()
    frame = window.frame
    question = ask(live, window, "ui_rollout", run_id="release:2.0+rc1")
    frame.get_by_label('the "lab"').check()
    frame.get_by_label("replicas").fill("3")
    frame.get_by_label("tier").select_option("stable")
    frame.get_by_label("notify").check()
    frame.get_by_label("tags").fill("web, api")
    frame.get_by_role("button", name="Respond").click()
    expect(frame.get_by_role("alert")).to_contain_text("tags is not JSON")
    window.photograph(shots, "answer")

    frame.get_by_label("tags").fill('["web", "api"]')
    frame.get_by_role("button", name="Respond").click()
    expect(frame.get_by_role("status")).to_contain_text('Answered eu-west, the "lab"')
    assert live.wait_for_run("ui_rollout", question.run_id)["state"] == "success"
    assert question.read()["params_input"] == {
        "replicas": 3,
        "build": 2**62 + 1,
        "tier": "stable",
        "notify": True,
        "note": None,
        "tags": ["web", "api"],
    }


@pytest.mark.ci_only
def test_a_tasks_tab_follows_its_wait_until_a_delivery_resumes_it(live, open_window, shots):
    number = NUMBER + 1
    labeled = live.github.send(github.pull_request("labeled", number, label="release-on-merge")).json()
    window = open_window()
    run_id = live.wait_for_run_of("merge_gate", labeled["delivery_id"])
    window.open(f"/dags/merge_gate/runs/{quote(run_id, safe='')}/tasks/merged")
    window.open_tab()
    expect(window.frame.locator("#waits")).to_contain_text(re.compile(f"registered.*number = {number}", re.S))
    live.github.send(github.pull_request("closed", number, merged=True))
    expect(window.frame.locator("#history")).to_contain_text("Resumed merged")
    window.photograph(shots, "wait")
    window.frame.get_by_role("link", name=f"#{number}").click()
    expect(window.frame.locator(".mark text")).to_have_text(["started", "resumed"])
    window.photograph(shots, "timeline-of-wait")


@pytest.mark.ci_only
def test_airflows_refusal_of_an_answer_shows_in_the_form(live, open_window):
    window = open_window()
    question = ask(live, window, "ui_approval")
    window.frame.get_by_label("Reject").check()
    question.answer("Approve").raise_for_status()
    expect(window.frame.get_by_text("no longer open")).to_be_visible()
    window.frame.get_by_role("button", name="Respond").click()
    expect(window.frame.get_by_role("alert")).to_contain_text("already")


@pytest.mark.ci_only
def test_a_viewer_without_the_connection_is_told_what_they_lack(open_window, run_id, shots):
    window = open_window(user="viewer")
    window.open_feed()
    expect(window.frame.locator("main")).to_contain_text("takes read access to its connection")
    window.photograph(shots, "empty")

"""The feed, a delivery's page and the webhooks, inside Airflow's own UI."""

import functools
import re

import httpx
import pytest
from playwright.sync_api import expect

from webhooks_devel import github
from webhooks_devel.browser import CHROMIUM

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"), pytest.mark.ci_only]

FEED = "/plugin/webhook-deliveries/inbound-webhooks/deliveries"


def send(live, action, number, **fields):
    payload = github.pull_request(action, number, repository="browse/pages", **fields)
    return live.github.send(payload).raise_for_status().json()["delivery_id"]


def search(window, text):
    window.frame.get_by_label("Search").fill(text)
    window.frame.get_by_label("Search").press("Enter")


def test_search_paging_and_history_agree_with_the_address(live, open_window):
    for action in ("opened", "edited", "closed"):
        send(live, action, 8101)
    window = open_window()
    page, frame = window.page, window.frame
    rows, box = frame.locator("tbody tr"), frame.get_by_label("Search")
    window.open(f"{FEED}?search=8101&limit=1")
    frame.get_by_role("link", name="Older").click()
    expect(rows).to_contain_text(["edited"])
    frame.get_by_role("link", name="Newer").click()
    expect(rows).to_contain_text(["closed"])

    url = "https://github.com/browse/pages/pull/8101"
    search(window, url)
    expect(rows).to_have_count(3)
    search(window, "nothing")
    expect(frame.get_by_text("No delivery matches")).to_be_visible()
    page.reload()
    expect(box).to_have_value("nothing")
    page.go_back()
    expect(box).to_have_value(url)
    expect(rows.first).to_contain_text("Nothing was cancelled in")

    window.open_feed()
    expect(box).to_have_value("")
    page.wait_for_url(re.compile(f"{FEED}$"))
    page.go_back()
    frame.locator(".did a").first.click()
    page.wait_for_url(re.compile("/dags/[^/]+$"))
    page.go_back()
    expect(box).to_have_value(url)
    page.go_back()
    expect(box).to_have_value("8101")


def test_a_paused_dags_delivery_is_found_replayed_and_cancelled(live, open_window, shots):
    live.api.pause("browsed")
    delivery_id = send(live, "labeled", 8102, label="deploy-preview")
    window = open_window()
    frame = window.frame
    window.open(f"{FEED}?outcome=dag_paused&search=pages%238102")
    frame.get_by_role("link", name="pull_request labeled").click()
    expect(frame.locator("#cause code").first).to_have_text("airflow dags unpause browsed")

    live.api.pause("browsed", False)
    frame.get_by_role("link", name="Replay…").click()
    expect(frame.locator("#dry-run")).to_contain_text("Queued for a run")
    frame.get_by_role("button", name="Replay", exact=True).click()
    frame.get_by_role("link", name="See what came of it").click()
    expect(frame.locator("#effects")).to_contain_text("Started")
    expect(frame.locator("#subscriptions")).to_contain_text("number '8102'")
    run_id = live.wait_for_run_of("browsed", delivery_id)

    frame.get_by_role("link", name="Cancel runs…").click()
    frame.get_by_label("Only in the Dag").fill("browsed")
    expect(frame.locator("#dry-run")).to_have_count(0)
    frame.get_by_role("button", name="Dry run").click()
    expect(frame.locator("#dry-run")).to_contain_text(run_id)
    window.photograph(shots, "cancel")
    frame.get_by_role("button", name="Cancel these").click()
    frame.get_by_role("link", name="See what came of it").click()
    expect(frame.locator("#effects")).to_contain_text("as admin asked")
    live.wait_for_run("browsed", run_id, "failed")


def test_typos_the_time_zone_and_a_narrow_window(live, open_window, shots):
    delivery_id = send(live, "labeled", 8103, label="deploy-previw")
    window = open_window()
    page, frame = window.page, window.frame
    window.open(f"{FEED}?search={delivery_id}")
    time = frame.locator("time").first
    before = time.inner_text()
    # This is all that Airflow's dialog does.
    page.evaluate("localStorage.setItem('timezone', JSON.stringify('America/Denver'))")
    expect(frame.locator("#zone")).to_have_text("Times are in America/Denver")
    assert time.inner_text() != before
    page.evaluate("localStorage.removeItem('timezone')")

    size = page.viewport_size
    page.set_viewport_size({"width": 480, "height": 900})
    event = frame.get_by_text("pull_request", exact=True)
    assert event.evaluate("word => word.getClientRects().length") == 1
    event.click()
    expect(frame.locator("#cause")).to_contain_text(re.compile("browsed.*looks like a typo", re.S))
    assert frame.locator("html").evaluate("html => html.scrollWidth <= html.clientWidth")
    window.photograph(shots, "narrow")
    page.set_viewport_size(size)

    frame.get_by_label("Dag id").fill("browzed")
    frame.get_by_role("button", name="Ask about one Dag").click()
    frame.get_by_role("alert").get_by_role("link", name="browsed").click()
    expect(frame.get_by_role("heading", name="Why, for browsed")).to_be_visible()


def test_the_webhooks_have_charts_refusals_and_those_not_served(live, open_window):
    connection = {"connection_id": "webhook_unserved", "conn_type": "inbound_webhook", "password": "secret"}
    live.api.request("POST", "/connections", connection | {"extra": '{"source_type": "gitlab"}'})
    try:
        assert httpx.post(f"{live.url}/webhooks/github", json={}, trust_env=False).is_client_error
        send(live, "opened", 8104)  # Or other tests would find the webhook refusing.
        refusals = "/inbound-webhooks/api/refusals?webhook=github"
        live.wait_until("the refusal's count", lambda: live.api.http.get(refusals).json()["hours"])
        window = open_window()
        window.open(FEED.replace("webhooks/deliveries", "webhooks/webhooks"))
        served = window.frame.locator("#webhook-github")
        expect(served.locator("rect.refused").first).to_be_visible()
        expect(served.locator(".refusals")).to_contain_text("Not verified")
        expect(window.frame.locator("#webhook-unserved")).to_contain_text("airflow webhooks enable unserved")
    finally:
        live.api.http.delete("/api/v2/connections/webhook_unserved").raise_for_status()


def test_back_returns_to_the_row_and_an_ended_login_leads_to_the_login(live, open_window, request):
    for number in range(12):
        send(live, "edited", 8105, title=f"Title {number}")
    window = open_window()
    page, frame = window.page, window.frame
    # Other tests share the window.
    request.addfinalizer(functools.partial(page.set_viewport_size, page.viewport_size))
    request.addfinalizer(functools.partial(window.context.add_cookies, window.context.cookies()))
    page.set_viewport_size({"width": 1024, "height": 500})
    window.open(f"{FEED}?search=PR%208105")
    row = frame.locator("#" + frame.locator("tbody tr").nth(11).get_attribute("id"))
    row.scroll_into_view_if_needed()
    assert frame.locator("html").evaluate("html => html.scrollTop") > 0
    row.locator(".event a").click()
    expect(frame.locator("#effects")).to_be_visible()
    for number in range(8):  # They push the row down.
        send(live, "edited", 8105, title=f"Later {number}")
    page.go_back()
    expect(frame.locator("tbody tr")).to_have_count(20)
    expect(row).to_be_in_viewport()

    window.context.clear_cookies()
    frame.locator("html").evaluate("() => location.reload()")
    expect(page.locator("input[name=password]")).to_be_visible()
    window.faults[:] = [fault for fault in window.faults if "401" not in fault]

"""What the feed, a delivery's page and the webhooks say in Chromium. The test process answers for them."""

import re
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagRun
from playwright.sync_api import expect
from sqlalchemy import delete

from airflow_webhooks.core.connections.refusals import Bucket, Cause, Tally, add_refusals, hour_of
from airflow_webhooks.core.deliveries.counts import store_counts
from airflow_webhooks.core.waits.callbacks import take_call
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel import dags
from webhooks_devel.browser import CHROMIUM
from webhooks_devel.components import beside
from webhooks_devel.github import comment, pull_request, push
from webhooks_devel.waits import Try

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"), pytest.mark.ci_only]

LABELED = "github/my-org/web/pull_request/labeled"
WIDTH = 1024 - 64  # Airflow's menu takes the rest.
VIEWPORT = {"width": WIDTH, "height": 768}


@pytest.fixture
def show(tab, session, settings, monkeypatch, pytestconfig, tmp_path):
    settings(names="github", public_url="https://hooks.test")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")

    def show(path):
        session.commit()
        tab.goto(f"http://testserver/inbound-webhooks/{path}")
        if pytestconfig.option.screenshots:
            tab.screenshot(path=tmp_path / f"{re.sub('[^a-z0-9]', '-', path)}.png")
        return tab

    yield show
    tab.goto("about:blank")  # Or it would go on refreshing.


@pytest.fixture
def send(stage, scheduler):
    """Return the path of the delivery's page."""

    def send(payload, **options):
        receipt = stage.send(payload, **options)
        scheduler.step()
        return f"deliveries/{receipt.inbound_delivery_id}"

    return send


def words(page, selector="main"):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def rows_of(feed):
    return [" ".join(text.split()) for text in feed.locator(".did").all_inner_texts()]


def labeled(label, number=1, **fields):
    return pull_request("labeled", number, label=label, **fields)


def test_a_deliverys_page_leads_with_the_likeliest_cause(show, send, sync_dags, login):
    def cause(path):
        told = login("admin").get(f"/api/{path}").json()["likeliest_cause"]
        shown = words(show(path), "#cause")
        assert not told or told["message"].replace("`", "") in shown
        return shown

    by_member = WebhookMatch("github", match={"command": "/cancel", "association": "MEMBER"})
    sync_dags(
        dags.preview(
            "eu", schedule=WebhookTopic(f"{LABELED}/deploy-eu", match={"draft": False}), cancel_on=by_member
        ),
        dags.preview("us", schedule=WebhookTopic(f"{LABELED}/deploy-us")),
        dags.preview(schedule=WebhookTopic(f"{LABELED}/preview")),
    )
    assert cause(send(labeled("deploy-eu"))) == ""
    assert "typo" not in show("deliveries").content()
    sync_dags(dags.preview("a_paused", is_paused_upon_creation=True))
    assert re.search(
        "eu .* draft .* Mark the pull request as ready", cause(send(labeled("deploy-eu", draft=True)))
    )
    outsiders = send(comment("/cancel", association="NONE"))
    assert re.search("eu A cancel_on .* association .* Ask somebody whom", cause(outsiders))
    assert "preview This looks like a typo" in cause(send(labeled("previw")))
    assert re.search(
        r"unpause a_paused\. .* replay record:\d+ --dag-id a_paused\.", cause(send(labeled("docs")))
    )


def test_a_paused_dag_that_is_newer_than_the_delivery_is_not_blamed(show, send, sync_dags):
    sync_dags(dags.preview(schedule=WebhookTopic(f"{LABELED}/preview")))
    mistyped = send(labeled("previw"))
    sync_dags(dags.preview("a_paused", is_paused_upon_creation=True))
    page = show(mistyped)
    assert "preview This looks like a typo" in words(page, "#cause")
    assert "a_paused" not in words(page, "#cause")
    assert "When the delivery came, it did not yet" in page.content()


def test_a_delivery_whose_run_was_deleted_says_that_it_started_one(show, send, sync_dags, session):
    sync_dags(dags.preview())
    path = send(labeled("go"))
    session.execute(delete(DagRun))
    assert "Why nothing has happened" not in words(show(path))
    assert words(show(path), "#effects") == "What it did Started a run, since deleted, of preview"
    assert words(show("deliveries"), ".did") == "Started a run, since deleted, of preview"


def test_the_feed_tells_what_each_delivery_did_and_fits_a_small_window(show, send, sync_dags, stage):
    skipping = {"cancel_on": [dags.PUSHED], "cancel_state": "skipped"}
    topic, rule = WebhookTopic(f"{LABELED}/deploy-preview"), {"trigger_rule": "all_done"}
    sync_dags(dags.preview(schedule=topic, deploy=skipping, default_args=rule))
    send(labeled("deploy-preview"))
    send(pull_request("synchronize"))
    send(pull_request("closed"))
    send(labeled("deploy-previw"))
    send(labeled("W" * 50, repository=f"my-org/{'w' * 100}"))
    page = show("deliveries")
    assert rows_of(page) == [
        "",
        "near miss of preview",
        "Cancelled the run of preview",
        "Skipped the task deploy of preview",
        "Started the run of preview",
    ]
    link = page.get_by_role("link", name="the run").last
    expect(link).to_have_attribute("href", re.compile("^/dags/preview/runs/."))
    expect(link).to_have_attribute("title", stage.runs()[0].run_id)
    assert page.locator(".scroll").evaluate("table => table.scrollWidth <= table.clientWidth")

    page.get_by_label("Search").fill(page.locator("td.id").first.text_content()[:8])
    page.get_by_label("Search").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_the_search_finds_what_people_type(show, send):
    pushed = push("fix/search", repository="my-org/api")
    pushed["commits"].insert(0, pushed["commits"][0] | {"id": "abc1234" + "0" * 33})
    of_push, of_label = send(pushed), send(labeled("go", 41))
    wanted = {"PR 41": of_label, "web": of_label, "api": of_push, "fix/search": of_push, "abc1234": of_push}
    for typed, path in wanted.items():
        found = show(f"deliveries?search={typed}").locator("tbody .event a")
        expect(found).to_have_attribute("href", re.compile(f"/{path}$"))


def test_a_marker_and_a_group_show(show, send, sync_dags):
    sync_dags(dags.preview(webhook_runs=PerKey(until={"label": "done"}, group="loads")))
    part = send(labeled("part"))
    assert words(show("deliveries"), ".did") == "Waits for a marker to start preview"
    marker = send(labeled("done"))
    assert re.search("loads", words(show(part), "#subscriptions"))
    assert [show(path).locator("#subscriptions .badge").count() for path in (part, marker)] == [0, 1]


def test_calls_and_a_gate_with_about_show_as_other_waits_do(show, send, sync_dags, stage, session):
    sync_dags(dags.preview())
    send(labeled("go", 1))
    send(labeled("go", 2))
    called, gated = (Try(stage.task_instances(run, "deploy")[0].id).start() for run in stage.runs())
    wait = called.register_callback({"$.status": ["done"]}).park().wait
    gated.register_gate(until=dags.CLOSED, fail_on=dags.PUSHED, about="my-org/web#9").park()
    with beside(session):
        for status in ("running", "done"):
            take_call(wait, {"status": status}, timezone.utcnow())
    send(pull_request("synchronize", 9))
    assert rows_of(show("deliveries"))[:3] == [
        "Failed the task deploy of preview",
        "Resumed the task deploy of preview",
        "Missed the match of its wait in preview",
    ]


def test_a_refresh_says_that_airflow_does_not_answer(show, stage, sync_dags, scheduler):
    sync_dags(dags.preview())
    page = show(f"deliveries/{stage.send(labeled('go')).inbound_delivery_id}")
    page.evaluate("() => { window.fetch = () => Promise.reject(new TypeError('Failed to fetch')) }")
    expect(page.locator(".stale")).to_contain_text("This page is out of date. Airflow does not answer.")


def test_a_webhook_that_refuses_most_requests_warns(show, send, session, login):
    now = timezone.utcnow()
    add_refusals({Bucket("github", hour_of(now), Cause.NOT_VERIFIED): Tally(20, now)}, session=session)
    send(pull_request("opened"))
    warning = "It refused 20 requests in the last day, and has accepted only 1 since."
    assert f"github refusing {warning}" in words(show("webhooks"))
    assert login("admin").get("/api/webhooks").json()["webhooks"][0]["refusal_warning"] == warning
    for number in (2, 3, 4):
        send(pull_request("opened", number))
    assert words(show("webhooks"), "h2") == "github ready"


def test_each_number_in_a_legend_is_what_its_link_lists(show, stage, sync_dags, session):
    def label(number, hours):
        stage.send(labeled("go", number), received_at=timezone.utcnow() - timedelta(hours=hours))

    sync_dags(dags.preview(is_paused_upon_creation=True))
    label(1, 200)
    label(2, 50)
    sync_dags(dags.preview("active"))
    label(3, 5)
    session.commit()
    store_counts(lambda: None)
    label(4, 5)  # Recovered after its hour was counted.
    links = show("webhooks").locator(".legend a").evaluate_all("all => all.map(a => [a.text, a.search])")
    listed = [show(f"deliveries{query}").locator("tbody tr").count() for _, query in links]
    assert [int(number) for number, _ in links] == listed == [2, 2, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("deliveries?since=noon", "since: 'noon' will not do. Give a time such as 2026-03-01T09:30."),
        ("deliveries/8f1c", "Give the number of a record"),
        ("replay?dag_id=%20", "Give a Dag's id."),
    ],
)
def test_a_mistake_in_an_address_is_told_in_plain_words(show, path, said):
    assert said in words(show(path))

import html
import re
import subprocess
import sys
from datetime import UTC, datetime
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from airflow.models.hitl import HITLDetail
from airflow.sdk import DAG
from sqlalchemy import delete

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.ui import answers
from airflow_webhooks.core.ui.lanes import MAX_TASKS
from webhooks_devel import dags, github

MARKUP = "\"'><img src=x onerror=alert(1)>"


@pytest.fixture
def page(login, session):
    return lambda path, **params: login("admin").get(path, params=params or None).raise_for_status().text


def link(text, containing):
    addresses = map(html.unescape, re.findall(r'href="([^"]*)"', text))
    return next(address for address in addresses if containing in address)


def follow(page, address):
    return page(f"http://testserver{address}")


def test_a_senders_text_stays_text_on_every_page(page, stage, sync_dags, scheduler):
    sync_dags(dags.preview(cancel_on=[dags.WebhookMatch("github", match={"label": MARKUP, "action": "x"})]))
    payload = github.pull_request("labeled", label=MARKUP, repository=f"my-org/{MARKUP}", sender=MARKUP)
    number = stage.send(payload, delivery_id=MARKUP).inbound_delivery_id
    scheduler.step(timers=True)
    for text in (
        page("/deliveries"),
        page("/deliveries", webhook=MARKUP, delivery_id=MARKUP, correlation_key=MARKUP),
        page(f"/deliveries/{number}"),
        page("/timeline", correlation_key=f"my-org/{MARKUP}#1"),
        page("/dag", dag_id="preview"),
        page("/run", dag_id="preview", run_id=stage.runs()[0].run_id),
    ):
        assert "&lt;img src=x onerror=alert(1)&gt;" in text
        assert "<img" not in text


def test_pages_may_load_only_from_airflow_and_be_framed_only_by_it(login, session):
    for answer in (login("admin").get("/deliveries"), login(None).get("/deliveries")):
        policy = dict(part.split(maxsplit=1) for part in answer.headers["Content-Security-Policy"].split(";"))
        assert (policy["default-src"], policy["frame-ancestors"]) == ("'none'", "'self'")
        assert set(policy.values()) == {"'none'", "'self'"}


def test_odd_keys_and_run_ids_survive_in_links(page, stage, sync_dags, trigger_run, scheduler, conf_vars):
    conf_vars({("scheduler", "allowed_run_id_pattern"): ".+"})
    run_id, branch = "a b/c+d:e#f?g&h%41", "fix/a+b #1&c%41"
    sync_dags(dags.preview(cancel_on=[dags.WebhookMatch("github", correlation_key_conf="pr")]))
    trigger_run("preview", run_id=run_id, conf={"pr": f"my-org/web:{branch}"})
    stage.send(github.push(branch))
    scheduler.step(timers=True)
    timeline = follow(page, link(page("/deliveries"), "correlation_key="))
    assert "Cancelled" in timeline
    address = urlsplit(link(timeline, "/runs/"))
    assert [unquote(part) for part in address.path.split("/")] == ["", "dags", "preview", "runs", run_id]
    assert "Cancelled the run" in page("/run", dag_id="preview", run_id=run_id)


def test_the_next_page_keeps_the_filters_and_their_zone(page, stage):
    for hour in (10, 11, 12, 13):
        stage.send(
            github.push(), delivery_id=f"at-{hour}", received_at=datetime(2026, 1, 5, hour, tzinfo=UTC)
        )
    first = page("/deliveries", since="2026-01-05T12:00", tz="Europe/Berlin", limit=2)
    assert set(re.findall(r"at-\d+", first)) == {"at-13", "at-12"}
    assert 'value="2026-01-05T12:00:00"' in first
    older = link(first, "cursor=")
    assert parse_qs(urlsplit(older).query)["tz"] == ["Europe/Berlin"]
    assert set(re.findall(r"at-\d+", follow(page, older))) == {"at-11"}


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe", "/etc/passwd", "x" * 300])
def test_an_unknown_zone_is_refused(login, session, zone):
    answer = login("admin").get("/deliveries", params={"tz": zone})
    assert (answer.status_code, "tz: " in answer.text) == (422, True)


def test_empty_states_say_what_to_do(page, login, settings):
    assert "airflow webhooks send-test github" in page("/deliveries")
    assert "clear the filters" in page("/deliveries", outcome="early")
    assert "Enter a whole correlation key" in page("/timeline", correlation_key="nothing")
    assert "schedule=WebhookTopic" in page("/dag", dag_id="plain")
    assert "Its page says why" in page("/run", dag_id="plain", run_id="r")
    assert "wait_for_webhook" in page(
        "/task", dag_id="plain", run_id="r", task_id="t", map_index="{MAP_INDEX}"
    )
    assert "read access to its connection" in login("viewer").get("/deliveries").text
    settings(names="")
    assert "airflow webhooks add" in page("/deliveries")


def test_a_dags_tab_has_its_topics_and_conditions_and_what_stands_in_their_way(page, story, settings):
    tab = page("/dag", dag_id="preview")
    assert all(
        word in tab for word in (dags.LABELED.name, "<b>closed</b>", "<b>synchronize</b>", "<code>pr<")
    )
    assert "paused" not in tab
    assert "The Dag is paused" in page("/dag", dag_id="hush_paused")
    settings(names="gitlab")
    assert ">not served<" in page("/dag", dag_id="preview")


def test_a_runs_tab_outlives_the_records_of_its_deliveries(page, story, session):
    session.execute(delete(inbound_delivery))
    session.commit()
    assert page("/run", dag_id="preview", run_id=story.run_id).count("record has been cleaned") == 3


def test_the_timeline_of_a_large_run_keeps_the_task_that_was_cancelled(page, stage, sync_dags, scheduler):
    with DAG("wide", schedule=dags.LABELED) as dag:
        for number in range(MAX_TASKS + 2):
            dags.Work(task_id=f"a{number}")
        dags.Work(task_id="zz", cancel_on=[dags.PUSHED], cancel_state="skipped")
    sync_dags(dag)
    for number, action in enumerate(["labeled", *["edited"] * 6, "synchronize"]):
        stage.send(github.pull_request(action, label="x", title=str(number)))
        scheduler.step(timers=True)
    text = page("/timeline", correlation_key="my-org/web#1")
    assert text.count('<div class="task"') == MAX_TASKS
    assert re.findall(r'class="mark (\w+)"', text) == ["started", "skipped"]
    assert (text.count('class="card"'), text.count("<b><bdi>edited")) == (2, 6)
    assert "only some of their tasks" in text


def test_a_question_is_shown_to_its_readers_and_open_to_its_editors(
    login, session, stage, sync_dags, trigger_run, monkeypatch
):
    sync_dags(dags.preview(schedule=None))
    run = trigger_run("preview")
    [ti] = stage.task_instances(run, "deploy")
    ti.state = "running"
    params = {MARKUP: {"value": f"</textarea>{MARKUP}", "description": MARKUP, "schema": {}}}
    session.add(HITLDetail(ti_id=ti.id, subject=MARKUP, body=MARKUP, options=[MARKUP], params=params))
    session.commit()
    monkeypatch.setattr(answers, "open_request", lambda ti, session: ti.hitl_detail)
    address = {"dag_id": "preview", "run_id": run.run_id, "task_id": "deploy"}
    editor, reader, other = (
        login(u).get("/task", params=address).text for u in ("admin", "author", "no_questions")
    )
    assert ("Respond" in editor, "disabled" in editor, "<img" in editor) == (True, False, False)
    assert "<fieldset data-keep disabled>" in reader
    assert "onerror" not in other


def test_loading_the_plugin_imports_no_page():
    code = "import sys, airflow_webhooks.core.plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    ours = {name for name in loaded.split() if re.match(r"airflow_webhooks\.core\.(ui|rest)\.", name)}
    assert ours == {"airflow_webhooks.core.ui.views"}


def test_a_runs_tab_says_when_its_cancel_is_over(page, stage, sync_dags, scheduler):
    sync_dags(dags.preview())
    for action in ("labeled", "closed"):
        stage.send(github.pull_request(action))
        scheduler.step()
    (run,) = stage.runs()
    assert "no longer cancelled" not in page("/run", dag_id="preview", run_id=run.run_id)
    stage.clear(run)
    scheduler.step(2)
    assert "no longer cancelled" in page("/run", dag_id="preview", run_id=run.run_id)

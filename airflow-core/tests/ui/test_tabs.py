"""What the tabs and the timeline say, read from their HTML."""

import html
import json
import re
import uuid
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.models.hitl import HITLDetail
from airflow.sdk import DAG, Asset, task
from sqlalchemy import insert, update

from airflow_webhooks.core import poll_window
from airflow_webhooks.core.db.tables import inbound_wait
from airflow_webhooks.core.ui.lanes import cut_run_id
from airflow_webhooks.sdk import Glob, PerKey, WaitForWebhookOperator, WebhookMatch
from airflow_webhooks.shared.features import FORM_NOTE
from webhooks_devel import dags, github
from webhooks_devel.records import insert_deliveries
from webhooks_devel.waits import Try

KEY = "my-org/web#1"


@pytest.fixture
def page(login, session, settings, monkeypatch):
    settings(names="github")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")

    def page(path, user="admin", **params):
        session.commit()
        return login(user).get(path, params=params).raise_for_status().text

    return page


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", markup.partition("<main")[2])).split())


def of(run, **more):
    return {"dag_id": run.dag_id, "run_id": run.run_id, **more}


def test_a_cleared_run_has_a_bar_up_to_its_cancel_and_another_since(page, sync_dags, send, stage, scheduler):
    sync_dags(dags.preview())
    send("labeled")
    [run] = stage.runs()
    stage.put(run, {"deploy": "running"})
    send("closed")
    stage.clear(run)
    scheduler.step(2)
    stage.put(run, {"deploy": "running"})
    timeline = page("/timeline", correlation_key=KEY)
    assert re.findall(r'class="bar (\w+)', timeline) == [*["failed", "running"] * 2, "skipped"]
    assert ">cleared<" in timeline
    told = words(page("/run", **of(run)))
    assert re.search("Started.*Cancelled.*no longer cancelled.*was cleared. The run is now running", told)


def test_a_run_with_the_id_of_a_deleted_one_has_none_of_its_history(
    page, login, sync_dags, trigger_run, make_wait, send, stage, session, scheduler
):
    sync_dags(dags.preview(schedule=None))
    old = trigger_run("preview", run_id="again", conf={"pr": KEY})
    scheduler.step()
    make_wait(old, match={"action": "edited"})
    send("edited")
    closed = send("closed").inbound_delivery_id
    assert all(word in page("/run", **of(old)) for word in ("Resumed", "Cancelled", 'id="waits"'))
    session.delete(old)
    session.commit()
    new = trigger_run("preview", run_id="again")
    assert "No delivery has started" in page("/run", **of(new))
    assert "is not waiting for anything" in page("/task", **of(new, task_id="deploy"))
    timeline = page("/timeline", correlation_key=KEY)
    assert (timeline.count("(deleted since)"), "/runs/again" in timeline) == (2, False)
    explanation = login("admin").get(f"/api/deliveries/{closed}").json()["explanation"]
    assert [f["reason"] for f in explanation if f["kind"] == "cancel" and f["run_id"]] == ["run_gone"]


def test_a_runs_tab_names_its_key_to_readers_of_its_asset_events_and_who_cancelled(
    page, login, sync_dags, send, stage, scheduler
):
    sync_dags(dags.preview())
    send("labeled")
    login("admin").post("/api/cancels", json={"webhook": "github", "key": KEY}).raise_for_status()
    scheduler.step()
    told = page("/run", "viewer", **of(stage.runs()[0]))
    assert (f"About {KEY}" in words(told), "timeline?" in told) == (True, False)
    assert "Cancelled the run, as admin asked" in words(told)
    assert "cancelled by admin" in page("/timeline", correlation_key=KEY)


def test_the_tabs_lead_those_who_may_to_a_replay_and_a_cancel(page, login, sync_dags, send, stage):
    def buttons(path, user):
        found = re.findall(
            r'class="button"[^>]*href="/plugin/webhook-deliveries([^"]*)', page(path, user, **run)
        )
        return [words(login(user).get(f"http://testserver{html.unescape(url)}").text) for url in found]

    sync_dags(dags.preview())
    send("labeled")
    run = of(stage.runs()[0])
    [cancel] = buttons("/run", "admin")
    assert f"Cancel the run {run['run_id']}" in cancel
    assert buttons("/run", "integrator") == []
    assert "You may not cancel" in page("/run", "integrator", **run)
    assert "You may not cancel" in page("/timeline", "integrator", correlation_key=KEY)
    stage.runs()[0].state = "failed"
    [replay] = buttons("/run", "admin")
    assert f"yes {KEY}" in replay
    catch_up, cancel = buttons("/dag", "admin")
    assert ("catch up" in catch_up, "Cancel the runs about a key" in cancel) == (True, True)
    assert buttons("/run", "integrator") == buttons("/dag", "integrator") == []


@pytest.mark.parametrize(
    ("user", "lacks"), [("integrator", ""), ("author", ", and read access to the connection webhook_github")]
)
def test_a_tab_says_once_why_it_has_no_buttons(user, lacks, page, sync_dags, send, stage):
    def told(path):
        return re.findall(r"You may not (.*?)\.", words(page(path, user, **of(run))))

    sync_dags(dags.preview())
    send("labeled")
    [run] = stage.runs()
    assert told("/dag") == [f"replay or cancel: that takes permission to trigger and edit runs{lacks}"]
    assert told("/run") == [f"cancel: that takes permission to edit runs{lacks}"]
    run.state = "failed"
    assert told("/run") == [f"replay: that takes permission to trigger runs{lacks}"]


def test_a_dags_tab_shows_how_its_schedule_is_joined_and_the_routes_to_it(page, sync_dags, monkeypatch):
    route = {"topic": "github/hush/web/push", "asset": "s3://site/"}
    connection = {"conn_type": "inbound_webhook", "password": "secret", "extra": {"asset_routes": [route]}}
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))
    site = Asset("site", uri="s3://site/")
    sync_dags(dags.preview(schedule=(dags.LABELED & dags.SYNCHRONIZED) | site | Asset("other")))
    told = words(page("/dag", dag_id="preview"))
    assert re.search(
        "Any one of these All of these.*labeled.*synchronize.*asset site An asset route of github updates it "
        "on github/hush/web/push. The asset other No asset route",
        told,
    )
    assert "Warning: This Dag's schedule puts several deliveries in one run" in told
    limited = words(page("/dag", "author", dag_id="preview"))
    assert ("An asset route of github updates it." in limited, "hush" in limited) == (True, False)


def test_a_dags_tab_says_all_that_keeps_it_from_starting(page, login, sync_dags, send, break_file, session):
    def reasons():
        session.commit()
        blockers = login("admin").get("/api/topics", params={"dag_id": "preview"}).json()["blockers"]
        return [blocker["reason"] for blocker in blockers if blocker["reason"] != "no_scheduler"]

    sync_dags(dag := dags.preview(max_active_runs=1))
    send("labeled")
    assert reasons() == []
    send("labeled", number=2)
    assert reasons() == ["max_active_runs"]
    break_file(dag)
    session.execute(update(DagModel).values(is_paused=True))
    assert reasons() == ["dag_has_import_errors", "dag_paused"]
    told = page("/dag", dag_id="preview")
    assert all(text in told for text in ("<code>airflow dags list-import-errors</code>", dags.LABELED.name))


@pytest.mark.airflow("3.4")
def test_a_dags_tab_says_that_it_is_draining(page, sync_dags, session):
    sync_dags(dags.preview())
    session.execute(update(DagModel).values(is_draining=True))
    assert "The Dag is draining" in page("/dag", dag_id="preview")


def test_a_dags_tab_lists_the_waits_and_gates_of_its_file(page, sync_dags):
    green = WebhookMatch("github", events=["check_run"], key="head_sha")
    with DAG("declares", schedule=dags.LABELED) as dag:
        WaitForWebhookOperator(
            task_id="a", until=green, skip_on=dags.CLOSED, for_each={"workflow": "{{ w }}"}
        )
        match = {"number": "{{ n }}", "label": [Glob("x*"), "y"]}
        WaitForWebhookOperator(task_id="b", webhook="github", events=["issues"], match=match, timeout=600)
        WaitForWebhookOperator.partial(task_id="c", webhook="gitlab").expand(match=[{"number": 1}])
        task.webhook_wait(task_id="d")(lambda: None)()
    sync_dags(dag)
    told = words(page("/dag", dag_id="declares"))
    for expected in (
        "a until event = check_run from github about the same head_sha skip_on event = pull_request",
        "for_each workflow: {{ w }} the default",
        "b event = issues label = Glob('x*') or y number = {{ n }} from github 10 min",
        "c a delivery from gitlab not served",
        "d It is told as it runs.",
    ):
        assert expected in told


def test_a_dags_tab_says_until_when_a_key_waits(page, sync_dags, send, stage):
    sync_dags(
        dags.preview(webhook_runs=PerKey(debounce=timedelta(hours=1))),
        dags.preview("in_turn", webhook_runs=PerKey(overlap="queue")),
    )
    send("labeled", label="a")
    send("labeled", label="b")
    assert re.search(
        rf"{KEY} 2 Each waits for its key to be quiet \d{{4}}-", words(page("/dag", dag_id="preview"))
    )
    assert f"{stage.runs('in_turn')[0].run_id} ends" in words(page("/dag", dag_id="in_turn"))


def test_an_open_wait_comes_before_any_number_of_newer_ones(page, make_wait, stage, session):
    run = make_wait()
    [row] = stage.rows(inbound_wait)
    over = {name: value for name, value in row._asdict().items() if name != "id"} | {"state": "ended"}
    session.execute(insert(inbound_wait), [over | {"token": uuid.uuid4()} for _ in range(60)])
    assert re.findall(r'class="badge (\w+)', page("/run", **of(run))) == ["registered", *["ended"] * 49]


@pytest.mark.airflow("3.4")
def test_each_pass_of_a_loop_is_shown_by_itself(page, sync_dags, trigger_run, stage, scheduler):
    from webhooks_devel.loops import GO_ON, LoopingRun, looping_dag

    sync_dags(looping_dag(cancel_on=None))
    loop = LoopingRun(trigger_run("looping"), stage, scheduler)
    for number in (1, 2):
        work = Try(loop.begin("work")).register(match={"label": f"round-{number}"}).park()
        receipt = stage.send(github.pull_request("labeled", label=f"round-{number}"))
        loop.report(work.start().id)
        loop.report(loop.begin("gate"), **GO_ON)
    first, second, _ = loop.instances("work")

    def tab(ti):
        region = {"region_id": str(ti.region_id), "region_index": ti.region_index}
        return page("/task", **of(loop.run, task_id="work"), **region)

    assert [set(re.findall(r"round-\d", tab(ti))) for ti in (first, second)] == [{"round-1"}, {"round-2"}]
    assert '<b aria-current="true">Pass 3' in page("/task", **of(loop.run, task_id="work"))
    for text in (page("/run", **of(loop.run)), page("/timeline", correlation_key=KEY)):
        links = set(re.findall(r'/tasks/work([^"]*)"[^>]*>work, pass ([12])', html.unescape(text)))
        assert links == {(f"?region_id={first.region_id}&region_index={n}", str(n)) for n in (1, 2)}
    assert '/tasks/work"' not in page(f"/deliveries/{receipt.inbound_delivery_id}")


@pytest.fixture
def asking(sync_dags, trigger_run, stage, session, monkeypatch):
    """The address of a task that polls, and its request."""
    monkeypatch.setattr(poll_window, "has_xcom", lambda *_, session: True)
    sync_dags(dags.preview(schedule=None))
    run = trigger_run("preview")
    stage.put(run, {"deploy": "running"})
    [ti] = stage.task_instances(run, "deploy")
    request = HITLDetail(
        ti_id=ti.id, subject="Go on?", body=f"All green.\n\n{FORM_NOTE}(x).", options=["Yes"]
    )
    session.add(request)
    return run, request


def test_the_tabs_of_a_dag_and_a_run_lead_to_the_form_which_outlasts_the_window(page, asking, stage):
    run, _ = asking
    for path in ("/dag", "/run"):
        assert '/tasks/deploy/plugin/webhooks-task_instance"' in page(path, **of(run))
        assert "Go on?" not in page(path, "no_questions", **of(run))
    polling = page("/task", **of(run, task_id="deploy"))
    assert '<p class="prose">All green.</p>' in polling
    stage.put(run, {"deploy": "awaiting_input"})
    parked = page("/task", **of(run, task_id="deploy"))
    assert re.search("<form.*?>", polling, re.S)[0] in parked
    assert "The poll window has closed" in parked


@pytest.mark.parametrize(
    ("user", "told"),
    [(None, "Timed out, default used: Yes,"), ({"id": "1", "name": "ana"}, "Answered Yes by ana,")],
)
def test_a_default_is_not_called_an_answer(page, asking, user, told):
    run, request = asking
    request.chosen_options, request.responded_by, request.responded_at = ["Yes"], user, timezone.utcnow()
    assert told in words(page("/task", **of(run, task_id="deploy")))


def test_no_number_of_idle_deliveries_pushes_a_run_off_the_timeline(page, sync_dags, send, session):
    sync_dags(dags.preview())
    send("labeled")
    now = timezone.utcnow()
    idle = {"webhook": "github", "outcome": "early", "delivery_id": None, "correlation_key": KEY}
    insert_deliveries(
        (idle | {"event": "check_run", "received_at": now} for _ in range(230)), session=session
    )
    send("closed")
    timeline = page("/timeline", correlation_key=KEY)
    assert re.findall(r'class="mark (\w+)"', timeline) == ["started", "failed"]
    assert re.search(
        "Cancelled the run.*200 deliveries that changed no run: 200 . check_run.*Started.*are left out",
        words(timeline),
    )


def test_earlier_pages_of_a_timeline_have_each_other_delivery_once(page, sync_dags, send):
    sync_dags(dags.preview())
    sent = [
        send(action, label=str(n)).inbound_delivery_id for n, action in enumerate(["labeled", "edited"] * 3)
    ]
    first = page("/timeline", correlation_key=KEY, limit=2)
    [cursor] = re.findall(r"cursor=([\d-]+)", first)
    second = page("/timeline", correlation_key=KEY, limit=2, cursor=cursor)
    assert list(map(int, re.findall(r'id="delivery-(\d+)', first + second))) == sent[::-1]


@pytest.mark.parametrize(
    "labels",
    [
        {"short": "short"},
        {"asset_triggered__web-41:2027-01-01T20:00:00.123456+00:00_aaaaaaaa": "…web-41:2027-01-01T20:00:…"},
        {
            "asset_triggered__web-41:2027-01-01T20:00:00.123456+00:00_aaaaaaaa": "…20:00:00.123456+00:00_aa…",
            "asset_triggered__web-41:2027-01-01T20:07:00.123456+00:00_bbbbbbbb": "…20:07:00.123456+00:00_bb…",
            "manual__2027-01-01T20:00:00.123456+00:00": "manual__2027-01-01T20:00…",
        },
        {"x" * 40 + "1": "…" + "x" * 23 + "1", "x" * 40 + "2": "…" + "x" * 23 + "2"},
    ],
)
def test_run_ids_are_cut_where_they_differ(labels):
    assert {run_id: cut_run_id(run_id, labels) for run_id in labels} == labels

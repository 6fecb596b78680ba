import json
from datetime import UTC, datetime, timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import Connection

from airflow_webhooks.core.connections.refusals import Bucket, Cause, Tally, add_refusals, hour_of
from airflow_webhooks.core.db.tables import StartOutcome
from airflow_webhooks.core.diagnostics.feed import RECORDED_OUTCOMES
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.recovery.asking import recover_all
from airflow_webhooks.core.ui.wording import OUTCOMES, PER_KEY
from airflow_webhooks.sdk import Glob, Not, PerKey
from webhooks_devel import dags, github
from webhooks_devel.code_hosts import GitHubHost
from webhooks_devel.components import beside


@pytest.fixture
def get(login, session):
    return lambda path, **params: login("admin").get(f"/api{path}", params=params).raise_for_status().json()


def test_a_delivery_has_its_effects_requests_and_explanation(get, story):
    found = get(f"/deliveries/{story.synchronize}", dag_id="preview")
    assert (found["delivery_id"], found["outcome"]) == ("guid-synchronize", "cancel_requested")
    assert "github/my-org/web/pull_request/synchronize" in found["topics"]
    assert [(e["kind"], e["dag_id"], e["task_id"], e["state"]) for e in found["effects"]] == [
        ("cancelled_task", dag_id, "deploy", "skipped") for dag_id in ("hush_dag", "preview")
    ]
    request = found["requests"][-1]
    assert (request["dag_id"], request["state"]) == ("preview", "applied")
    assert [task["run_id"] for task in request["result"]["task_instances"]] == [story.run_id]
    assert {finding["dag_id"] for finding in found["explanation"]} == {"preview"}
    assert "task_cancelled" in {finding["reason"] for finding in found["explanation"]}


def test_no_payload_is_returned(get, stage):
    receipt = stage.send(github.pull_request(title="only in the payload"))
    found = [get("/deliveries"), get(f"/deliveries/{receipt.inbound_delivery_id}")]
    assert found[1]["payload_form"] == "full"
    assert "only in the payload" not in json.dumps(found)


@pytest.mark.parametrize(
    ("filters", "numbers"),
    [
        ({"webhook": "", "outcome": "", "since": "", "cursor": ""}, [3, 2, 1]),
        ({"correlation_key": " MY-ORG/Web#2\n"}, [2]),
        ({"delivery_id": " guid 1+/# "}, [1]),
        ({"outcome": "accepted"}, []),
        ({"since": "2026-03-02"}, [3, 2]),
        ({"until": "2026-03-02T01:00:00+01:00"}, [1]),
    ],
)
def test_filters_take_values_as_people_paste_them(get, stage, filters, numbers):
    for number in (1, 2, 3):
        received_at = datetime(2026, 3, number, tzinfo=UTC)
        stage.send(
            github.pull_request(number=number), delivery_id=f"guid {number}+/#", received_at=received_at
        )
    assert [int(d["attributes"]["number"]) for d in get("/deliveries", **filters)["deliveries"]] == numbers


@pytest.mark.parametrize("name", ["deliveries", "conditions"])
def test_pages_add_up_to_the_whole_list(get, story, name):
    whole, paged, cursor = get(f"/{name}")[name], [], ""
    while cursor is not None:
        page = get(f"/{name}", limit=2, cursor=cursor)
        paged, cursor = paged + page[name], page["next_cursor"]
    assert paged == whole
    assert len(whole) > 3


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("deliveries?outcome=acepted", "accepted"),
        ("deliveries?since=yesterday", "since"),
        ("deliveries?since=0001-01-01T00:00:00%2B14:00", "1970"),
        ("deliveries?limit=100000", "200"),
        ("deliveries?cursor=abc", "not a cursor"),
        ("deliveries?delivery_id=a%00", "NUL"),
        ("deliveries/99999999999999999999", "inbound_delivery_id"),
    ],
)
def test_bad_input_is_refused_with_its_cause(login, session, address, cause):
    for prefix, content_type in {"/api": "application/json", "": "text/html"}.items():
        answer = login("admin").get(f"{prefix}/{address}")
        assert answer.status_code in (400, 422)
        assert cause in answer.text
        assert answer.headers["Content-Type"].startswith(content_type)


def test_conditions_are_in_canonical_form(get, story):
    assert get("/conditions", dag_id="preview", task_id="deploy", webhook="github")["conditions"] == [
        {
            "dag_id": "preview",
            "task_id": "deploy",
            "cancel_state": "skipped",
            "webhook": "github",
            "events": ["pull_request"],
            "match": {"action": ["synchronize"]},
            "key": None,
            "correlation_key_conf": None,
        }
    ]


def test_topics_come_with_their_filters_and_keys(get, login, sync_dags):
    filtered = dags.WebhookTopic(dags.LABELED.name, match={"sender": Not(Glob("*[bot]"))}, key="head_sha")
    sync_dags(dags.preview("hush_dag", schedule=filtered | dags.SYNCHRONIZED))
    assert [(t["topic"], t["match"], t["key"]) for t in get("/topics", dag_id="hush_dag")["topics"]] == [
        (filtered.name, {"sender": [{"not": [{"glob": "*[bot]"}]}]}, ["head_sha"]),
        (dags.SYNCHRONIZED.name, {}, None),
    ]
    assert "Not(Glob(" in login("admin").get("/dag", params={"dag_id": "hush_dag"}).text
    nothing = {"topics": [], "schedule": None, "blockers": []}
    assert login("author").get("/api/topics", params={"dag_id": "hush_dag"}).json() == nothing


def test_webhooks_that_are_not_served_say_why_and_refusals_show(get, session):
    session.add(Connection("webhook_gitlab", "inbound_webhook", password="secret"))
    now = timezone.utcnow()
    buckets = [("github", Cause.NOT_VERIFIED), ("other", Cause.UNKNOWN_NAME)]
    add_refusals({Bucket(name, hour_of(now), why): Tally(3, now) for name, why in buckets}, session=session)
    session.commit()
    found = get("/webhooks")
    served, closed = found["webhooks"]
    assert (served["state"], served["is_refusing"], served["refusals"][0]["last_day"]) == ("served", True, 3)
    assert (closed["state"], closed["source_type"], closed["ok"]) == ("not_enabled", "gitlab", False)
    assert "airflow webhooks enable gitlab" in closed["problems"][0]
    assert [one["cause"] for one in found["other_refusals"]] == ["unknown_name"]
    assert [(one["webhook"], one["cause"]) for one in get("/refusals")["hours"]] == buckets
    assert len(get("/refusals", webhook="github")["hours"]) == 1


def test_webhooks_come_with_their_status_and_no_secret(get, stage, settings, monkeypatch):
    settings(names="github,jira")
    connection = {"conn_type": "inbound_webhook", "password": github.SECRET}
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))
    stage.send(github.push())
    ready, lacking = found = get("/webhooks")["webhooks"]
    assert (ready["ok"], ready["url"]) == (True, "http://testserver/webhooks/github")
    assert ready["last_received_at"] == get("/deliveries")["deliveries"][0]["received_at"]
    assert (lacking["ok"], lacking["last_received_at"]) == (False, None)
    assert "airflow webhooks add jira" in lacking["problems"][0]
    assert github.SECRET not in json.dumps(found)


def test_a_webhook_says_how_its_recovery_stands(get, session, monkeypatch):
    with GitHubHost(lambda *_: 200) as host:
        connection = {"conn_type": "inbound_webhook", "password": github.SECRET, "extra": host.extras}
        monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))
        missed = host.send(github.push(), status=503)
        with beside(session):
            recover_all(lambda: None)
    (webhook,) = get("/webhooks")["webhooks"]
    (hook,) = webhook["recovery"]["hooks"]
    assert (hook["url"], hook["last_error"], hook["counts"]["recovered"]) == (
        host.extras["hook_url"],
        None,
        1,
    )
    assert [(one["delivery_id"], one["event"]) for one in hook["asked"]] == [(missed.delivery_id, "push")]
    assert host.extras["hook_token"] not in json.dumps(webhook)


def test_openapi_describes_the_routes_and_every_outcome(get):
    document = get("/openapi.json")
    assert document["servers"] == [{"url": "/inbound-webhooks"}]
    parameters = {p["name"]: p for p in document["paths"]["/api/deliveries"]["get"]["parameters"]}
    assert set(parameters["outcome"]["schema"]["anyOf"][0]["enum"]) == set(RECORDED_OUTCOMES) == set(OUTCOMES)


def test_a_dags_waiting_keys_are_in_the_api_and_on_its_tab(get, login, sync_dags, stage, scheduler):
    sync_dags(dags.preview(webhook_runs=PerKey(debounce=timedelta(minutes=1))))
    for label in "ab":
        stage.send(github.pull_request("labeled", 7, label=label))
    scheduler.step()
    found = get("/runs-per-key", dag_id="preview")
    assert found["webhook_runs"]["debounce"] == 60
    assert [(k["key"], k["deliveries"], k["awaiting"]) for k in found["waiting"]] == [
        ("my-org/web#7", 2, "debouncing")
    ]
    assert "my-org/web#7" in login("admin").get("/dag", params={"dag_id": "preview"}).text
    timeline = login("admin").get("/timeline", params={"correlation_key": "my-org/web#7"}).text
    assert timeline.count(PER_KEY["debouncing"]) == 2
    assert PER_KEY.keys() == {*Awaiting, *StartOutcome}


def test_the_api_and_the_tab_say_which_dag_or_topic_a_key_waits_for(get, login, sync_dags, stage, scheduler):
    sync_dags(
        dags.preview("first", webhook_runs=PerKey(group="g")),
        dags.preview("second", webhook_runs=PerKey(group="g")),
        dags.preview("joins", schedule=dags.LABELED & dags.SYNCHRONIZED, webhook_runs=PerKey()),
    )
    stage.send(github.pull_request("labeled", 7, label="a"))
    scheduler.step(3)
    [run], [behind] = stage.runs(), get("/runs-per-key", dag_id="second")["waiting"]
    assert (behind["behind_dag_id"], behind["behind_run_id"]) == ("first", run.run_id)
    assert get("/runs-per-key", dag_id="joins")["waiting"][0]["lacking"] == [dags.SYNCHRONIZED.name]
    for dag_id, reason in (("second", "awaiting_group"), ("joins", "awaiting_other_assets")):
        assert f"{PER_KEY[reason]}: <" in login("admin").get("/dag", params={"dag_id": dag_id}).text

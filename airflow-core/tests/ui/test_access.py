import re
from types import SimpleNamespace

import pytest

from airflow_webhooks.core.diagnostics.findings import FEW, MANY
from airflow_webhooks.core.rest_api import access, router
from airflow_webhooks.core.ui import browse, steering, tabs
from airflow_webhooks.core.ui.app import create_app
from airflow_webhooks.sdk import Glob
from webhooks_devel import dags, github

_SCHEMA = create_app().openapi()["paths"]
WRITING = [path for path in _SCHEMA if "get" not in _SCHEMA[path]]
API_PATHS = [*(path for path in _SCHEMA if path not in WRITING), f"{router.PREFIX}/openapi.json"]
PATHS = [*API_PATHS, *(route.path for pages in (browse, steering, tabs) for route in pages.router.routes)]


def everything_seen(client, story):
    """Return the text of every route, asked about each delivery and about the run of ``preview``."""
    about = {
        "/timeline": {"correlation_key": story.key},
        "/cancel": {"webhook": "github", "key": "my-org/web#8"},
        "/replay": {"dag_id": "preview", "since": "1d"},
        "/dag": {"dag_id": "preview"},
        "/api/topics": {"dag_id": "preview"},
        "/api/commit-statuses": {"dag_id": "preview"},
        "/api/recent-runs": {"dag_id": "preview"},
        "/api/runs-per-key": {"dag_id": "preview"},
        "/run": {"dag_id": "preview", "run_id": story.run_id},
        "/task": {"dag_id": "preview", "run_id": story.run_id, "task_id": "deploy"},
    }
    ids = (story.labeled, story.synchronize, story.closed, story.of_other_webhook)
    paths = {path.format(inbound_delivery_id=number) for path in PATHS for number in ids}
    answers = [client.get(path, params=about.get(path)) for path in paths - {"/api/openapi.json"}]
    assert {answer.status_code for answer in answers} <= {200, 307, 403, 404}
    # A form repeats what the user typed.
    return re.sub(r"<input[^>]*>|<title>.*</title>", "", " ".join(answer.text for answer in answers))


@pytest.mark.parametrize(("headers", "status"), [({}, 401), ({"Authorization": "Bearer stale"}, 403)])
def test_every_route_takes_a_login(login, headers, status):
    assert len(PATHS) > 12
    for path in PATHS:
        assert login(None).get(path.format(inbound_delivery_id=1), headers=headers).status_code == status, (
            path
        )
    assert {login(None).post(path, json={}, headers=headers).status_code for path in WRITING} == {status}
    assert "Log in to Airflow" in login(None).get("/deliveries").text
    assert [login(None).get(path).status_code for path in ("/docs", "/openapi.json")] == [404, 404]


def test_only_two_routes_change_anything(login):
    assert WRITING == ["/api/replays", "/api/cancels"]
    for path in PATHS:
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert login("admin").request(method, path.format(inbound_delivery_id=1)).status_code == 405


def test_each_user_sees_what_they_may_and_no_more(login, story):
    # The end of a run id is random, and reads the same in a link.
    run, hidden_run = story.run_id[-8:], story.hidden_run_id[-8:]
    of_deliveries = {"guid-labeled", "guid-closed", "ship-it", "my-org/web#7", "octocat"}
    of_other_dags = {"hush_dag", "hush_paused", hidden_run}
    of_other_webhook = {"hush-hook", "hush-guid"}
    own_task = "/tasks/e2e"
    words = {"preview", run, own_task, *of_deliveries, *of_other_dags, *of_other_webhook}
    expected = {
        "admin": words,
        "viewer": {"preview", run, "hush_dag", "hush_paused", story.key},
        "author": {"preview", run, story.key},  # The run's asset event shows them the key too.
        "integrator": {"preview", run, own_task, *of_deliveries},
        "no_tasks": {"preview", run, *of_deliveries},
        "no_runs": {"preview", *of_deliveries},
    }
    for user, visible in expected.items():
        text = everything_seen(login(user), story)
        assert {word for word in words if word in text} == visible, user


@pytest.mark.ci_only
def test_a_payloads_values_are_shown_only_with_the_dags_asset_events(
    login, sync_dags, stage, scheduler, settings
):
    settings(names="github")
    title = "$.pull_request.title"
    labeled = dags.WebhookTopic(dags.LABELED.name, match={title: Glob("hush-*")}, key=title)
    sync_dags(
        dags.preview(
            schedule=labeled, cancel_on=dags.WebhookMatch("github", match={"action": "closed"}, key=title)
        )
    )
    sent = [("labeled", "hush-run"), ("labeled", "a hush-miss"), ("closed", "hush-close")]
    ids = []
    for action, text in sent:
        ids.append(stage.send(github.pull_request(action, 7, title=text)).inbound_delivery_id)
        scheduler.step()
    story = SimpleNamespace(key="my-org/web#7", run_id=stage.runs()[0].run_id, of_other_webhook=ids[0])
    story.labeled, story.synchronize, story.closed = ids
    seen = {user: everything_seen(login(user), story) for user in ("integrator", "no_runs")}
    assert all("hush-*" in text for text in seen.values())
    assert {user: [word in text for _, word in sent] for user, text in seen.items()} == {
        "integrator": [True] * 3,
        "no_runs": [False] * 3,
    }


def test_task_instances_are_left_out_for_one_who_may_not_read_them(login, story):
    details = login("no_tasks").get(f"/api/deliveries/{story.synchronize}").json()
    assert details["effects"] == details["requests"][0]["result"]["task_instances"] == []
    assert not [finding for finding in details["explanation"] if finding["run_id"] and finding["task_id"]]


def test_a_topic_that_only_hidden_dags_use_is_left_out_of_actions(login, story):
    events = login("integrator").get(f"/api/deliveries/{story.labeled}").json()["actions"]["asset_events"]
    assert [(event["topic"], event["dag_ids"]) for event in events] == [(dags.LABELED.name, ["preview"])]


def test_a_hidden_delivery_or_dag_looks_like_a_missing_one(login, story):
    def answer(path, **params):
        found = login("integrator").get(path, params=params)
        return found.status_code, re.sub(r"\d+|hush_dag|absent", "", found.text)

    hidden = answer(f"/api/deliveries/{story.of_other_webhook}")
    assert hidden == answer("/api/deliveries/999999")
    assert hidden[0] == 404
    for path, status in {
        f"/api/deliveries/{story.closed}": 404,
        "/dag": 403,
        "/run": 403,
        "/task": 403,
    }.items():
        address = {"run_id": "any", "task_id": "deploy"}
        assert answer(path, dag_id="hush_dag", **address) == answer(path, dag_id="absent", **address)
        assert answer(path, dag_id="hush_dag", **address)[0] == status


def test_filters_do_not_reach_past_permissions(login, story):
    for filters in ({"webhook": "hush-hook"}, {"delivery_id": "hush-guid"}):
        assert len(login("admin").get("/api/deliveries", params=filters).json()["deliveries"]) == 1
        assert login("integrator").get("/api/deliveries", params=filters).json()["deliveries"] == []
    assert login("integrator").get("/api/conditions?dag_id=hush_dag").json()["conditions"] == []


def test_a_tab_says_that_a_delivery_acted_and_what_seeing_it_takes(login, story):
    tab = login("author").get("/run", params={"dag_id": "preview", "run_id": story.run_id}).text
    assert "Cancelled the run" in tab
    assert "read access to the connection <code>webhook_github</code>" in tab


def test_hidden_dags_are_not_counted(login, stage, sync_dags):
    sync_dags(*(dags.preview(f"hush_{number}") for number in range(12)))
    path = f"/api/deliveries/{stage.send(github.pull_request('opened')).inbound_delivery_id}"
    assert "more" in {finding["reason"] for finding in login("admin").get(path).json()["explanation"]}
    found = login("integrator").get(path).json()["explanation"]
    assert [finding["reason"] for finding in found] == ["no_subscribers", "no_waits", "no_conditions"]
    assert all("that you may read" in finding["message"] for finding in found)


@pytest.mark.parametrize(
    ("action", "reasons"),
    [
        ("opened", ["topic_differs", "wait_differs", "condition_differs"]),
        ("labeled", ["run_due", "wait_differs", "condition_differs"]),
        ("closed", ["topic_differs", "resumed", "request_pending", "no_run"]),
    ],
)
def test_hidden_dags_do_not_crowd_out_the_readers_own(
    action, reasons, login, stage, sync_dags, trigger_run, scheduler, make_wait
):
    hidden = [f"hush_{number}" for number in range(MANY)]
    sync_dags(*map(dags.preview, [*hidden, "preview"]))
    runs = [trigger_run(dag_id) for dag_id in [*hidden[:FEW], "preview"]]
    scheduler.step()
    for run in runs[::-1]:  # The latest waits count as the nearest.
        make_wait(run)
    path = f"/api/deliveries/{stage.send(github.pull_request(action, 7)).inbound_delivery_id}"
    found = login("integrator").get(path).json()["explanation"]
    assert [f["reason"] for f in found if f["reason"] != "conf_differs"] == reasons
    assert {finding["dag_id"] for finding in found} == {"preview"}


def test_a_teams_dag_is_hidden_from_outsiders(login, story, session, give_to_team):
    give_to_team()
    session.commit()
    assert login("viewer").get("/dag?dag_id=hush_paused").status_code == 403
    assert login("viewer").get("/api/conditions").json()["conditions"] == []


def test_before_the_migration_every_route_says_what_to_run(login, monkeypatch):
    monkeypatch.setattr(access, "is_migrated", lambda session: False)
    for path in PATHS:
        answer = login("admin").get(path.format(inbound_delivery_id=1))
        assert (answer.status_code, "airflow db migrate" in answer.text) == (503, True), path


@pytest.mark.parametrize("name", ["dag_id", "run_id", "task_id"])
def test_an_id_with_an_emoji_names_nothing(name, login, story):
    client, ids = login("admin"), {"dag_id": "preview", "run_id": story.run_id, "task_id": "deploy"}
    for path in ("/task", "/api/waits", "/api/topics"):
        assert client.get(path, params=ids | {name: "🚀"}).status_code in (200, 404), path
    if name == "dag_id":
        body = {"dag_id": "🚀", "webhook": "github", "key": story.key}
        assert [client.post(path, json=body).status_code for path in WRITING] == [404, 404]

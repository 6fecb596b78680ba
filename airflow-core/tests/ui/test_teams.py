"""What the pages and the REST API show a team's people, under Airflow's simple auth manager."""

import json
from datetime import timedelta
from types import SimpleNamespace

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.models.dagbundle import DagBundleModel
from airflow.models.team import Team
from airflow.sdk import Asset
from fastapi.testclient import TestClient

from airflow_webhooks.core.connections.refusals import Cause
from airflow_webhooks.core.db.tables import inbound_refusal
from airflow_webhooks.core.deliveries.counts import counts_by_hour, store_counts
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.sdk import CommitStatus, PerKey, WebhookTopic
from webhooks_devel import dags, github
from webhooks_devel.components import beside

from .test_access import PATHS

SHARED = {"red": ["my-org/web"], "blue": ["my-org/hush*"]}


def user(*teams, role="op"):
    return SimpleAuthManagerUser(username="somebody", role=role, teams=list(teams))


@pytest.fixture
def as_user(login):
    def client(*teams, **role):
        headers = {"Authorization": f"Bearer {get_auth_manager().generate_jwt(user(*teams, **role))}"}
        return TestClient(login(None).app, "http://testserver/inbound-webhooks", headers=headers)

    return client


@pytest.fixture
def teams(session, conf_vars, monkeypatch, sync_dags):
    """``github`` is shared, and ``own`` is blue's. The Dags are ``red``, ``blue`` and teamless ``common``."""
    conf_vars({("core", "multi_team"): True, ("webhooks", "names"): "github,own"})
    for variable, extra in {"WEBHOOK_GITHUB": {"teams": SHARED}, "_BLUE___WEBHOOK_OWN": {}}.items():
        fields = {"conn_type": "inbound_webhook", "password": "s", "extra": extra | {"source_type": "github"}}
        monkeypatch.setenv(f"AIRFLOW_CONN_{variable}", json.dumps(fields))
    for name in SHARED:
        session.add(bundle := DagBundleModel(name=name))
        bundle.teams.append(Team(name=name))
        sync_dags(dags.preview(name), bundle=name)
    sync_dags(
        dags.preview("common", webhook_runs=PerKey(overlap="queue"), webhook_status=CommitStatus("host"))
    )


@pytest.fixture
def send(stage):
    def send(repository, action="labeled", number=7, **options):
        payload = github.pull_request(
            action, number, repository=f"my-org/{repository}", label=f"{repository}-label"
        )
        options = {"teams": SHARED, "delivery_id": f"guid-{repository}-{action}-{number}"} | options
        return stage.send(payload, **options).inbound_delivery_id

    return send


@pytest.fixture
def sent(teams, send, scheduler):
    ids = SimpleNamespace(red=send("web"), blue=send("hush"), common=send("other"))
    ids.own = send("hush-own", webhook="own", teams=None, team_name="blue")
    scheduler.step(2)
    return ids


def listed(client, **params):
    found = client.get("/api/deliveries", params=params).json()["deliveries"]
    return {delivery["inbound_delivery_id"] for delivery in found}


def test_each_person_has_their_teams_deliveries(as_user, sent):
    for client, names, webhooks in [
        (as_user("red"), ["red"], ["github"]),
        (as_user("blue"), ["blue", "own"], ["github", "own"]),
        (as_user("red", "blue"), ["red", "blue", "own"], ["github", "own"]),
        (as_user(), ["red", "blue", "common"], ["github"]),
        (as_user(role="admin"), ["red", "blue", "own", "common"], ["github", "own"]),
    ]:
        assert listed(client) == listed(client, search="#7") == {getattr(sent, name) for name in names}
        assert [one["name"] for one in client.get("/api/webhooks").json()["webhooks"]] == webhooks


def test_red_is_shown_the_same_whatever_blue_hears(as_user, teams, send, scheduler, stage, session):
    red, first = as_user("red"), send("web")
    scheduler.step(2)
    hidden = range(first + 1, first + 5)
    key = "my-org/hush#7"

    @time_machine.travel(timezone.utcnow(), tick=False)
    def shown():
        questions = [
            *((path.format(inbound_delivery_id=n), {}) for path in PATHS if "{" in path for n in hidden),
            *(("/api/deliveries", {"search": text}) for text in ("", "#7", key, "guid-hush-labeled-7")),
            *((path, {"correlation_key": key}) for path in ("/timeline", "/deliveries")),
            *(
                (path, {})
                for path in ("/deliveries", "/webhooks", "/api/webhooks", "/api/refusals", "/api/waits")
            ),
            *((path, {"dag_id": "common"}) for path in ("/dag", "/api/runs-per-key", "/api/commit-statuses")),
            ("/cancel", {"webhook": "github", "key": key}),
            (f"/api/deliveries/{first}", {}),
        ]
        answers = [red.get(path, params=params) for path, params in questions]
        for path, body in [
            ("replays", {"dag_id": "red", "since": "1h"}),
            ("replays", {"dag_id": "red", "key": key}),
            ("replays", {"inbound_delivery_id": hidden[0]}),
            ("cancels", {"webhook": "github", "key": key}),
        ]:
            answers.append(red.post(f"/api/{path}", json=body | {"dry_run": True}))
        assert {answer.status_code for answer in answers} == {200, 404}
        return [answer.text for answer in answers]

    before = shown()
    others = [send("hush"), send("hush", number=8)]
    others += [send("hush", "closed", 8), send("hush-own", webhook="own", teams=None, team_name="blue")]
    scheduler.step(2)
    refuse(session, "github")
    assert (others, stage.run_states("blue")) == (list(hidden), ["running", "failed"])
    assert shown() == before
    assert "hush-label" in as_user("blue").get(f"/deliveries/{hidden[0]}").text
    run_id = stage.runs("common")[-1].run_id
    refusal = red.get("/run", params={"dag_id": "common", "run_id": run_id})
    assert (refusal.status_code, "Ask somebody who is in no team" in refusal.text) == (403, True)


def refuse(session, webhook):
    now = timezone.utcnow()
    row = {"hour": now.replace(minute=0, second=0, microsecond=0), "cause": Cause.MALFORMED, "last_at": now}
    session.execute(inbound_refusal.insert().values(webhook=webhook, requests=1, **row))
    session.commit()


def test_refusals_are_for_those_who_hear_the_whole_webhook(as_user, teams, session):
    for webhook in ("github", "own"):
        refuse(session, webhook)
    for client, webhooks in [(as_user("red"), []), (as_user("blue"), ["own"]), (as_user(), ["github"])]:
        assert [hour["webhook"] for hour in client.get("/api/refusals").json()["hours"]] == webhooks


def test_stored_counts_are_kept_apart_by_team(teams, send, session):
    for repository in ("web", "hush", "hush-too", "other"):
        send(repository, "opened", received_at=timezone.utcnow() - timedelta(hours=5))
    with beside(session):
        store_counts(lambda: None)

    def total(teams):
        hours = counts_by_hour(["github"], teams=teams, session=session).values()
        return sum(sum(hour.get("github", {}).values()) for hour in hours)

    assert [total({"red"}), total({"blue"}), total({None}), total(None)] == [1, 2, 4, 4]


def test_a_cancel_by_hand_is_its_teams(as_user, teams, send, scheduler, stage):
    send("web")
    scheduler.step(2)
    answer = as_user("red").post("/api/cancels", json={"webhook": "github", "key": "my-org/web#7"})
    scheduler.step()
    assert (stage.run_states("red"), stage.run_states("common")) == (["failed"], ["running"])
    record = f"/api/deliveries/{answer.json()['inbound_delivery_id']}"
    assert [as_user(*its).get(record).status_code for its in (["red"], ["blue"], [])] == [200, 404, 404]


def test_a_person_is_told_what_they_lack(login, teams, session):
    def why_not(person, dag_id):
        return Viewer(person, session).why_not(dag_id, DagAccessEntity.RUN, "PUT")

    assert why_not(user("red"), "red") is None
    assert "permission to edit the runs of 'red'" in why_not(user("red", role="viewer"), "red")
    assert "Ask somebody who is in no team" in why_not(user("red"), "common")
    assert "blue" not in why_not(user("red"), "blue")


def test_the_auth_manager_is_asked_in_batches_that_name_the_team(
    login, teams, sync_dags, session, monkeypatch, statements
):
    for team in SHARED:
        sync_dags(*(dags.preview(f"{team}_{number}") for number in range(3)), bundle=team)
    dag_ids, asked = [f"{team}_{number}" for team in SHARED for number in range(3)], []

    class Recording:
        def __getattr__(self, name):
            def call(*args, **kwargs):
                asked.append((name, kwargs.get("team_name")))
                return getattr(get_auth_manager(), name)(*args, **kwargs)

            return call

    viewer = Viewer(user("red"), session)
    assert viewer.teams == {"red"}
    monkeypatch.setattr("airflow_webhooks.core.rest_api.access.get_auth_manager", Recording)
    viewer.expect(dag_ids)
    with statements() as sql:
        assert list(filter(viewer.sees_tasks, dag_ids)) == dag_ids[:3]
    assert len(sql) == 1
    filters = [("filter_authorized_dag_ids", team) for team in sorted(SHARED)]
    assert sorted(asked) == [("batch_is_authorized_dag", None)] * 3 + filters


@pytest.mark.parametrize(("team", "status", "state"), [(None, 200, "failed"), ("blue", 403, "running")])
def test_a_cancel_by_hand_goes_on_to_a_child_that_airflow_lets_the_person_edit(
    as_user, teams, send, scheduler, stage, sync_dags, trigger, team, status, state
):
    sync_dags(dags.preview("child", schedule=None, cancel_on=None), bundle=team or "dags-folder")
    send("web")
    scheduler.step(2)
    [parent] = stage.runs("red")
    child = trigger(parent, waits=True)
    answer = as_user("red").post("/api/cancels", json={"webhook": "github", "key": "my-org/web#7"})
    scheduler.step(2)
    assert (answer.status_code, parent.state, child.state) == (status, state, state)
    assert ("waits for a child run there" in answer.text) is bool(team)


def test_a_dags_tab_has_only_its_teams_group_and_routes(as_user, teams, sync_dags, monkeypatch):
    for name, team in (("github", "red"), ("own", "blue")):
        routes = [{"topic": f"{name}/*/pull_request", "asset": "data"}]
        extra = {"source_type": "github", "team_name": team, "asset_routes": routes}
        fields = {"conn_type": "inbound_webhook", "password": "s", "extra": extra}
        monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{name.upper()}", json.dumps(fields))
    for dag_id, bundle in (("first", "red"), ("second", "red"), ("teamless", "dags-folder")):
        grouped = dags.preview(dag_id, schedule=Asset("data"), webhook_runs=PerKey(group="deploys"))
        sync_dags(grouped, bundle=bundle)
    per_key, topics = (
        as_user("red").get(f"/api/{path}", params={"dag_id": "first"}).json()
        for path in ("runs-per-key", "topics")
    )
    routed_from = [route["webhook"] for route in topics["schedule"]["routes"]]
    assert (per_key["webhook_runs"]["group_dag_ids"], routed_from) == (["second"], ["github"])


def test_other_teams_deliveries_do_not_crowd_a_key_out_of_the_cancel_dialog(as_user, sent, monkeypatch):
    monkeypatch.setattr("airflow_webhooks.core.ui.steering._SEARCHED", 1)
    assert "my-org/web#7" in as_user("red").get("/cancel", params={"webhook": "github", "key": "#7"}).text


@pytest.mark.parametrize(("team", "is_sure"), [("red", True), ("blue", False)])
def test_a_runs_tab_says_that_a_cancel_stops_both_only_within_a_team(
    as_user, teams, send, scheduler, stage, sync_dags, trigger, team, is_sure
):
    sync_dags(dags.preview("child", schedule=None, cancel_on=None), bundle=team)
    send("web")
    scheduler.step(2)
    [parent] = stage.runs("red")
    runs = [{"dag_id": run.dag_id, "run_id": run.run_id} for run in (parent, trigger(parent, waits=True))]
    stage.session.commit()
    for run in runs:
        told = as_user("red", "blue").get("/run", params=run).text
        assert ("stops both" in told, "hears the cancelling delivery" in told) == (is_sure, not is_sure)


@pytest.mark.parametrize("place", ["key=", "conf"])
def test_another_teams_spelling_of_a_key_is_not_named(
    as_user, teams, sync_dags, stage, scheduler, trigger_run, place
):
    topic = WebhookTopic("github/my-org/*/pull_request/labeled", key="label")
    for team, repository, key in (("red", "web", "Ship"), ("blue", "hush", "SHIP")):
        if place == "conf":
            trigger_run(team, conf={"pr": key})
        else:
            sync_dags(dags.preview(team, schedule=topic, cancel_on=None), bundle=team)
            stage.send(
                github.pull_request("labeled", repository=f"my-org/{repository}", label=key), teams=SHARED
            )
    scheduler.step(2)
    body = {"webhook": "github", "key": "ship", "dry_run": True}
    red, both = (as_user(*its).post("/api/cancels", json=body) for its in (["red"], ["red", "blue"]))
    assert ([run["dag_id"] for run in red.json()["runs"]], "SHIP" in red.text) == (["red"], False)
    assert "differ only in letter case" in both.text


def test_a_replay_by_key_goes_by_the_teams_own_spelling(as_user, teams, stage):
    for branch, audience in (("Ship", SHARED), ("SHIP", {"blue": ["**"]})):
        stage.send(github.push(branch, repository="my-org/web"), teams=audience)
    [key] = (one["correlation_key"] for one in as_user("red").get("/api/deliveries").json()["deliveries"])
    body = {"dag_id": "red", "key": key.lower(), "dry_run": True}
    red, both = (as_user(*its).post("/api/replays", json=body) for its in (["red"], ["red", "blue"]))
    assert (red.status_code, "SHIP" in red.text) == (200, False)
    assert "differ only in letter case" in both.text

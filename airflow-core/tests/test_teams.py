"""What works for a team's Dags. ``test_teams_apart`` has what must not."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.models.asset import AssetEvent
from airflow.models.dag import DagModel
from airflow.models.dagwarning import DagWarning
from airflow.sdk import Asset, PartitionedAssetTimetable
from sqlalchemy import literal, select

from airflow_webhooks.core.dag_processor import _recent_webhook
from airflow_webhooks.core.db.retention import clean_in_batches
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_sealed_event
from airflow_webhooks.core.db.teams import from_column, hears, is_heard_by, to_column
from airflow_webhooks.core.deliveries.audience import Audience
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.handover import pages
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.person import Person
from airflow_webhooks.core.steering.replaying import Replay, Selection, replay_for_all
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic, get_webhook_delivery
from airflow_webhooks.sdk.delivery import in_callback_of
from webhooks_devel.components import beside
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery
from webhooks_devel.waits import Try

WEB = "my-org/web"
SHARED = {"red": [WEB], "blue": ["**"]}


def delivery_of(run):
    with in_callback_of(run):
        return get_webhook_delivery()


@pytest.mark.parametrize(
    ("about", "expected"),
    [
        (Description("push", path="my-org/data-lake"), {None, "red", "blue"}),
        (Description("push", path="My-Org/Data-Lake", caseless_path=True), {None, "red", "blue"}),
        (Description("push", path="My-Org/Data-Lake"), {None, "blue"}),
        (Description("push", path="my-org/data-lake/more"), {None, "blue"}),
        (Description("ObjectCreated", path="lake/orders", path_is_folder=True), {None, "red", "blue"}),
        (Description("ping"), {None, "blue"}),
    ],
)
def test_a_team_hears_the_paths_that_fit_its_globs(about, expected):
    shared = Audience.parse(None, {"red": ["my-org/data-*", "lake/orders/**", "*"], "blue": ["**"]})
    assert shared.hearers(about) == expected
    assert (Audience("red").hearers(about), Audience().hearers(about)) == ({"red"}, {None})


@pytest.mark.parametrize(
    ("owner", "given"),
    [
        (7, None),
        ("red", SHARED),
        (None, ["red"]),
        (None, {"red": "**"}),
        (None, {"red": []}),
        (None, {"red": [1]}),
    ],
)
def test_a_malformed_audience_is_refused(owner, given):
    with pytest.raises(ValueError, match="team"):
        Audience.parse(owner, given)


def test_the_clause_agrees_with_the_rule(teams, session):
    names = [None, "red", "Red", "re", "r_d", "red|blue", "blue"]
    for hearers in map(frozenset, [*([name] for name in names), names[:2], names[1:], names[2::2]]):
        stored = to_column(hearers)
        assert from_column(stored) == hearers
        column = literal(stored, inbound_delivery.c.heard_by.type)
        answers = session.execute(select(*(is_heard_by(column, name) for name in names))).one()
        assert list(map(bool, answers)) == [hears(name, hearers) for name in names]


def test_a_webhook_with_an_owner_starts_only_that_teams_dags(teams, stage, scheduler, session):
    teams.serve(team_name="red")
    for team in ("red", "blue", None):
        teams.store(team, preview(f"of_{team}"))
    record_id = teams.send("labeled", WEB).inbound_delivery_id
    scheduler.step()
    [run] = stage.runs()
    assert (run.dag_id, delivery_of(teams.as_sent(run)).payload["number"]) == ("of_red", 7)
    with pytest.raises(RuntimeError, match="only the run's own tasks"):
        delivery_of(run)
    said = {(one.kind, one.dag_id): one.reason for one in explain_stored(record_id, session=session)}
    assert [said["start", f"of_{team}"] for team in ("red", "blue", None)] == [
        "started",
        *["not_in_audience"] * 2,
    ]
    teams.send("closed", WEB)
    scheduler.step()
    [callback] = stage.dag_callbacks()
    assert (run.state, delivery_of(callback.context_from_server.dag_run).path) == ("failed", WEB)


def test_a_batch_is_fetched_from_sealed_events(teams, stage, scheduler, session):
    teams.serve(teams=SHARED)
    teams.store("red", preview(webhook_runs=PerKey(debounce=timedelta(days=1), max_deliveries=2)))
    for _ in range(2):
        teams.send("labeled", WEB)
    scheduler.step()
    [run] = stage.runs()
    row = pages.find_run(stage.task_instances(run)[0].id, session=session)
    listed = json.loads(pages.deliveries_page(run.id, 0, session=session))["items"]
    events = json.loads(pages.events_page(row, 0, session=session))["items"]
    assert [extra["attributes"]["number"] for extra in listed + [e["extra"] for e in events]] == ["7"] * 4
    assert len(json.loads(pages.payloads_page(run.id, [e["event_id"] for e in listed], session=session))) == 2


def test_a_sealed_event_moves_with_its_topic_and_loses_its_payload_in_time(teams, stage, scheduler, session):
    teams.serve(team_name="red")
    teams.store("red", preview())
    teams.send("labeled", WEB)
    teams.store("red", preview(schedule=WebhookTopic("github/*/pull_request")))
    scheduler.step()
    [run] = stage.runs()
    assert delivery_of(teams.as_sent(run)).payload["number"] == 7
    run.state = "success"
    with beside(session), time_machine.travel(timezone.utcnow() + timedelta(days=400)):
        list(clean_in_batches(lambda before, session: []))
    assert [row.extra["payload"] for row in stage.rows(inbound_sealed_event)] == [None, None]
    assert delivery_of(teams.as_sent(run)).attributes["number"] == "7"


def test_a_partition_goes_only_to_the_hearers(teams, stage, scheduler, session):
    route = {"topic": "github/*/pull_request", "asset": "parts", "partition_key_field": "number"}
    teams.serve(team_name="red", asset_routes=[route])
    for team in ("red", "blue", None):
        teams.store(team, preview(f"of_{team}", schedule=PartitionedAssetTimetable(assets=Asset("parts"))))
    teams.send("labeled", WEB)
    scheduler.step(2)
    [run] = stage.runs()
    assert (run.dag_id, delivery_of(teams.as_sent(run)).path) == ("of_red", WEB)
    assert WEB not in str(session.scalars(select(AssetEvent.extra)).all())


@pytest.mark.parametrize("is_early", [False, True])
def test_waits_and_gates_take_what_their_team_hears(teams, stage, scheduler, trigger_run, session, is_early):
    teams.serve(teams=SHARED)
    teams.store("red", preview(schedule=None, cancel_on=None))
    run = trigger_run("preview")
    scheduler.step()
    stage.put(run, {"deploy": "running", "e2e": "running"})
    wait, gate = (Try(ti.id) for ti in stage.task_instances(run))

    def register():
        until = WebhookMatch("github", events=["pull_request"], key="number")
        with beside(session):
            wait.register(match={"action": "closed"}).park()
            gate.register_gate(until=until, about="7").park()

    def send():
        for repository in ("my-org/other", WEB):
            teams.send("closed", repository)

    for step in (send, register) if is_early else (register, send):
        step()
    assert [task.event["attributes"]["repository"] for task in (wait, gate)] == [WEB, WEB]


def test_a_call_is_heard_by_its_tasks_team_alone(teams, stage, scheduler, trigger_run, session, settings):
    from airflow_webhooks.core.waits.callbacks import take_call

    settings(public_url="https://hooks.example.com")
    teams.store("red", preview(schedule=None, cancel_on=None))
    run = trigger_run("preview")
    stage.put(run, {"deploy": "running"})
    task = Try(stage.task_instances(run)[0].id)
    with beside(session):
        take_call(task.register_callback().park().wait, {"status": "done"}, timezone.utcnow())
    assert task.event["payload"] == {"status": "done"}
    assert [from_column(row.heard_by) for row in stage.rows(inbound_delivery)] == [{"red"}]


def test_a_child_in_the_audience_inherits_and_is_cancelled(teams, stage, scheduler, trigger, session):
    teams.serve(teams=SHARED)
    teams.store(None, preview())
    teams.store("red", preview("child", schedule=None, cancel_on=None))
    teams.send("labeled", WEB)
    scheduler.step()
    child = trigger(stage.runs()[0], waits=True)
    assert delivery_of(teams.as_sent(child)).path == WEB
    closing = github_delivery(pull_request("closed", 7, repository=WEB), teams=SHARED)
    for delivery, is_reached in ((closing, True), (replace(closing, audience=Audience()), False)):
        reasons = {finding.reason for finding in explain_dry_run(delivery, session=session).findings}
        assert ("child_cancelled" in reasons) is is_reached
    stage.send(closing)
    scheduler.step(2)
    assert child.state == "failed"


def test_a_task_that_resets_another_teams_run_does_not_become_its_parent(teams, stage, scheduler, trigger):
    teams.serve(teams={"red": [WEB], "blue": ["**"]})
    teams.store("red", preview("red"))
    teams.store("blue", preview("blue", cancel_on=None), preview("child", schedule=None, cancel_on=None))
    teams.send("labeled", "my-org/other")
    teams.send("labeled", WEB)
    scheduler.step()
    child = trigger(stage.runs("blue")[0], run_id="theirs")
    trigger(stage.runs("red")[0], run_id="theirs", waits=True, reset_dag_run=True)
    teams.send("closed", WEB)
    scheduler.step(2)
    assert (stage.run_states("red"), child.state) == (["failed"], "running")
    assert delivery_of(teams.as_sent(child)).path == "my-org/other"


@pytest.mark.parametrize("change", ["moves", "shrinks"])
def test_a_dag_that_leaves_the_audience_keeps_its_begun_work(teams, stage, scheduler, session, change):
    teams.serve(teams={"red": [WEB]})
    teams.store("red", preview())
    teams.send("labeled", WEB)
    if change == "moves":
        session.get(DagModel, "preview").bundle_name = "blue"
    else:
        teams.serve(teams={"red": ["my-org/other"]})
    assert [teams.send(action, WEB).outcome for action in ("labeled", "closed")] == ["early"] * 2
    scheduler.step()
    [run] = stage.runs()
    assert (run.state, delivery_of(teams.as_sent(run)).path) == ("running", WEB)
    with beside(session):
        cancel_by_hand("github", f"{WEB}#7", person=Person("ruby"))
    scheduler.step()
    assert run.state == "failed"


def test_a_replay_goes_by_the_present_audience(teams, stage, scheduler, session):
    teams.serve(teams={"blue": ["**"]})
    teams.store("red", preview())
    for action, number in (("labeled", 7), ("labeled", 8), ("closed", 8)):
        teams.send(action, WEB, number)

    def replay():
        with beside(session):
            batches = Replay("preview", Selection(), person=Person("ruby")).batches()
            return [one.result for batch in batches for one in batch.replayed]

    assert replay() == []
    teams.serve(teams=SHARED)
    assert replay() == ["queued", "cancelled", "cancel_requested"]
    scheduler.step()
    assert [delivery_of(teams.as_sent(run)).number("number") for run in stage.runs()] == [7]
    assert "red" in from_column(stage.rows(inbound_delivery)[0].heard_by)


def test_without_multi_team_no_statement_asks_about_teams(sync_dags, stage, scheduler, statements):
    sync_dags(preview())
    with statements() as sql:
        for action in ("labeled", "closed"):
            stage.send(pull_request(action, 7), teams=SHARED)
    assert "dag_bundle_team" not in str(list(sql))
    assert (stage.rows(inbound_sealed_event), stage.rows(inbound_delivery)[0].heard_by) == ([], None)


def test_a_child_of_the_same_team_inherits_after_both_have_moved(teams, stage, scheduler, trigger):
    dags = preview(cancel_on=None), preview("child", schedule=None)
    teams.serve()
    teams.store(None, *dags)
    teams.send("labeled", WEB)
    scheduler.step()
    teams.serve(team_name="red")
    teams.store("red", *dags)
    child = trigger(stage.runs()[0])
    teams.send("closed", WEB)
    scheduler.step(2)
    assert (child.state, delivery_of(teams.as_sent(child)).path) == ("failed", WEB)


def test_explain_tells_of_an_awaited_child_that_a_cancel_does_not_reach(
    teams, stage, scheduler, trigger, session
):
    teams.serve(team_name="red")
    teams.store("red", preview())
    teams.store(None, preview("child", schedule=None, cancel_on=None))
    teams.send("labeled", WEB)
    scheduler.step()
    [parent] = stage.runs()
    child = trigger(parent, waits=True)
    record_id = teams.send("closed", WEB).inbound_delivery_id
    scheduler.step(2)
    said = [f.reason for f in explain_stored(record_id, dag_id="preview", session=session) if f.run_id]
    assert (child.state, said) == ("running", ["run_cancelled", "not_in_audience"])


@pytest.mark.parametrize(("its_teams", "result"), [({"red"}, "queued"), (None, "cancelled_elsewhere")])
def test_a_teams_cancel_by_hand_holds_back_no_replay_of_another_team(
    teams, scheduler, session, its_teams, result
):
    teams.serve(teams=SHARED)
    teams.store("red", preview("red"))
    teams.send("labeled", WEB)
    scheduler.step()
    teams.store("red", preview("late_red"))
    teams.store("blue", preview("late_blue"))
    with beside(session):
        cancel_by_hand("github", f"{WEB}#7", person=Person("ruby", teams=its_teams and frozenset(its_teams)))
        replays = [Replay(dag_id, Selection(), person=Person("bo")) for dag_id in ("late_red", "late_blue")]
        results = [one.result for replay in replays for batch in replay.batches() for one in batch.replayed]
    assert results == ["cancelled_elsewhere", result]


def test_per_key_is_warned_of_a_route_that_the_team_does_not_hear(teams, session, webhooks):
    _recent_webhook.cache_clear()
    teams.serve(team_name="red", asset_routes=[{"topic": "github/*/pull_request", "asset": "data"}])
    for team in ("red", "blue"):
        teams.store(team, preview(team, schedule=Asset("data"), cancel_on=None, webhook_runs=PerKey()))
    _recent_webhook.cache_clear()
    checked = webhooks("check", "--output", "json").json()
    assert session.scalars(select(DagWarning.dag_id)).all() == ["blue"]
    assert [one["dag_id"] for one in checked if "webhook_runs does nothing" in one["message"]] == ["blue"]


def test_a_replay_does_not_blame_the_pause_of_a_dag_outside_the_audience(teams, session):
    teams.serve(team_name="red", asset_routes=[{"topic": "github/*/pull_request", "asset": "data"}])
    for team in ("red", "blue"):
        teams.store(team, preview(team, schedule=Asset("data")))
        session.get(DagModel, team).is_paused = True
    record_id = teams.send("labeled", WEB).inbound_delivery_id
    with beside(session):
        _, replayed = replay_for_all(record_id, person=Person("ruby"), dry_run=True)
    assert [(one.dag_id, one.result) for one in replayed] == [("red", "dag_paused")]

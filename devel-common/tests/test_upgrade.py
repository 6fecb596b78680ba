"""
What a release left in the database goes on under this tree as it would have, with the Dag file unchanged.

Nothing here imports the product. It has no ``live`` marker, so that ``--again`` repeats it on every database.
"""

import json
import sysconfig
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from webhooks_devel import github
from webhooks_devel.environment import ROOT
from webhooks_devel.releases import RELEASES, install_release
from webhooks_devel.upgrading import TABLE_PREFIXES, Installation

pytestmark = pytest.mark.ci_only

FINISHED = "gate#1"
CANCELLED = "gate#2"
PARKED = "gate#3"
RESUMED = "gate#4"
EARLY = "gate#5"
PENDING = "gate#6"
CLOSED_AFTERWARDS = "gate#7"
CLOSED_LATE = "gate#8"
OVERTAKEN = "gate#9"
QUEUED = "gate#10"
BY_HAND = "gate#11"
WITH_ARGUMENTS = "arguments#1"
HOLDING = "holding#1"
TASK_CANCELLED = "partly#1"
TASK_CANCELLED_AFTERWARDS = "partly#2"
TEARING_DOWN = "teardown#1"
SERIAL = ["serial#1", "serial#2", "serial#3", "serial#4"]
ROCKET = ["rocket#1", "rocket#2", "rocket#3"]
HALF_MET = "both#1"
AFTER_THE_PARSE = "sparkles#2"


def use_the_release(site):
    airflow = site.airflow
    airflow.cli("db", "migrate")
    airflow.start("api-server", "scheduler-1")
    airflow.cli("dags", "reserialize")
    connection = {"conn_type": "inbound_webhook", "password": github.SECRET}
    airflow.api.request("POST", "/connections", {"connection_id": "webhook_github", **connection})

    airflow.api.trigger("origins", run_id="origins_1")
    airflow.api.trigger("gate", {"pr": f"my-org/{BY_HAND}"}, run_id="gate_11")
    parking = [FINISHED, CANCELLED, PARKED, RESUMED, PENDING, CLOSED_AFTERWARDS, CLOSED_LATE, WITH_ARGUMENTS]
    parking += [TASK_CANCELLED, TASK_CANCELLED_AFTERWARDS, TEARING_DOWN]
    for pull_request in [*parking, HOLDING, *SERIAL]:
        site.send(pull_request, "labeled")
    for pull_request in ROCKET:
        site.send(pull_request, "labeled", label="🚀 deploy")
    site.send(HALF_MET, "labeled", label="✅ ship")
    for pull_request in [*parking, BY_HAND, SERIAL[0], ROCKET[0]]:
        site.wait_for_task(pull_request, "awaiting_input")
    registered = "SELECT id FROM inbound_wait WHERE dag_id = 'holding'"
    site.wait_until("the running task's wait", lambda: site.select(registered))

    # A paused Dag's teardown does not start.
    airflow.api.pause("teardown")
    for pull_request in (CANCELLED, OVERTAKEN, SERIAL[2], TEARING_DOWN):
        site.send(pull_request, "closed")
    site.send(TASK_CANCELLED, "synchronize")
    for pull_request in (FINISHED, HOLDING, EARLY):
        site.send(pull_request, "merged")
    for pull_request in (FINISHED, CANCELLED, TASK_CANCELLED, "origins#1"):
        site.wait_for_end(pull_request)
    site.wait_for_task(TEARING_DOWN, "failed")

    # The API server outlives the scheduler, so nothing acts on these.
    airflow.stop("scheduler-1")
    site.send(RESUMED, "merged")
    site.send(PENDING, "closed")
    site.send(QUEUED, "labeled")


def use_this_tree(site):
    airflow = site.airflow
    airflow.start("api-server")
    # These meet the conditions and waits as the release filed them: no Dag has been parsed again yet.
    site.send(CLOSED_AFTERWARDS, "closed")
    site.send(CLOSED_LATE, "closed", second=-10)
    site.send(BY_HAND, "closed")
    site.send(TASK_CANCELLED_AFTERWARDS, "synchronize")
    site.send(PARKED, "merged")

    airflow.cli("dags", "reserialize")
    airflow.start("scheduler-1")
    airflow.api.pause("teardown", False)
    airflow.api.trigger("origins", run_id="origins_2")
    for pull_request in (EARLY, OVERTAKEN):
        site.send(pull_request, "labeled")
    for pull_request in (CLOSED_LATE, WITH_ARGUMENTS, QUEUED, *SERIAL, *ROCKET):
        site.send(pull_request, "merged")
    site.send(AFTER_THE_PARSE, "labeled", label="✨ new")
    site.deliver("push", github.push(repository="my-org/both"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda commit: commit[:7])
def upgrade(request, database_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    release = install_release(request.param, folder)
    site = Installation(database_server.create_database(), release, folder / "home")
    try:
        use_the_release(site)
        site.upgrade()
        left = site.rows()
        states = {name: site.states(name) for name in (RESUMED, PENDING, HOLDING, TEARING_DOWN)}
        site.airflow.cli("db", "migrate")
        migrated = site.rows()
        use_this_tree(site)
        yield SimpleNamespace(site=site, left=left, states=states, migrated=migrated)
    finally:
        site.airflow.close()


@pytest.fixture
def site(upgrade):
    return upgrade.site


def test_the_release_ran_before_and_this_tree_after(site):
    before, after = site.result("origins#1", "origins"), site.result("origins#2", "origins")
    assert {Path(file).is_relative_to(site.release) for file in before["modules"]} == {True}
    assert [Path(folder).is_relative_to(site.release) for folder in before["distributions"]] == [True]
    assert {Path(file).is_relative_to(ROOT) for file in after["modules"]} == {True}
    assert set(after["distributions"]) == {sysconfig.get_path("purelib")}


def test_the_release_left_every_kind_of_row(upgrade):
    def values(table, column):
        return {row[column] for row in upgrade.left[table]}

    assert [table for table, rows in upgrade.left.items() if not rows] == []
    assert values("inbound_delivery", "outcome") == {"accepted", "resumed_wait", "cancel_requested", "early"}
    assert values("inbound_wait", "state") == {"registered", "received", "resumed", "ended"}
    assert values("webhook_cancel_request", "state") == {"applied", "pending"}
    assert values("webhook_cancelled_run", "effect") == {"failed", "ending", "tasks"}
    assert values("inbound_event_queue", "dag_id") >= {"gate", "serial", "rocket"}
    assert upgrade.states == {
        RESUMED: ("running", {"merged": "scheduled"}),
        PENDING: ("running", {"merged": "awaiting_input"}),
        HOLDING: ("running", {"merged": "running"}),
        TEARING_DOWN: ("running", {"up": "success", "merged": "failed", "down": None}),
    }


def test_the_migration_keeps_every_row(upgrade):
    for table, rows in upgrade.left.items():
        migrated = upgrade.migrated[table]
        assert migrated, f"{table} was emptied"
        columns = rows[0].keys() & migrated[0].keys()
        kept = [{column: row[column] for column in columns} for row in migrated]
        assert [row for row in rows if {column: row[column] for column in columns} not in kept] == [], table


def test_the_migrated_schema_is_that_of_the_models(site):
    from airflow.providers_manager import ProvidersManager
    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext

    [manager] = [name for name in ProvidersManager().db_managers if name.startswith("airflow_webhooks.")]
    options = {"include_name": lambda name, kind, _: kind != "table" or name.startswith(TABLE_PREFIXES)}
    with site.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, resolve_name(manager).metadata) == []


@pytest.mark.parametrize(
    "pull_request", [FINISHED, PARKED, RESUMED, HOLDING, EARLY, QUEUED, CLOSED_LATE, WITH_ARGUMENTS]
)
def test_a_task_gets_its_delivery(site, pull_request):
    assert site.wait_for_end(pull_request) == ("success", {"merged": "success"})
    event = site.result(pull_request)
    assert event["delivery_id"] == f"{pull_request} merged"
    assert event["payload"] == site.payloads[f"{pull_request} merged"]
    assert event["attributes"]["number"] == pull_request.split("#")[1]


def test_a_parked_task_keeps_its_arguments_and_its_runs_delivery(site):
    result = site.result(WITH_ARGUMENTS)
    assert (result["patience"], result["started_by"]) == (300, site.payloads[f"{WITH_ARGUMENTS} labeled"])


@pytest.mark.parametrize(
    ("pull_request", "tasks"),
    [
        (CANCELLED, {"merged": "failed"}),
        (PENDING, {"merged": "failed"}),
        (CLOSED_AFTERWARDS, {"merged": "failed"}),
        (BY_HAND, {"merged": "failed"}),
        (OVERTAKEN, {"merged": "skipped"}),
        (SERIAL[2], {"merged": "skipped"}),
        (TEARING_DOWN, {"up": "success", "merged": "failed", "down": "success"}),
    ],
)
def test_a_run_is_cancelled(site, pull_request, tasks):
    assert site.wait_for_end(pull_request) == ("failed", tasks)
    assert f"{pull_request} closed" in site.airflow.api.run(*site.run_of(pull_request))["note"]


def test_a_teardown_knows_its_runs_delivery(site):
    assert site.result(TEARING_DOWN, "down") == f"my-org/{TEARING_DOWN}"


@pytest.mark.parametrize("pull_request", [TASK_CANCELLED, TASK_CANCELLED_AFTERWARDS])
def test_a_task_is_cancelled(site, pull_request):
    assert site.wait_for_end(pull_request) == ("success", {"merged": "skipped", "after": "skipped"})


@pytest.mark.parametrize(
    ("dag_id", "pull_requests", "states"),
    [("serial", SERIAL, ["success", "success", "failed", "success"]), ("rocket", ROCKET, ["success"] * 3)],
)
def test_queued_deliveries_get_a_run_each_in_order(site, dag_id, pull_requests, states):
    assert [site.wait_for_end(pull_request)[0] for pull_request in pull_requests] == states
    assert list(site.runs(dag_id).values()) == [[f"{name} labeled"] for name in pull_requests]


def test_a_delivery_that_waited_for_another_topic_gets_its_run(site):
    assert site.wait_for_end(HALF_MET) == ("success", {"ship": "success"})
    assert [sorted(ids) for ids in site.runs("both").values()] == [[f"{HALF_MET} labeled", "push"]]


def test_a_label_that_was_spelled_in_full_still_starts_its_dag(site):
    pull_request = AFTER_THE_PARSE
    outcome = "SELECT outcome FROM inbound_delivery WHERE delivery_id = :id"
    assert site.select(outcome, id=f"{pull_request} labeled") == ["accepted"]
    assert site.wait_for_end(pull_request) == ("success", {"announce": "success"})


@pytest.mark.parametrize("what", ["labeled", "merged"])
def test_a_redelivery_is_a_duplicate(site, what):
    assert site.send(FINISHED, what) == "duplicate"


@pytest.mark.parametrize(
    ("pull_request", "what", "reason"),
    [
        (FINISHED, "labeled", "started"),
        (QUEUED, "labeled", "started"),
        (ROCKET[0], "labeled", "started"),
        (ROCKET[1], "labeled", "started"),
        (HALF_MET, "labeled", "started"),
        (FINISHED, "merged", "resumed"),
        (EARLY, "merged", "resumed"),
        (CANCELLED, "closed", "run_cancelled"),
        (PENDING, "closed", "run_cancelled"),
        (TEARING_DOWN, "closed", "run_cancelled"),
        (TASK_CANCELLED, "synchronize", "task_cancelled"),
    ],
)
def test_an_old_delivery_is_explained(upgrade, site, pull_request, what, reason):
    site.wait_for_end(pull_request)
    records = {row["delivery_id"]: row["id"] for row in upgrade.left["inbound_delivery"]}
    findings = explanation(site, records[f"{pull_request} {what}"])
    assert (reason, *site.run_of(pull_request)) in what_happened(findings)


def test_an_old_delivery_is_found_by_its_number(site):
    def found():
        answer = site.airflow.api.http.get("/inbound-webhooks/api/deliveries", params={"search": "2"})
        return {delivery["delivery_id"] for delivery in answer.raise_for_status().json()["deliveries"]}

    site.wait_until("the older deliveries to be indexed", lambda: f"{CANCELLED} labeled" in found())


def test_every_old_delivery_has_an_explanation(upgrade, site):
    assert [row for row in upgrade.left["inbound_delivery"] if not explanation(site, row["id"])] == []


def test_the_command_explains_an_old_delivery(site):
    done = site.airflow.cli("webhooks", "explain", f"{CANCELLED} closed", "--output", "json")
    [explained] = json.loads(done.stdout)
    assert what_happened(explained["findings"]) == [("run_cancelled", *site.run_of(CANCELLED))]


def explanation(site, record):
    answer = site.airflow.api.http.get(f"/inbound-webhooks/api/deliveries/{record}")
    return answer.raise_for_status().json()["explanation"]


def what_happened(findings):
    return [(found["reason"], found["dag_id"], found["run_id"]) for found in findings if found["happened"]]

"""
What a release left in the database goes on under this tree as it would have, with the Dag file unchanged.

Nothing here imports the product. It has no ``live`` marker, so that ``--again`` repeats it on every database.
"""

import itertools
import json
import sysconfig
from datetime import datetime, timedelta
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from webhooks_devel import github
from webhooks_devel.code_hosts import posting_to
from webhooks_devel.environment import ROOT, TEST_DAGS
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

# The first release lacks the features from here on.
IN_TURN = "queue#1"
DROPPED = "queue#2"
DROPPED_BY_HAND = "queue#3"
SHARING = "latest#1"
REPLACED = "replace#1"
BATCH = ["batch#1", "batch#2", "batch#3"]
HALF_GREEN = "checks#1"
RED_AGAIN = "checks#2"
GATE_TO_COME = "checks#3"
HALF_APPROVED = "reviews#1"
PARENTS = ["parent#1", "parent#2", "parent#3", "parent#4"]
PARENT_CANCELLED, PARENT_PENDING, PARENT_CLOSED_AFTERWARDS, PARENT_MERGED = PARENTS
CROWD_CANCELLED = "crowd#1"
CROWD_PENDING = "crowd#2"
CROWD_OVERTAKEN = "crowd#3"
CROWD_SPARED = "crowd#4"
MANUAL_CANCELLED = "manual#1"
MANUAL_PENDING = "manual#2"
BY_KEY = {
    fate: [f"commit#{number}", f"path#{number}"]
    for number, fate in enumerate(["cancelled", "pending", "closed afterwards", "spared", "overtaken"], 1)
}
MISSED_LABEL = "gate#12"
MISSED_CLOSE = "gate#13"
TRIGGERED_SINCE = "gate#14"

GATED = [IN_TURN, DROPPED, DROPPED_BY_HAND, SHARING, HALF_GREEN, RED_AGAIN, HALF_APPROVED]
IDLE = [REPLACED, CROWD_CANCELLED, CROWD_PENDING, MANUAL_CANCELLED, MANUAL_PENDING]
IDLE += [name for fate, names in BY_KEY.items() if fate != "overtaken" for name in names]
WAITING_KEYS = {
    *((f"my-org/{name}", 1, "awaiting_active_run") for name in (IN_TURN, DROPPED, DROPPED_BY_HAND)),
    (f"my-org/{SHARING}", 2, "awaiting_active_run"),
    ("my-org/batch", 2, "debouncing"),
}


def use_the_release(site, is_newer):
    airflow = site.airflow
    airflow.cli("db", "migrate")
    airflow.start("api-server", "scheduler-1")
    airflow.cli("dags", "reserialize")
    connection = {"conn_type": "inbound_webhook", "password": github.SECRET}
    if is_newer:
        connection["extra"] = json.dumps(site.host.extras)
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

    if is_newer:
        use_the_newer_features(site)

    # The API server outlives the scheduler, so nothing acts on these.
    airflow.stop("scheduler-1")
    site.send(RESUMED, "merged")
    site.send(PENDING, "closed")
    site.send(QUEUED, "labeled")
    if is_newer:
        leave_newer_work_undone(site)


def use_this_tree(site, is_newer):
    airflow = site.airflow
    # These meet the conditions and waits as the release filed them: no Dag has been parsed again yet.
    site.send(CLOSED_AFTERWARDS, "closed")
    site.send(CLOSED_LATE, "closed", second=-10)
    site.send(BY_HAND, "closed")
    site.send(TASK_CANCELLED_AFTERWARDS, "synchronize")
    site.send(PARKED, "merged")
    if is_newer:
        go_on_with_the_newer_features(site)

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


def use_the_newer_features(site):
    """While the release's scheduler runs."""
    site.airflow.api.request("POST", "/pools", {"name": "no_slots", "slots": 0})
    site.airflow.github.send(github.push(), secret="another secret")
    for pull_request in (*GATED, *IDLE, *PARENTS, *BATCH[:2], MISSED_CLOSE):
        site.send(pull_request, "labeled")
    for pull_request, what in ((MISSED_LABEL, "labeled"), (MISSED_CLOSE, "closed")):
        site.host.send(site.payload(pull_request, what), delivery_id=f"{pull_request} {what}")
    for pull_request in GATED:
        site.wait_for_task(pull_request, "awaiting_input", "gate")
    for pull_request in IDLE:
        site.wait_for_task(pull_request, "scheduled", "idle")
    for pull_request in PARENTS:
        site.wait_for_task(pull_request, "deferred", "wait")
        site.wait_for_task(pull_request.replace("parent", "detached"), "awaiting_input", "gate")

    for pull_request in (IN_TURN, DROPPED, DROPPED_BY_HAND, SHARING, REPLACED):
        site.send_again(pull_request, "labeled", 2)
    site.send_again(SHARING, "labeled", 3)
    site.send_again(SHARING, "labeled", -1)
    for pull_request in (HALF_GREEN, RED_AGAIN):
        site.send(pull_request, "lint success")
    site.send(RED_AGAIN, "lint failure", second=11)
    site.send(HALF_APPROVED, "approved", sender="ada")
    for pull_request in (PARENT_CANCELLED, *BY_KEY["cancelled"], *BY_KEY["overtaken"]):
        site.send(pull_request, "closed")
    for pull_request in (CROWD_CANCELLED, CROWD_OVERTAKEN, CROWD_SPARED):
        site.send(pull_request, "converted_to_draft")
    site.cancel_by_hand(MANUAL_CANCELLED)
    for pull_request in (REPLACED, "awaited#1", "detached#1", CROWD_CANCELLED, MANUAL_CANCELLED):
        site.wait_for_end(pull_request)
    site.wait_for_task(f"{REPLACED} labeled at 2", "scheduled", "idle")
    site.wait_until("the keys to wait", lambda: waiting_keys(site) == WAITING_KEYS)

    missing = "SELECT delivery_id FROM webhook_missed_delivery"
    site.wait_until("the missed deliveries to be found", lambda: len(site.select(missing)) == 2)
    site.airflow.api.trigger("gate", {"pr": f"my-org/{MISSED_CLOSE}"}, run_id="gate_14")
    site.wait_for_task(TRIGGERED_SINCE, "awaiting_input")


def leave_newer_work_undone(site):
    """After the release's scheduler has stopped."""
    site.send(CROWD_PENDING, "converted_to_draft")
    site.cancel_by_hand(MANUAL_PENDING)
    site.send(GATE_TO_COME, "labeled")
    site.send(GATE_TO_COME, "lint success")
    site.send(PARENT_PENDING, "closed")
    for pull_request in BY_KEY["pending"]:
        site.send(pull_request, "closed")
    site.airflow.cli("webhooks", "disable", "retired")
    site.wait_until("the refusal to be counted", lambda: site.get("refusals")["hours"])
    # Too old to be found missing anew, so only what the release has stored can bring them back.
    for attempt in site.host.attempts:
        attempt.at -= timedelta(hours=2)


def go_on_with_the_newer_features(site):
    """Before any Dag is parsed again, and before a scheduler runs."""
    for pull_request in (IN_TURN, SHARING, PARENT_MERGED):
        site.send(pull_request, "merged")
    site.send(DROPPED, "closed")
    site.cancel_by_hand(DROPPED_BY_HAND)
    site.send_again(SHARING, "labeled", -2)
    site.send_again(REPLACED, "labeled", 3)
    site.send(BATCH[2], "labeled")

    for pull_request in (HALF_GREEN, RED_AGAIN, GATE_TO_COME):
        site.send(pull_request, "test success", second=12)
    site.send_again(HALF_APPROVED, "approved", 11, sender="ada")
    site.send_again(HALF_APPROVED, "approved", 12, sender="grace")

    site.send(PARENT_CLOSED_AFTERWARDS, "closed")
    site.send(CROWD_OVERTAKEN, "labeled")
    site.send(CROWD_SPARED, "labeled", second=20)
    site.send_again(MANUAL_CANCELLED, "labeled", 2)
    for pull_request in BY_KEY["closed afterwards"]:
        # Another pull request, of the same commit.
        sha = site.payloads[f"{pull_request} labeled"]["pull_request"]["head"]["sha"]
        site.send(f"{pull_request}00", "closed", sha=sha)
    for pull_request in BY_KEY["spared"]:
        site.send(pull_request, "closed", sha="0" * 39 + "1")
        site.send_again(pull_request, "closed", -10)
    for pull_request in BY_KEY["overtaken"]:
        site.send(pull_request, "labeled")

    # As if somebody had pressed Redeliver. The label is left to the scheduler.
    site.host.endpoint = posting_to(f"{site.airflow.url}/webhooks/github")
    site.host.send(site.payload(MISSED_CLOSE, "closed"), delivery_id=f"{MISSED_CLOSE} closed")


def waiting_keys(site):
    return {
        (key["key"], key["deliveries"], key["awaiting"])
        for dag_id in ("queue", "latest", "batch")
        for key in site.get("runs-per-key", dag_id=dag_id)["waiting"]
    }


def shown(site, is_newer):
    """Return what the REST API says of the things that a migration has to keep."""
    deliveries, waits = (site.get(path, limit=200)[path] for path in ("deliveries", "waits"))
    return {
        "deliveries": {
            d["inbound_delivery_id"]: (d["delivery_id"], d["correlation_key"], d["outcome"])
            for d in deliveries
        },
        "waits": {w["id"]: (w["run_id"], w["state"], w["match"], w["inbound_delivery_id"]) for w in waits},
        "gates": {w["run_id"]: (g["has"], g["lacks"], g["needs"]) for w in waits if (g := w.get("gate"))},
        "conditions": [(c["dag_id"], c["task_id"], c["match"]) for c in site.get("conditions")["conditions"]],
        "keys": is_newer and waiting_keys(site),
        "refusals": is_newer and site.get("refusals")["hours"],
    }


def name_of(commit):
    return "last_release" if commit == RELEASES[-1] else commit[:7]


# Newest first, as pytest groups tests by a parameter's place, and ``newer`` leaves out the oldest.
@pytest.fixture(scope="module", params=RELEASES[::-1], ids=name_of)
def upgrade(request, database_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    release, is_newer = install_release(request.param, folder), request.param != RELEASES[0]
    dags = [TEST_DAGS / "upgrade" if is_newer else TEST_DAGS / "upgrade" / "upgraded.py"]
    with Installation(database_server.create_database(), release, dags, folder / "home") as site:
        use_the_release(site, is_newer)
        before = shown(site, is_newer)
        site.upgrade()
        left = site.rows()
        states = {name: site.states(name) for name in (RESUMED, PENDING, HOLDING, TEARING_DOWN)}
        site.airflow.cli("db", "migrate")
        site.airflow.start("api-server")
        after = shown(site, is_newer)
        use_this_tree(site, is_newer)
        yield SimpleNamespace(site=site, left=left, states=states, before=before, after=after)


newer = pytest.mark.parametrize("upgrade", RELEASES[:0:-1], ids=name_of, indirect=True)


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

    # An hour is counted only once it is over.
    assert {table for table, rows in upgrade.left.items() if not rows} <= {"inbound_hour"}
    assert values("inbound_delivery", "outcome") >= {"accepted", "resumed_wait", "cancel_requested", "early"}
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


@newer
def test_the_release_left_every_newer_kind_of_request(upgrade):
    def kind(row):
        kinds = {
            "broadcast": not row["dag_id"],
            "child": row["child"] not in (None, "null"),
            "by hand": row["person"],
            "replacing": row["names_digest"] == "replace",
            "custom key": row["names_digest"],
        }
        return next((name for name, holds in kinds.items() if holds), "plain")

    found = {(kind(row), row["state"]) for row in upgrade.left["webhook_cancel_request"]}
    either = itertools.product(("plain", "broadcast", "by hand", "custom key"), ("applied", "pending"))
    assert found == {*either, ("child", "applied"), ("replacing", "applied")}


def test_the_rest_api_shows_after_the_migration_what_it_showed_before(upgrade):
    assert upgrade.after == upgrade.before
    assert upgrade.after["deliveries"].keys() == {row["id"] for row in upgrade.left["inbound_delivery"]}
    assert upgrade.after["waits"].keys() == {row["id"] for row in upgrade.left["inbound_wait"]}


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
    [delivery] = site.get("deliveries", delivery_id=f"{pull_request} labeled")["deliveries"]
    assert delivery["outcome"] == "accepted"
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
        return {delivery["delivery_id"] for delivery in site.get("deliveries", search="2")["deliveries"]}

    site.wait_until("the older deliveries to be indexed", lambda: f"{CANCELLED} labeled" in found())


def test_every_old_delivery_has_an_explanation(upgrade, site):
    assert [row for row in upgrade.left["inbound_delivery"] if not explanation(site, row["id"])] == []


def test_the_command_explains_an_old_delivery(site):
    done = site.airflow.cli("webhooks", "explain", f"{CANCELLED} closed", "--output", "json")
    [explained] = json.loads(done.stdout)
    assert what_happened(explained["findings"]) == [("run_cancelled", *site.run_of(CANCELLED))]


@newer
def test_a_key_that_waited_its_turn_gets_its_run_after_the_first(site):
    names = (IN_TURN, f"{IN_TURN} labeled at 2")
    assert [site.wait_for_end(name)[0] for name in names] == ["success", "success"]
    first, second = (site.airflow.api.run(*site.run_of(name)) for name in names)
    assert datetime.fromisoformat(first["end_date"]) <= datetime.fromisoformat(second["queued_at"])


@newer
@pytest.mark.parametrize(
    ("name", "deliveries"),
    [
        (f"{SHARING} labeled at 3", [f"{SHARING} labeled at 2", f"{SHARING} labeled at 3"]),
        (BATCH[0], [f"{pull_request} labeled" for pull_request in BATCH]),
    ],
)
def test_deliveries_that_waited_share_a_run(site, name, deliveries):
    assert site.wait_for_end(name)[0] == "success"
    dag_id, run_id = site.run_of(name)
    assert sorted(site.runs(dag_id)[run_id]) == deliveries


@newer
@pytest.mark.parametrize(
    ("delivery_id", "reason"),
    [
        (f"{DROPPED} labeled at 2", "dropped_by_cancel"),
        (f"{DROPPED_BY_HAND} labeled at 2", "dropped_by_cancel"),
        (f"{SHARING} labeled at -1", "superseded"),
        (f"{SHARING} labeled at -2", "superseded"),
    ],
)
def test_a_delivery_that_is_dropped_or_too_old_gets_no_run(site, delivery_id, reason):
    site.wait_until(reason, lambda: reason in {found["reason"] for found in findings_of(site, delivery_id)})
    assert not any(delivery_id in ids for ids in site.runs(delivery_id.split("#")[0]).values())


@newer
@pytest.mark.parametrize(
    ("pull_request", "deliveries"),
    [
        (HALF_GREEN, ["lint success", "test success"]),
        (GATE_TO_COME, ["lint success", "test success"]),
        (HALF_APPROVED, ["approved at 11", "approved at 12"]),
    ],
)
def test_a_half_met_gate_opens_with_the_other_half(site, pull_request, deliveries):
    counted = site.result(pull_request, "gate")["deliveries"]
    assert [one["delivery_id"] for one in counted] == [f"{pull_request} {what}" for what in deliveries]


@newer
def test_a_check_that_had_turned_red_holds_its_gate_until_it_is_green(site):
    dag_id, run_id = site.run_of(RED_AGAIN)
    [wait] = site.get("waits", dag_id=dag_id, run_id=run_id)["waits"]
    assert (wait["state"], wait["gate"]["has"], wait["gate"]["lacks"]) == ("registered", ["test"], ["lint"])
    site.send_again(RED_AGAIN, "lint success", 13)
    assert site.wait_for_end(RED_AGAIN) == ("success", {"gate": "success"})


@newer
def test_a_childs_gate_is_about_its_parents_pull_request(site):
    assert site.result("detached#4", "gate")["delivery_id"] == f"{PARENT_MERGED} merged"


@newer
@pytest.mark.parametrize(
    ("name", "cancel", "reason"),
    [
        (DROPPED, f"{DROPPED} closed", "run_cancelled"),
        (REPLACED, f"{REPLACED} labeled at 2", "run_cancelled"),
        (f"{REPLACED} labeled at 2", f"{REPLACED} labeled at 3", "run_cancelled"),
        *((f"parent#{n}", f"parent#{n} closed", "run_cancelled") for n in (1, 2, 3)),
        *((f"detached#{n}", f"parent#{n} closed", "run_cancelled") for n in (1, 2, 3)),
        *((f"awaited#{n}", f"parent#{n} closed", "child_cancelled") for n in (1, 2, 3)),
        *(
            (name, f"{name} converted_to_draft", "run_cancelled")
            for name in (CROWD_CANCELLED, CROWD_PENDING, CROWD_OVERTAKEN)
        ),
        *(
            (name, f"{name} closed", "run_cancelled")
            for name in (*BY_KEY["cancelled"], *BY_KEY["pending"], *BY_KEY["overtaken"], MISSED_CLOSE)
        ),
        *((name, f"{name}00 closed", "run_cancelled") for name in BY_KEY["closed afterwards"]),
    ],
)
def test_a_newer_kind_of_run_is_cancelled_and_explained(site, name, cancel, reason):
    assert site.wait_for_end(name)[0] == "failed"
    assert cancel in site.airflow.api.run(*site.run_of(name))["note"]
    assert (reason, *site.run_of(name)) in what_happened(findings_of(site, cancel))


@newer
@pytest.mark.parametrize("pull_request", [MANUAL_CANCELLED, MANUAL_PENDING, DROPPED_BY_HAND])
def test_a_cancel_by_hand_ends_its_run_and_keeps_a_replay_from_starting_it(site, pull_request):
    assert site.wait_for_end(pull_request)[0] == "failed"
    dag_id, run_id = site.run_of(pull_request)
    assert "admin" in site.airflow.api.run(dag_id, run_id)["note"]
    [cancel] = site.get("deliveries", correlation_key=f"my-org/{pull_request}", outcome="manual_cancel")[
        "deliveries"
    ]
    assert ("run_cancelled", dag_id, run_id) in what_happened(
        explanation(site, cancel["inbound_delivery_id"])
    )
    label = record_of(site, f"{pull_request} labeled")
    replay = site.post("replays", dag_id=dag_id, inbound_delivery_id=label, again=True, dry_run=True)
    assert [one["result"] for one in replay["deliveries"]] == ["cancelled"]


@newer
@pytest.mark.parametrize(
    "name",
    [
        f"{REPLACED} labeled at 3",
        "awaited#4",
        CROWD_SPARED,
        f"{MANUAL_CANCELLED} labeled at 2",
        *BY_KEY["spared"],
    ],
)
def test_a_run_that_no_cancel_is_meant_for_goes_on(site, name):
    def is_pending(cancel):
        return any(
            request["state"] == "pending"
            for request in site.get(f"deliveries/{cancel['inbound_delivery_id']}")["requests"]
        )

    cancels = site.get("deliveries", correlation_key=f"my-org/{name.split()[0]}")["deliveries"]
    site.wait_until("the cancels to be applied", lambda: not any(map(is_pending, cancels)))
    site.wait_until(
        f"the run of {name} to go on", lambda: site.states(name) == ("running", {"idle": "scheduled"})
    )


@newer
def test_a_missed_label_is_recovered(site):
    site.wait_for_task(MISSED_LABEL, "awaiting_input")


@newer
def test_a_missed_close_spares_the_run_that_was_triggered_since(site):
    site.wait_for_end(MISSED_CLOSE)
    site.send(MISSED_CLOSE, "merged")
    assert site.wait_for_end(TRIGGERED_SINCE) == ("success", {"merged": "success"})


@newer
def test_a_disabled_webhook_stays_disabled(site):
    states = {webhook["name"]: webhook["state"] for webhook in site.get("webhooks")["webhooks"]}
    assert states["retired"] == "disabled"


def record_of(site, delivery_id):
    [delivery] = site.get("deliveries", delivery_id=delivery_id)["deliveries"]
    return delivery["inbound_delivery_id"]


def findings_of(site, delivery_id):
    return explanation(site, record_of(site, delivery_id))


def explanation(site, record):
    return site.get(f"deliveries/{record}")["explanation"]


def what_happened(findings):
    return [(found["reason"], found["dag_id"], found["run_id"]) for found in findings if found["happened"]]

import io
import json

import pytest
import yaml
from airflow.models import Connection, DagModel
from airflow.models.asset import AssetEvent
from airflow.models.dagbag import DagPriorityParsingRequest
from airflow.models.dagwarning import DagWarning
from airflow.sdk import Asset, PartitionedAssetTimetable, WebhookMatch, WebhookTopic
from sqlalchemy import select, update

from airflow_webhooks.core.connections.loading import load_webhook
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.payloads import payload_of
from airflow_webhooks.core.sources.registry import BUILT_IN
from airflow_webhooks.sdk import CommitStatus
from airflow_webhooks.shared import seams
from webhooks_devel.dags import LABELED, PUSHED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.senders import EXTRAS, TYPICAL, WITH_SECRET, s3_record


@pytest.fixture
def github(webhooks):
    assert webhooks("add", "github").failure == ""


def labeled(number=7, label="preview", **fields):
    return pull_request("labeled", number, label=label, **fields)


def test_add_prints_the_secret_that_the_webhook_then_has(webhooks, stage):
    out = webhooks("add", "ci", "--source-type", "gitea").out
    assert "http://localhost:8080/webhooks/ci" in out
    webhook = load_webhook("ci")
    assert (webhook.source_type, out.count(webhook.secrets[0])) == ("gitea", 1)
    assert "exists, and is unchanged" in webhooks("add", "ci", "--source-type", "github").failure
    assert load_webhook("ci").secrets == webhook.secrets
    entries = stage.audit_log("cli_webhooks_add")
    assert entries
    assert not any(webhook.secrets[0] in entry.extra for entry in entries)


@pytest.mark.parametrize("option", [["--extra", "{}"], ["--extra={}"]])
def test_add_keeps_its_extras_from_the_audit_log(webhooks, stage, monkeypatch, option):
    extra = '{"hook_token": "t0ken", "previous_secret": "t0ken"}'
    arguments = ["add", "ci", "--source-type", "github", *(word.format(extra) for word in option)]
    monkeypatch.setattr("sys.argv", ["airflow", "webhooks", *arguments])
    assert webhooks(*arguments).failure == ""
    [entry] = stage.audit_log("cli_webhooks_add")
    assert ("--extra" in entry.extra, "t0ken" in entry.extra) == (True, False)
    assert load_webhook("ci").secrets[1] == "t0ken"


def test_add_has_the_dags_that_were_warned_parsed_again(webhooks, sync_dags, session):
    dag = preview(cancel_on=WebhookMatch("gitlab", match={"acton": "closed"}))
    sync_dags(dag)
    assert "'gitlab' is not served" in session.scalar(select(DagWarning.message))
    webhooks("add", "gitlab")
    webhooks("enable", "gitlab")
    assert session.scalars(select(DagPriorityParsingRequest.relative_fileloc)).all() == [dag.relative_fileloc]
    sync_dags(dag)
    assert "Did you mean 'action'?" in session.scalar(select(DagWarning.message))


def test_add_makes_a_usable_secret_for_every_source(webhooks, settings):
    settings(names=",".join(BUILT_IN))
    made = {
        name: webhooks("add", name, "--extra", json.dumps(EXTRAS.get(name, {})), "-o", "json").json()
        for name in BUILT_IN
    }
    for name, one in made.items():
        assert load_webhook(name).secrets == ((one["secret"],) if name in WITH_SECRET else ())
    assert len({made[name]["secret"] for name in WITH_SECRET}) == len(WITH_SECRET)
    assert made["sns"]["secret"] is None
    assert made["airbyte"]["url"].endswith(f"/webhooks/airbyte?token={made['airbyte']['secret']}")
    checked = webhooks("check").out
    for name, (payload, event) in TYPICAL.items():
        assert f"Takes deliveries from {name} at" in checked
        given = ("--data", json.dumps(payload), *(("--event", event) if event else ()))
        assert [one["outcome"] for one in webhooks("explain", name, *given, "-o", "json").json()] == ["early"]
    assert "Only Amazon can sign" in webhooks("send-test", "sns", "--data", "{}").failure


def test_explain_tells_of_each_event_of_a_request(webhooks, settings):
    settings(names="s3")
    webhooks("add", "s3")
    body = json.dumps({"Records": [s3_record("a"), s3_record("b")]})
    explained = webhooks("explain", "s3", "--data", body, "-o", "json").json()
    assert [one["correlation_key"] for one in explained] == ["lake/a", "lake/b"]


def test_add_takes_a_senders_own_secret_and_does_not_print_it(webhooks, settings, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(" from-slack\r\n"))
    assert "from-slack" not in webhooks("add", "slack", "--secret-stdin").out
    settings(names="slack")
    assert load_webhook("slack").secrets == ("from-slack",)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["GitHub"], "lower-case"),
        (["githb"], "Did you mean 'github'? Give --source-type"),
        (["orders", "--source-type", "hmac_json"], "with --extra"),
        (["github", "--extra", "[]"], "must be a JSON object"),
    ],
)
def test_add_creates_nothing_that_could_not_work(arguments, cause, webhooks, session):
    assert cause in webhooks("add", *arguments).failure
    assert session.scalars(select(Connection)).all() == []


def test_check_lists_what_a_webhook_starts_and_cancels(github, webhooks, sync_dags, scheduler):
    sync_dags(preview(deploy={"cancel_on": PUSHED}), preview("off", is_paused_upon_creation=True))
    result = webhooks("check")
    assert result.failure == ""
    for line in (
        f"ok       preview: Starts on {LABELED.name}.",
        "ok       preview: Cancels the Dag on pull_request, if action is closed.",
        "ok       preview: Cancels the task 'deploy' on pull_request, if action is synchronize.",
        f"warning  off: {LABELED.name} does not start it. The Dag is paused.",
    ):
        assert line in result.out


def test_check_prints_each_heading_once(github, webhooks, sync_dags, scheduler):
    sync_dags(preview(webhook_status=CommitStatus("missing")))
    out = webhooks("check").out
    headings = [line for line in out.splitlines() if line in ("Airflow", "Webhook github", "Dags")]
    assert headings == ["Airflow", "Webhook github", "Dags"]
    assert "preview: " in out.partition("\nDags\n")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"schedule": WebhookTopic("githb/*/push")}, "'githb' is not served. Did you mean"),
        ({"schedule": Asset("jira/OPS/jira:issue_created")}, "Did you mean 'issue_created'?"),
        ({"schedule": PartitionedAssetTimetable(assets=LABELED)}, "The Dag is partitioned"),
        ({"cancel_on": WebhookMatch("jira", events=["jira:issue_updated"])}, "mean 'issue_updated'?"),
        ({"cancel_on": WebhookMatch("github", match={"acton": "closed"})}, "Did you mean 'action'?"),
    ],
)
def test_check_fails_on_what_can_never_work(
    arguments, cause, github, webhooks, settings, sync_dags, scheduler
):
    settings(names="github,jira")
    webhooks("add", "jira")
    sync_dags(preview(**arguments))
    result = webhooks("check", "-o", "json")
    (problem,) = [r for r in result.json() if r["level"] == "problem" and r["dag_id"] == "preview"]
    assert (cause in problem["message"], "problem" in result.failure) == (True, True)


def test_check_fails_on_a_broken_seam_an_idle_option_no_scheduler_and_a_bad_setting(
    webhooks, monkeypatch, settings
):
    webhooks("add", "github", "--extra", '{"event_field": "type"}')
    monkeypatch.setattr(seams.declared()[0], "problem", "It could not attach.")
    result = webhooks("check")
    assert result.failure == "Found 3 problems."
    for cause in ("It could not attach.", "'event_field' means nothing", "No scheduler is running"):
        assert cause in result.out
    settings(max_body_bytes="lots")
    assert "[webhooks] max_body_bytes = lots" in webhooks("check").failure


def test_deliveries_are_listed_newest_first_and_filtered(webhooks, sync_dags, stage):
    sync_dags(preview())
    for delivery_id, payload in {"a": labeled(7), "b": labeled(8), "c": pull_request("closed", 7)}.items():
        stage.send(payload, delivery_id=delivery_id)

    def ids(*arguments):
        return [
            row["delivery_id"] for row in yaml.safe_load(webhooks("deliveries", *arguments, "-o", "yaml").out)
        ]

    assert ids() == ids("github") == ["c", "b", "a"]
    assert ids("--correlation-key", "My-Org/web#7") == ["c", "a"]
    assert ids("--search", " web#7 ") == ["c", "a"]
    assert ids("--outcome", "accepted", "--limit", 1) == ["b"]
    assert "Did you mean 'github'?" in webhooks("deliveries", "githb").failure


def test_explain_takes_the_senders_id_before_a_records_number(webhooks, stage):
    first = stage.send(labeled(1), delivery_id="a").inbound_delivery_id
    second = stage.send(labeled(2), delivery_id=str(first)).inbound_delivery_id

    def key(typed):
        return webhooks("explain", typed, "-o", "json").json()[0]["correlation_key"][-1]

    assert [key(typed) for typed in (" a ", first, second, f"record:{first}")] == ["1", "2", "2", "1"]
    assert "`airflow webhooks deliveries`" in webhooks("explain", "9" * 30).failure
    assert "with --data" in webhooks("explain", "github").failure
    assert "There is no Dag 'typo'" in webhooks("explain", "a", "--dag-id", "typo").failure


def test_a_dry_run_writes_nothing(github, webhooks, sync_dags, scheduler, statements):
    sync_dags(preview())
    dry_run = ("explain", "github", "--event", "pull_request", "--data")
    with statements() as sql:
        out = webhooks(*dry_run, json.dumps(labeled())).out
    assert "yes preview\n      It would start a run" in out
    assert sql.matching(r"^(?!SELECT|WITH)|\b(INSERT|UPDATE|DELETE)\b") == []
    assert "It would get a 400" in webhooks(*dry_run, "{").failure


@pytest.mark.parametrize("output", ["table", "plain", "json", "yaml"])
def test_a_senders_text_stays_text(output, webhooks, sync_dags, stage, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    markup, controls = "<img src=x onerror=alert(1)>[red]:smile:[/b]", "\x1b[2J\x9b\u202e\r"
    sync_dags(preview(cancel_on=WebhookMatch("github", match={"label": "x"})))
    payload = labeled(label=markup + controls, repository=f"[b]o:smile:[/i]{controls}r")
    record = stage.send(payload, delivery_id="[/]").inbound_delivery_id
    explained, listed = (
        webhooks("explain", record, "-o", output).out,
        webhooks("deliveries", "-o", output).out,
    )
    assert markup in " ".join(explained.replace("\\\n", "").split()).replace(" \\ ", " ")
    assert "[b]o:smile:[/i]" in listed
    assert not set(explained + listed) & set("\x1b\x9b\u202e\r")


@pytest.mark.parametrize("store_payload", ["full", "summary"])
def test_replay_starts_a_dag_that_was_unpaused_once(
    store_payload, github, webhooks, sync_dags, stage, session
):
    sync_dags(preview(is_paused_upon_creation=True))
    stage.send(labeled(), delivery_id="d-1", store_payload=store_payload)
    session.execute(update(DagModel).values(is_paused=False))
    assert "The outcome is accepted" in webhooks("replay", "d-1").out
    assert "is a duplicate" in webhooks("replay", "d-1").failure
    (event,), (record,) = session.scalars(select(AssetEvent)), stage.rows(inbound_delivery)
    assert (event.extra["payload"], event.extra["delivery_id"]) == (payload_of(record), "d-1")
    assert record.payload_form == store_payload


def test_replay_needs_the_payload_and_one_delivery(github, webhooks, stage):
    stage.send(labeled(), delivery_id="bare", store_payload="none")
    assert "Redeliver it at the sender" in webhooks("replay", "bare").failure
    for name in ("github", "mirror"):
        stage.send(labeled(8), delivery_id="twice", webhook=name)
    assert "(to mirror), record:" in webhooks("replay", "twice").failure


def test_check_warns_of_an_airflow_release_that_was_not_tested(github, webhooks, monkeypatch):
    def warnings():
        results = webhooks("check", "-o", "json").json()
        return [r["message"] for r in results if r["level"] == "warning" and "tested" in r["message"]]

    assert warnings() == []
    release = f"{seams.airflow_line()}.99"
    monkeypatch.setattr("airflow.__version__", release)
    [warning] = warnings()
    assert f"not on {release}" in warning

import html
import json
import re
from datetime import timedelta
from unittest import mock

import pytest
from airflow._shared.timezones import timezone
from airflow.models import Connection
from sqlalchemy import delete, update

from airflow_webhooks.core.connections.loading import read_webhook
from airflow_webhooks.core.connections.refusals import Bucket, Cause, Tally, add_refusals, hour_of
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.counts import counts_by_hour, store_counts
from airflow_webhooks.core.diagnostics.declared import looks_misspelled
from airflow_webhooks.core.recovery.hooks import hooks_of
from airflow_webhooks.core.recovery.state import write_state
from airflow_webhooks.core.ui.rendering import prose
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel import dags
from webhooks_devel.components import beside
from webhooks_devel.github import pull_request, review
from webhooks_devel.waits import Try

LABELED = "github/my-org/web/pull_request/labeled"


@pytest.fixture
def read(login, session):
    """Return the text of a page, or of its element with an id."""

    def read(path, part=None, user="admin", **params):
        page = login(user).get(path, params=params).raise_for_status().text
        if part:
            found = re.search(rf'<(\w+)[^>]* id="{part}".*?</\1>', page, re.S)
            page = found[0] if found else ""
        page = re.sub(r"</?(a|b|bdi|code)\b[^>]*>", "", page)
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())

    return read


@pytest.fixture
def send(stage):
    """Return the path of the delivery's page."""
    return lambda *what, **fields: (
        f"/deliveries/{stage.send(pull_request(*what, **fields)).inbound_delivery_id}"
    )


def test_a_paused_dag_is_named_as_the_cause(read, send, sync_dags):
    sync_dags(dags.preview(is_paused_upon_creation=True))
    page = send("labeled", label="go")
    send("opened")
    assert "Why nothing has happened preview The Dag is paused. Run airflow dags unpause" in read(
        page, "cause"
    )
    feed = read("/deliveries", outcome="dag_paused")
    assert ("dag_paused Missed by paused preview" in feed, "opened" in feed) == (True, False)


def test_a_search_says_while_older_records_are_left_out(read, send, session, login):
    send("opened", 41)
    assert len(login("admin").get("/api/deliveries?search=41").json()["deliveries"]) == 1
    assert "yet to index" not in read("/deliveries", search="41")
    session.execute(update(inbound_delivery).values(repository_hash=None))
    session.commit()
    assert "yet to index" in read("/deliveries", search="41")


def test_a_close_is_listed_by_what_it_cancelled(read, send, sync_dags, scheduler):
    sync_dags(dags.preview(), dags.preview("idle", schedule=None))
    send("labeled", 1, label="go")
    scheduler.step()
    send("closed", 1)
    page = send("closed", 2)
    assert "Cancel pending in" in read("/deliveries", search="#1")
    scheduler.step()
    cancelling = read("/deliveries", search="#1")
    assert ("Cancelled the run of preview" in cancelling, "idle" in cancelling) == (True, False)
    assert "Nothing was cancelled" in read("/deliveries", search="#2")
    assert "Nothing was cancelled" in read(page, "effects")
    assert "no queued or running run was about 'my-org/web#2'" in read(page, "cause")
    assert "Cancelled" not in read("/deliveries", user="no_runs")


def test_a_cancel_that_could_not_be_done_shows_beside_one_that_was(read, send, sync_dags, scheduler):
    sync_dags(dags.preview(), dags.preview("lost"))
    send("labeled", label="go")
    scheduler.step()
    send("closed")
    bag = scheduler.runner.scheduler_dag_bag
    load = bag.get_dag_for_run

    def load_only_preview(dag_run, session):
        return load(dag_run, session=session) if dag_run.dag_id == "preview" else None

    with mock.patch.object(bag, "get_dag_for_run", load_only_preview):
        scheduler.step()
    feed = read("/deliveries")
    assert ("Cancelled the run of preview" in feed, "Could not cancel in lost" in feed) == (True, True)


def test_what_a_viewer_may_not_read_is_not_said_to_be_nothing(read, send, story, trigger_run, make_wait):
    for user, record_id in [("no_runs", story.labeled), ("no_tasks", story.synchronize)]:
        assert read(f"/deliveries/{record_id}", "cause", user) == ""
        assert "that you may not read is left out" in read(f"/deliveries/{record_id}", "effects", user)
    assert "is left out" not in read(f"/deliveries/{story.labeled}", "effects", "integrator")
    make_wait(trigger_run("preview"), match={"number": 8})
    assert read(send("edited", 8), "cause", "no_tasks") == ""


def test_a_delivery_shows_how_far_it_brought_a_gate(read, send, sync_dags, scheduler, stage, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    sync_dags(dags.preview())
    send("labeled", 7, label="go")
    scheduler.step()
    task = Try(stage.task_instances(stage.runs()[0], "deploy")[0].id)
    until = WebhookMatch("github", match={"review_state": "approved"})
    task.start().register_gate(until=until, for_each={"sender": ["ana", "ben"]}).park()
    first, last = (
        f"/deliveries/{stage.send(review('approved', 7, sender=name)).inbound_delivery_id}"
        for name in ("ana", "ben")
    )
    assert "It counted toward the gate. Of sender, the gate has 'ana'" in read(first, "explanation")
    assert "Seen by a gate in preview" in read(first, "effects")
    assert "It opened the gate" in read(last, "explanation")
    assert [read("/deliveries", user=user).count("by a gate") for user in ("admin", "no_tasks")] == [1, 0]


def test_a_delivery_shows_child_runs_to_their_readers(read, send, sync_dags, scheduler, stage, trigger):
    sync_dags(dags.preview(), dags.preview("hush_dag", schedule=None, cancel_on=None))
    label = send("labeled", label="go")
    scheduler.step()
    trigger(stage.runs()[0], "hush_dag", run_id="hush-run", waits=True)
    close = send("closed")
    scheduler.step()
    for verb, page in [("Started", label), ("Cancelled", close)]:
        assert f"{verb} the run hush-run of hush_dag through its parent" in read(page, "effects")
        assert "hush" not in read(page, user="integrator")
    assert "hush_dag the run through its parent" in read(close, "requests")


def test_a_misspelled_label_leads_with_the_nearest_dag(read, send, sync_dags, login):
    others = [dags.preview(f"a{n}", schedule=WebhookTopic(f"{LABELED}/other-{n}")) for n in range(11)]
    sync_dags(*others, dags.preview(schedule=WebhookTopic(f"{LABELED}/deploy-preview")))
    page = send("labeled", label="deploy-previw")
    cause = read(page, "cause")
    assert cause.startswith("Why nothing has happened preview This looks like a typo")
    assert "If 'deploy-preview' is right, correct it at the sender" in cause
    assert login("admin").get(f"/api{page}").json()["likeliest_cause"]["dag_id"] == "preview"
    assert "No Dag that you may read schedules on it" in read(send("labeled", label="docs"), "cause")


def test_a_misspelled_cancel_on_shows_though_the_delivery_did_something(read, send, sync_dags, scheduler):
    sync_dags(dags.preview(cancel_on=WebhookMatch("github", match={"label": "stop-previews"})))
    page, plain = send("labeled", label="stop-preview"), send("labeled", label="go")
    scheduler.step()
    assert "What it missed preview A cancel_on of the Dag does not match" in read(page, "cause")
    assert read(plain, "cause") == ""


def test_words_that_differ_on_purpose_are_no_typos():
    typos = [("main", "mian"), ("Web", "web"), ("deploy-preview", "deploy_previw"), ("labeled", "labelled")]
    meant = [("labeled", "unlabeled"), ("opened", "reopened"), ("team-1", "team-2"), ("web", "wob")]
    meant += [
        ("opened", "closed"),
        ("main", "mars"),
        ("deploy-eu", "deploy-us"),
        ("pull_request", "pull_request_review"),
        ("labeled", ""),
    ]
    assert [pair for pair in typos + meant if looks_misspelled(*pair)] == typos


def test_a_typo_in_a_dags_id_keeps_the_page_and_offers_only_readable_dags(read, story, login):
    page = f"/deliveries/{story.labeled}"
    assert "There is no Dag Previw that you may read. Did you mean preview?" in read(page, dag_id="Previw")
    assert "hush_dag" not in read(page, user="integrator", dag_id="hush_dog")
    assert "Did you mean 'preview'?" in login("admin").get(f"/api{page}?dag_id=previw").json()["detail"]


def test_a_deliverys_page_has_filters_keys_and_what_per_key_did(read, send, sync_dags, scheduler):
    topic = WebhookTopic(LABELED, match={"label": "go"}, key="head_sha")
    sync_dags(dags.preview(schedule=topic, webhook_runs=PerKey(debounce=timedelta(hours=1))))
    page = send("labeled", label="go", sha="c0ffee1")
    scheduler.step()
    assert f"preview {LABELED} label = go head_sha 'c0ffee1'" in read(page, "subscriptions")
    assert "It is waiting for a run. Under debounce" in read(page, "cause")
    assert "Waits to start preview" in read("/deliveries")
    assert "It wants label to be 'go'" in read(send("labeled", label="docs"), "cause")


def test_the_webhooks_page_has_those_not_served_refusals_and_counts(read, stage, sync_dags, session):
    sync_dags(dags.preview(is_paused_upon_creation=True))
    now = timezone.utcnow()
    for action, hours in [("opened", 0), ("labeled", 5), ("edited", 50), ("assigned", 200)]:
        stage.send(pull_request(action), received_at=now - timedelta(hours=hours))
    session.add(Connection("webhook_gitlab", "inbound_webhook", password="secret"))
    add_refusals({Bucket("github", hour_of(now), Cause.NOT_VERIFIED): Tally(1200, now)}, session=session)
    session.commit()
    github = read("/webhooks", "webhook-github")
    assert "early 2 / 3 dag_paused 1 / 1 refused 1,200 / 1,200" in github
    assert re.search("Not verified Set the same secret .* 1,200 1,200", github)
    assert re.match(
        "gitlab not served .* Run airflow webhooks enable gitlab", read("/webhooks", "webhook-gitlab")
    )
    assert "gitlab" not in read("/webhooks", user="integrator")


def test_hours_are_counted_once_and_outlast_their_records(stage, session, statements):
    for hours in (0, 5):
        stage.send(pull_request("opened", hours), received_at=timezone.utcnow() - timedelta(hours=hours))
    store_counts(lambda: None)
    session.execute(delete(inbound_delivery).where(inbound_delivery.c.key_number == 5))
    with statements() as sql:
        counted = counts_by_hour(["github"], session=session)
    assert list(filter(None, counted.values())) == [{"github": {"early": 1}}] * 2
    assert len(sql) < 8
    assert not any(counts_by_hour(["other"], session=session).values())


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "The Dag's off. Run `a <b>`, the Dags' way.",
            "The Dag's off. Run <code>a &lt;b&gt;</code>, the Dags' way.",
        ),
        ("It has 'a`b', not '`<c>`'. Run `d`.", "It has 'a`b', not '`&lt;c&gt;`'. Run <code>d</code>."),
        ("It has " + repr('it\'s "`a`"') + ".", r"""It has 'it\'s "`a`"'."""),
        ("At '2026-01-05T10:00:00+00:00'.", "At '2026-01-05T10:00:00+00:00'."),
        ("At 2026-01-05T10:00:00+00:00.", 'At <time datetime="{0}">{0}</time>.'),
    ],
)
def test_a_message_shows_commands_and_times_as_such_and_quoted_text_as_it_is(message, shown):
    text = str(prose(message)).replace("&#39;", "'").replace("&#34;", '"')
    assert text == shown.format("2026-01-05T10:00:00+00:00")


def test_replay_and_cancel_show_their_dry_runs_to_those_who_may(
    read, send, stage, sync_dags, scheduler, session, login, monkeypatch
):
    def confirm(path, **params):
        page = html.unescape(login("admin").get(path, params=params).text)
        route, body = re.search(r'data-post="/inbound-webhooks(.*?)" data-body="(.*?)">', page).groups()
        with beside(session):
            login("admin").post(route, json=json.loads(body)).raise_for_status()
        scheduler.step()

    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    page, key = send("labeled", label="go"), {"webhook": "github", "key": "my-org/web#1"}
    sync_dags(dags.preview())
    assert "Replay… Cancel runs…" in read(page)
    assert "…" not in read(page, user="integrator").partition("Topics")[0]
    assert "yes preview Queued for a run" in read(f"{page}/replay", "dry-run")
    assert "may not do this This takes permission to trigger" in read(f"{page}/replay", user="integrator")
    scheduler.step()
    assert stage.runs() == []
    confirm(f"{page}/replay")
    assert stage.run_states() == ["running"]
    assert read(f"{page}/replay", "dry-run", dag_id="preview").endswith("replay with 'again'.")

    assert f"Cancel the run {stage.runs()[0].run_id} of preview" in read("/cancel", "dry-run", **key)
    assert "may not do this This takes permission to edit" in read("/cancel", user="integrator", **key)
    assert "Cancel runs…" in read("/timeline", correlation_key=key["key"])
    assert "Cancel runs…" not in read("/timeline", user="integrator", correlation_key=key["key"])
    scheduler.step()
    assert stage.run_states() == ["running"]
    confirm("/cancel", **key)
    assert stage.run_states() == ["failed"]
    assert re.search("by admin .* Cancelled the run of preview", read("/deliveries"))
    [webhook] = login("admin").get("/api/webhooks").json()["webhooks"]
    assert webhook["last_received_at"] == login("admin").get(f"/api{page}").json()["received_at"]


def test_the_state_of_recovery_shows(read, session, monkeypatch):
    def connect(**extra):
        connection = {"conn_type": "inbound_webhook", "password": "secret", "extra": extra}
        monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))

    connect(hook_token="hush-token")
    assert re.search("recovery fails .* hook_url is empty", read("/webhooks"))
    connect(hook_token="hush-token", hook_url="https://github.com/my-org/web/settings/hooks/7")
    assert "No scheduler has looked yet" in read("/webhooks")
    [hook] = hooks_of(read_webhook("github"))
    write_state(hook, {"error": "The token has expired.", "error_at": timezone.utcnow()}, session=session)
    session.commit()
    assert re.search("recovery fails .* Failed at .* The token has expired", read("/webhooks"))
    assert "hush" not in read("/webhooks")

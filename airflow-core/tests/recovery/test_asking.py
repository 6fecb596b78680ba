"""The command and the schedulers' job, against stand-ins for GitHub and GitLab."""

import logging
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from sqlalchemy import delete
from structlog.testing import capture_logs

from airflow_webhooks.core.cli import recover
from airflow_webhooks.core.connections.refusals import Bucket, Cause, Tally, add_refusals, hour_of
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_missed_delivery, webhook_recovery
from airflow_webhooks.core.recovery import asking
from webhooks_devel.code_hosts import TOKEN, GitHubHost, Reply
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request

DOWN = 503


def labeled(number=1):
    return pull_request("labeled", number, label="preview")


def merge_request(number=1):
    about = {"iid": number, "action": "close", "updated_at": datetime.now(UTC).isoformat()}
    project = {"id": 1, "path_with_namespace": "my-group/web"}
    return {"object_kind": "merge_request", "project": project, "object_attributes": about}


def miss(host, count=1, status=DOWN):
    make = labeled if isinstance(host, GitHubHost) else merge_request
    return [host.send(make(len(host.attempts) + 1), status=status).delivery_id for _ in range(count)]


def answered(host, count):
    """Deliveries that were answered and have no record, as after a clean."""
    miss(host, count, status=202)


@pytest.fixture
def slept(monkeypatch):
    """The command's long waits, which take no time."""
    slept = []
    monkeypatch.setattr(recover, "time", SimpleNamespace(sleep=lambda s: slept.append(s) if s else None))
    return slept


def test_the_command_asks_once_for_what_is_missing_oldest_first(hub, webhooks, sync_dags, scheduler, stage):
    sync_dags(preview())
    missed = miss(hub, status=0)
    answered(hub, 220)
    hub.send(labeled(500)).status = 0  # Recorded, though GitHub had stopped waiting.
    missed += miss(hub, status=401) + miss(hub)

    dry = webhooks("recover", "github", "--dry-run")
    assert [line.split()[1] for line in dry.out.splitlines()[1:-1]] == missed
    assert "pull_request/labeled  answered 401" in dry.out
    assert (hub.redelivered, stage.rows(webhook_recovery), stage.rows(webhook_missed_delivery)) == (
        [],
        [],
        [],
    )

    done = webhooks("recover", "github")
    assert (done.failure, done.out.splitlines()[-1], hub.redelivered) == ("", "Recovered 3 of 3.", missed)
    assert "Nothing is missing." in webhooks("recover", "github").out
    scheduler.step(2)
    assert len(stage.runs()) == 4


def test_since_and_the_retention_bound_it(hub, webhooks, settings):
    settings(delivery_retention=24 * 3600)
    _, yesterday, today = miss(hub, 3)
    for attempt, hours in zip(hub.attempts, (23, 20, 1), strict=True):
        attempt.at -= timedelta(hours=hours)
    assert "Would ask for 1." in webhooks("recover", "github", "--dry-run", "--since", "2 hours").out
    webhooks("recover", "github", "--since", f"{hub.now() - timedelta(hours=2):%Y-%m-%d %H:%M}")
    assert "Nothing older" in webhooks("recover", "github", "--since", "3d").out
    assert hub.redelivered == [today, yesterday]
    assert "is no time" in webhooks("recover", "github", "--since", "lunch").failure


def test_a_recovered_delivery_is_not_asked_for_once_its_record_is_cleaned(hub, webhooks, job, session):
    missed = miss(hub)
    job()
    hub.settle()
    for table in (inbound_delivery, webhook_missed_delivery):
        session.execute(delete(table))
        job()
        webhooks("recover", "github", "--all")
    assert hub.redelivered == missed


def test_a_redelivery_that_is_a_duplicate_counts_as_recovered(hub, job, state, sync_dags, scheduler, stage):
    sync_dags(preview())
    payload = labeled()
    hub.send(payload)
    hub.send(payload, status=DOWN)
    assert job() is None
    scheduler.step(2)
    assert ([(one.state, one.status) for one in state().asked], len(stage.runs())) == (
        [("recovered", 200)],
        1,
    )


def test_what_is_refused_for_good_is_asked_for_only_on_demand(hub, webhooks, job, connect, let_time_pass):
    connect("github", **hub.extras, max_body_bytes=10)
    at_once, later = hub.send(labeled(1)).delivery_id, *miss(hub)
    for _ in range(2):
        job()
        let_time_pass(days=1)
    assert "Left out 2" in webhooks("recover", "github").out
    assert hub.redelivered == [later]
    connect("github", **hub.extras)
    assert "Recovered 2 of 2." in webhooks("recover", "github", "--all").out
    assert hub.redelivered == [later, at_once, later]


def test_while_the_endpoint_is_down_one_delivery_tries_it(hub, job, state, let_time_pass, webhooks):
    endpoint, hub.endpoint = hub.endpoint, lambda *_: DOWN
    missed = miss(hub, 5)
    for _ in range(asking.MAX_STRIKES + 1):
        assert job() == asking.RETRY_SECONDS
        let_time_pass(hours=1)
    assert hub.redelivered == missed[:1] * (asking.MAX_STRIKES + 1)
    stopped = webhooks("recover", "github")
    assert ("Stopped after 3" in stopped.out, stopped.failure[:16]) == (True, "5 did not arrive")
    hub.endpoint = endpoint
    let_time_pass(hours=1)
    assert job() is None
    assert (hub.redelivered[-5:], state().counts["recovered"]) == (missed, 5)


def test_a_delivery_that_alone_keeps_failing_holds_up_none_and_is_given_up(hub, job, state, let_time_pass):
    bad, good = miss(hub, 2)
    endpoint = hub.endpoint
    hub.endpoint = lambda body, headers: DOWN if bad in headers.values() else endpoint(body, headers)
    for _ in range(asking.MAX_STRIKES + 2):
        for _ in range(2):
            hub.settle()
            answered(hub, 1)
            job()
        let_time_pass(hours=2)
    assert hub.redelivered == [bad, good] + [bad] * (asking.MAX_STRIKES - 1)
    assert state().counts == {"missing": 0, "recovered": 1, "refused": 0, "given_up": 1}


def test_the_job_starts_an_hour_back_and_then_reads_only_what_is_new(hub, job):
    _, recent = miss(hub, 2)
    answered(hub, 250)
    for attempt in hub.attempts:
        attempt.at -= timedelta(minutes=90 if attempt is hub.attempts[0] else 30)
    job()
    hub.settle()
    hub.requests.clear()
    job()
    assert (hub.redelivered, len(hub.requests)) == ([recent], 1)


def test_a_list_past_the_limit_says_what_is_left(hub, webhooks, monkeypatch):
    monkeypatch.setattr(asking, "MAX_ATTEMPTS", 100)
    answered(hub, 150)
    miss(hub)
    done = webhooks("recover", "github")
    assert "Recovered 1 of 1." in done.out
    assert "Only the newest 100 attempts" in done.failure


def test_organization_and_app_hooks(make_host, connect, webhooks):
    organization, app = (
        make_host("github", "/api/v3/orgs/my-org/hooks/3"),
        make_host("github", "/api/v3/app/hook"),
    )
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    on_one_line = key.private_bytes(*form, serialization.NoEncryption()).decode().replace("\n", " ")
    app.app = "77", key.public_key()
    pages = f"{organization.url}/organizations/my-org/settings/hooks/3, {app.url}/settings/apps/bot"
    connect("github", hook_url=pages, hook_token=TOKEN, app_id=77, app_private_key=on_one_line)
    organization.send(labeled(1), status=DOWN)
    app.send(labeled(2), status=DOWN)
    assert webhooks("recover", "github").out.count("Recovered 1 of 1.") == 2


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (Reply(403, {}, {"Retry-After": "90"}), 90),
        (Reply(403, {"message": "You have exceeded a secondary rate limit."}), 60),
        (Reply(429), 60),
    ],
)
def test_the_command_waits_out_a_rate_limit(hub, webhooks, slept, reply, seconds):
    miss(hub)
    hub.replies = [reply, None, reply]
    assert "Recovered 1 of 1." in webhooks("recover", "github").out
    assert slept == [seconds, seconds]


@pytest.mark.parametrize("status", [200, 403])
def test_the_job_leaves_a_sender_alone_until_its_limit_resets(hub, job, state, let_time_pass, status):
    answered(hub, 1)
    missed = miss(hub)
    used_up = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 1800)}
    hub.replies = [hub._page(100, None)._replace(status=status, headers=used_up)]
    assert job() > 1000
    assert job() > 1000
    assert (len(hub.requests), state().last_error) == (1, "Waiting for GitHub's rate limit.")
    let_time_pass(hours=1)
    job()
    assert (hub.redelivered, state().last_error) == (missed, None)


@pytest.mark.parametrize("has_times", [True, False])
def test_gitlab_is_asked_for_five_a_minute(make_host, job, let_time_pass, stage, has_times):
    lab = make_host("gitlab", "/api/v4/groups/my-group/hooks/3")
    lab.has_times = has_times
    miss(lab)
    lab.attempts[0].at -= timedelta(days=1)
    missed = []
    for status in [DOWN, 0] * 3 + [DOWN]:
        answered(lab, 7)
        missed += miss(lab, status=status)
    assert 0 < job() <= 61
    assert (lab.redelivered, sum(r.startswith("POST") for r in lab.requests)) == (missed[:5], 5)
    let_time_pass(seconds=61)
    lab.resent_at.clear()
    assert job() is None
    assert [row.delivery_id for row in stage.rows(inbound_delivery)] == lab.redelivered == missed


def test_a_hook_that_gitlab_disabled_is_enabled_without_a_push(lab, job, webhooks, state, stage):
    endpoint, lab.endpoint = lab.endpoint, lambda *_: DOWN
    missed = miss(lab, 4)
    assert "GitLab has disabled the hook" in webhooks("recover", "gitlab", "--dry-run").out
    assert len(lab.attempts) == 4
    job()
    assert "its test failed" in state("gitlab").last_error
    lab.endpoint = endpoint
    job()
    assert (lab.is_disabled, lab.redelivered, state("gitlab").last_error) == (False, missed, None)
    assert [row.event for row in stage.rows(inbound_delivery)] == ["access_token"] + ["merge_request"] * 4
    assert "cannot be recovered" in webhooks("check", "gitlab").out


def test_the_job_does_not_have_gitlab_disable_the_hook(lab, job, let_time_pass):
    endpoint, lab.endpoint = lab.endpoint, lambda *_: DOWN
    missed = miss(lab, 2)
    for _ in range(5):
        job()
        let_time_pass(minutes=2)
    assert (lab.is_disabled, lab.redelivered) == (False, missed[:1])
    lab.endpoint = endpoint
    let_time_pass(minutes=5)
    assert (job(), lab.redelivered[1:]) == (None, missed[::-1])


@pytest.mark.parametrize("options", [(), ("--all",)])
@pytest.mark.parametrize(("count", "status"), [(1, DOWN), (2, 0), (3, DOWN), (2, 400)])
def test_the_command_does_not_have_gitlab_disable_the_hook(lab, webhooks, options, count, status):
    lab.endpoint = lambda *_: status
    miss(lab, count)
    for _ in range(3):
        webhooks("recover", "gitlab", *options)
    assert not lab.is_disabled
    assert len(lab.attempts) == 3


def test_the_command_risks_gitlabs_hook_only_by_force(lab, webhooks):
    missed = miss(lab, 3)
    stopped = webhooks("recover", "gitlab")
    assert ("--force" in stopped.out, "3 did not arrive" in stopped.failure) == (True, True)
    assert lab.redelivered == []
    assert "Recovered 3 of 3." in webhooks("recover", "gitlab", "--force").out
    assert lab.redelivered == missed


def test_a_hook_that_takes_the_test_event_is_left_to_a_person(lab, webhooks):
    lab.settings["resource_access_token_events"] = True
    miss(lab, 4)
    assert "press Test" in webhooks("recover", "gitlab").failure
    assert len(lab.attempts) == 4


def test_a_delivery_that_the_sender_declines_holds_up_no_other(lab, webhooks):
    gone, other = miss(lab, 2)
    lab.replies = [None, None, Reply(422, {"message": "The hook URL has changed."})]
    assert (
        f"{gone} was not sent again. GitLab answered 422: 'The hook URL"
        in webhooks("recover", "gitlab").failure
    )
    assert lab.redelivered == [other]


def test_the_token_goes_to_no_other_host(hub, webhooks):
    miss(hub)
    answered(hub, 100)
    with GitHubHost(hub.endpoint) as other:
        hub.link_root = other.url
        hub.replies = [Reply(301, {}, {"Location": f"{hub.path}/deliveries?per_page=100"})]
        assert "Would ask for 1." in webhooks("recover", "github", "--dry-run").out
        hub.replies = [None, None, Reply(307, {}, {"Location": other.url + hub.path})]
        assert "redirects to another host" in webhooks("recover", "github").failure
        assert other.requests == []


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(401, {"message": f"Bad token {TOKEN}\x1b[2J"}), "wrong, or has expired"),
        (Reply(404, {"message": "Not Found"}), "Check hook_url"),
        (Reply(502, b"<html>"), "GitHub answered 502."),
        (Reply(200, b"<html>"), "not GitHub's list"),
        (Reply(200, [{"id": 1.5}]), "not GitHub's list"),
        (Reply(200, b"", {"Content-Length": "9"}), "could not be reached"),
    ],
)
def test_a_failure_is_named_and_the_token_is_not(hub, webhooks, job, state, caplog, reply, cause):
    caplog.set_level(logging.DEBUG)
    hub.replies = [reply, reply]
    with capture_logs() as logs:
        job()
        told = [state().last_error, webhooks("recover", "github").failure, webhooks("check", "github").out]
    assert all(cause in text and "\x1b" not in text for text in told)
    assert logs[0]["cause"] == told[0]
    assert TOKEN not in f"{told} {logs} {caplog.text}"


def test_check_and_the_command_say_what_is_set_up(hub, connect, webhooks, job):
    assert "has not looked" in webhooks("check", "github").out
    miss(hub)
    job()
    assert "1 recovered" in webhooks("check", "github").out
    connect("github", hook_url=hub.extras["hook_url"])
    assert "hook_token is empty" in webhooks("check", "github").out
    assert "hook_token is empty" in webhooks("recover", "github").failure
    assert (job(), hub.send(labeled(9)).status) == (None, 202)
    connect("github")
    assert "the extras hook_url" in webhooks("recover", "github").failure
    connect("github", source_type="gitea")
    assert "Only github and gitlab" in webhooks("recover", "github").failure


def test_a_recovery_ends_the_warning_that_requests_are_refused(hub, webhooks, job, session):
    miss(hub, status=401)
    hub.attempts[0].at -= timedelta(minutes=1)
    now = datetime.now(UTC)
    add_refusals({Bucket("github", hour_of(now), Cause.NOT_VERIFIED): Tally(1, now)}, session=session)
    assert "The latest requests were refused" in webhooks("check", "github").out
    job()
    assert "The latest requests were refused" not in webhooks("check", "github").out


@pytest.mark.parametrize(
    ("name", "value"), [("SSL_CERT_FILE", "/no/such.pem"), ("HTTPS_PROXY", "ftp://me:pw@")]
)
def test_a_bad_variable_is_named(hub, webhooks, job, state, monkeypatch, name, value):
    monkeypatch.setattr("airflow_webhooks.core.connections.hosts.is_local", lambda _: False)
    monkeypatch.setenv(name.lower(), value)
    monkeypatch.setenv(name, value)
    job()
    for text in (state().last_error, webhooks("recover", "github").failure):
        assert (name in text, value in text) == (True, False)


def test_a_disabled_webhook_is_left_alone_until_it_is_enabled(hub, webhooks, job):
    miss(hub, status=404)
    webhooks("disable", "github")
    job()
    assert "is disabled" in webhooks("recover", "github").failure
    assert hub.requests == []
    webhooks("enable", "github")
    assert "Recovered 1 of 1." in webhooks("recover", "github").out

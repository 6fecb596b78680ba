"""A condition whose events have no key is never left to do nothing in silence."""

import pytest

from airflow_webhooks.core.connections.validation import never_given, on_condition
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.sdk import WebhookMatch
from airflow_webhooks.shared.matching import validate_match
from webhooks_devel.dags import preview
from webhooks_devel.senders import make_webhook


@pytest.mark.parametrize(
    ("source", "extra", "events", "match", "problem"),
    [
        ("github", {}, ["merge_group", "release", "deployment_status"], None, None),
        ("github", {}, None, {"action": "closed"}, None),
        ("github", {}, ["push", "repository_dispatch"], None, "'repository_dispatch' events"),
        ("github", {}, None, {"event": "star"}, "'star' events"),
        ("github", {}, ["Pull request"], None, "Did you mean"),
        ("gitea", {}, ["wiki"], None, "'wiki' events"),
        ("gitlab", {}, ["wiki_page"], None, "'wiki_page' events"),
        ("bitbucket", {}, ["repo:fork"], None, "'repo:fork' events"),
        ("slack", {}, ["slash_command", "message"], None, "'slash_command' events"),
        ("jira", {}, ["sprint_closed", "comment_created"], None, "'sprint_closed' events"),
        ("hmac_json", {}, None, {"status": "ok"}, None),
        ("hmac_json", {"correlation_key_field": None}, None, {"status": "ok"}, "Set correlation_key_field"),
    ],
)
def test_events_without_a_key_are_named(settings, source, extra, events, match, problem):
    settings(names=source)
    condition = WebhookMatch(source, events=events, match=match).serialized
    found = [m.message for m in on_condition(condition, make_webhook(source, **extra)) if m.is_certain]
    assert [problem in message for message in found] == ([True] if problem else [])


def test_a_wait_needs_no_key():
    pattern = validate_match(["repository_dispatch"], None)
    assert list(never_given(pattern, make_webhook("github"))) == []


def test_check_calls_it_a_problem(settings, monkeypatch, sync_dags, session):
    settings(names="github")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    sync_dags(preview(cancel_on=WebhookMatch("github", events=["star"])))
    [problem] = [
        r for r in check_installation(session=session) if r.dag_id == "preview" and r.level == "problem"
    ]
    assert "'star' events to 'github' have no correlation key" in problem.message

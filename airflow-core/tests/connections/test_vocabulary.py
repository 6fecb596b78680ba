import pytest

from airflow_webhooks.core.connections.vocabulary import doubtful_topic, doubtful_values
from airflow_webhooks.shared.matching import values_of
from webhooks_devel.senders import TYPICAL, make_webhook, read


def doubts_of(topic):
    return doubtful_topic(topic, make_webhook(topic.partition("/")[0]))


@pytest.mark.parametrize(
    ("topic", "hint"),
    [
        ("github/my-org/web/pull_request/synchronise", "Did you mean 'synchronize'?"),
        ("github/my-org/*/pull_request/close", "Did you mean 'closed'?"),
        ("github/*/pull-request/opened", "Did you mean 'pull_request'?"),
        ("github/release/push/pull_requests", "Did you mean 'pull_request'?"),
        ("github/*/pull_request_review/approved", "It sends dismissed, edited, submitted."),
        ("github/*/create/main", "End the topic at the event"),
        ("github/web/pull_request/opened", "write 'github/*/pull_request/opened'"),
        ("github/push/main", "write 'github/*/push/main'"),
        ("github/my-org/web", "no event"),
        ("gitea/my-org/web/pull_request/labeled/preview", "Did you mean 'label_updated'?"),
        ("gitlab/group/tools/web/merge_requests/open", "Did you mean 'merge_request'?"),
        ("gitlab/group/tools/release/pipeline/failure", "Did you mean 'failed'?"),
        ("bitbucket/team/web/pullrequest/fulfiled", "Did you mean 'fulfilled'?"),
        ("bitbucket/team/web/pullrequest:create", "Did you mean 'pullrequest:created'?"),
        ("jira/OPS/jira:issue_updated", "Did you mean 'issue_updated'?"),
        ("dbt_cloud/12/job.run.completed/success", "Did you mean 'Success'?"),
    ],
)
def test_a_topic_that_is_not_known_gets_the_nearest(topic, hint):
    [doubt] = doubts_of(topic)
    assert repr(topic) in doubt
    assert hint in doubt


@pytest.mark.parametrize(
    "topic",
    [
        "github/pull_request/synchronise/push",
        "github/installation/web/push/pull_request/synchronise",
        "github/my-org/web/pull_request/labeled/issues/close",
        "github/*/workflow_run/completed/Any name",
        "github/*/repository_dispatch/anything",
        "github/installation/created",
        "gitlab/group/release/build/push/issue/opend",
        "gitlab/group/web/merge_request/labeled/pipeline/slow",
        "bitbucket/team/web/repo/push/issue/12",
        "bitbucket/team/web/repo:push/main",
        "jira/sprint_started",
        "jira/OPS/issue_updated/Story Points",
        "stripe/anything.new",
        "hmac_json/eu/anything",
    ],
)
def test_a_path_branch_or_label_raises_no_doubt(topic):
    assert doubts_of(topic) == []


@pytest.mark.parametrize(
    ("source", "events", "equalities", "hint"),
    [
        ("github", None, {"action": ["close", "opened"]}, "Did you mean 'closed'?"),
        ("github", ["push", "pull_request"], {"action": ["completed"]}, "action 'completed' in 'push' or"),
        ("github", None, {"event": ["check_run"], "action": ["closed"]}, "in 'check_run' events"),
        ("github", ["push"], {"action": ["created"]}, "any action in 'push' events"),
        ("github", ["pull_request"], {"files": []}, "any files in 'pull_request' events"),
        ("github", ["pull_requests"], {"action": ["closed"]}, "Did you mean 'pull_request'?"),
        ("github", None, {"review_state": ["approve"]}, "Did you mean 'approved'?"),
        ("github", None, {"association": ["members"]}, "Did you mean 'MEMBER'?"),
        ("github", ["check_run"], {"conclusion": ["canceled"]}, "Did you mean 'cancelled'?"),
        ("github", None, {"draft": ["no"]}, "It sends false, true."),
        ("gitlab", ["pipeline"], {"status": ["cancelled"]}, "Did you mean 'canceled'?"),
        ("bitbucket", None, {"conclusion": ["success"]}, "Did you mean 'SUCCESSFUL'?"),
        ("bitbucket", None, {"files": ["a"]}, "any files."),
        ("dbt_cloud", None, {"run_status": ["Error"]}, "Did you mean 'Errored'?"),
        ("stripe", ["invoice.paid"], {"livemode": ["False"]}, "Did you mean 'false'?"),
    ],
)
def test_a_value_that_is_not_known_gets_the_nearest(source, events, equalities, hint):
    [doubt] = doubtful_values(events, equalities, make_webhook(source))
    assert hint in doubt


@pytest.mark.parametrize(
    ("source", "events", "equalities"),
    [
        ("github", ["repository_dispatch", "issues"], {"action": ["anything"]}),
        ("github", None, {"association": ["member"], "files": ["a"], "label": ["x"], "$.action": ["x"]}),
        ("github", ["status"], {"conclusion": ["error"], "state": ["pending"]}),
        (
            "github",
            ["Pull request"],
            {"acton": ["closed"]},
        ),  # These can never match, which is said elsewhere.
        ("gitlab", ["push"], {"files": ["a"]}),
        ("dbt_cloud", None, {"run_status": ["success"]}),
        ("jira", ["issue_updated"], {"status": ["Any"]}),
    ],
)
def test_what_users_choose_raises_no_doubt(source, events, equalities):
    assert doubtful_values(events, equalities, make_webhook(source)) == []


def doubts_of_delivery(webhook, delivery):
    about = delivery.description
    values = {name: values_of(about.attributes, name) for name in about.attributes}
    doubts = doubtful_values([about.event], values, webhook) + doubtful_values(None, values, webhook)
    return doubts + [doubt for topic in delivery.topics for doubt in doubtful_topic(topic, webhook)]


@pytest.mark.parametrize("source", TYPICAL)
def test_all_that_a_typical_delivery_has_is_known(source):
    assert doubts_of_delivery(make_webhook(source), read(source, *TYPICAL[source])) == []


@pytest.mark.parametrize("pattern", ["github/*/*.json", "gitlab/*.json"])
def test_all_that_the_published_samples_have_is_known(shared_payloads, pattern):
    webhook, files = make_webhook(pattern.partition("/")[0]), list(shared_payloads.glob(pattern))
    assert files
    for file in files:
        event = file.parent.name if webhook.name == "github" else None
        if event != "repository_dispatch":  # Its action is known only where the event is named.
            assert doubts_of_delivery(webhook, read(webhook, file.read_bytes(), event)) == []

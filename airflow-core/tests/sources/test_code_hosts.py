import pytest

from airflow_webhooks.core.sources.request import MalformedError
from airflow_webhooks.shared.matching import validate_match
from webhooks_devel import github
from webhooks_devel.senders import (
    MOMENT,
    bitbucket_pull_request,
    gitea_pull_request,
    gitlab_merge_request,
    make_webhook,
    read,
)

REPOSITORY = {"id": 1, "full_name": "my-org/web"}


def key(delivery):
    return delivery.description.correlation_key and delivery.description.correlation_key.text


def matches(delivery, **match):
    about = delivery.description
    return validate_match(None, match).matches(about.facts)


def test_a_repository_in_mixed_case_answers_to_lower_case():
    delivery = read("github", github.push("Fix", repository="My-Org/Web"), "push")
    assert {"github/my-org/web/push/Fix", "github/My-Org/Web/push/Fix"} <= set(delivery.topics)
    assert matches(delivery, repository="my-org/web", organization="my-org")
    assert delivery.description.correlation_key.is_in_conf("my-org/web:Fix")
    assert not delivery.description.correlation_key.is_in_conf("my-org/web:fix")


@pytest.mark.parametrize("deleted", [True, False])
def test_a_push_says_whether_it_deleted_its_branch(deleted):
    after = "0" * 40 if deleted else "abc123"
    change = {"type": "branch", "name": "search"}
    gitlab = {"object_kind": "push", "project": {"path_with_namespace": "my-org/web"}}
    for delivery in (
        read("github", github.push("search", deleted=deleted), "push"),
        read("gitea", {"ref": "refs/heads/search", "after": after, "repository": REPOSITORY}, "push"),
        read("gitlab", {**gitlab, "ref": "refs/heads/search", "after": after}),
        read(
            "bitbucket",
            {
                "repository": REPOSITORY,
                "push": {"changes": [{"old": change, "new": None if deleted else change}]},
            },
            "repo:push",
        ),
    ):
        assert key(delivery) == "my-org/web:search"
        assert matches(delivery, deleted=deleted, branch="search")
        assert not matches(delivery, deleted=not deleted)


@pytest.mark.parametrize("deleted", [True, False])
def test_every_host_says_whether_a_push_deleted_its_tag(deleted):
    after, tag = "0" * 40 if deleted else "abc123", {"type": "tag", "name": "v1"}
    pushed = {"ref": "refs/tags/v1", "after": after, "repository": REPOSITORY}
    change = {"refId": "refs/tags/v1", "toHash": after, "type": "DELETE" if deleted else "UPDATE"}
    for delivery in (
        read("github", pushed, "push"),
        read("gitea", pushed, "push"),
        read("gitlab", pushed | {"object_kind": "tag_push"}),
        read(
            "bitbucket", {"push": {"changes": [{"old": tag, "new": None if deleted else tag}]}}, "repo:push"
        ),
        read("bitbucket_server", {"eventKey": "repo:refs_changed", "changes": [change]}),
    ):
        assert matches(delivery, deleted=deleted, tag="v1")


@pytest.mark.parametrize(
    ("ref_type", "expected"), [("branch", "my-org/web:v1"), ("tag", "my-org/web/tags/v1")]
)
def test_deleting_a_tag_is_not_deleting_the_branch_of_that_name(ref_type, expected):
    payload = {"ref": "v1", "ref_type": ref_type, "pusher_type": "user", "repository": REPOSITORY}
    assert key(read("github", payload, "delete")) == expected


@pytest.mark.parametrize("event", ["check_run", "check_suite", "workflow_run"])
@pytest.mark.parametrize(
    ("base_repositories", "subject"),
    [([], "@abc"), ([2], "@abc"), ([1], "#10"), ([2, 1], "#11"), ([1, 1], "@abc")],
)
def test_a_run_has_only_its_own_repositorys_one_pull_request(event, base_repositories, subject):
    pulls = [{"number": 10 + n, "base": {"repo": {"id": base}}} for n, base in enumerate(base_repositories)]
    delivery = read(
        "github", {event: {"head_sha": "abc", "pull_requests": pulls}, "repository": REPOSITORY}, event
    )
    assert key(delivery) == f"my-org/web{subject}"
    assert delivery.description.attributes.get("number") == (subject[1:] if "#" in subject else None)


@pytest.mark.parametrize(("target_project", "subject"), [(3, "!7"), (4, "@abc")])
def test_a_gitlab_pipeline_has_only_its_own_projects_merge_request(target_project, subject):
    variables = [{"key": "TOKEN", "value": "hidden"}]
    payload = gitlab_merge_request() | {
        "object_kind": "pipeline",
        "object_attributes": {"iid": 55, "sha": "abc", "status": "failed", "variables": variables},
        "merge_request": {"iid": 7, "target_project_id": target_project},
    }
    delivery = read("gitlab", payload)
    assert key(delivery) == f"My-Group/tools/web{subject}"
    assert "gitlab/my-group/*/pipeline/failed" in delivery.topics
    assert delivery.payload["object_attributes"]["variables"] == [{"key": "TOKEN", "value": "***"}]


@pytest.mark.parametrize("merged", [True, False])
def test_closed_and_merged_mean_the_same_at_every_host(merged):
    for delivery in (
        read("github", github.pull_request("closed", merged=merged), "pull_request"),
        read("gitea", gitea_pull_request("closed", merged=merged), "pull_request"),
        read("gitlab", gitlab_merge_request("merge" if merged else "close")),
        read(
            "bitbucket",
            bitbucket_pull_request("MERGED" if merged else "DECLINED"),
            "pullrequest:fulfilled" if merged else "pullrequest:rejected",
        ),
    ):
        assert matches(delivery, action="closed", merged=merged)
        assert not matches(delivery, action="opened")


def test_gitlab_tells_a_new_commit_and_added_labels_from_other_updates():
    assert matches(read("gitlab", gitlab_merge_request("update", oldrev="abc")), action="synchronize")
    labels = {
        "previous": [{"title": "old"}, {"title": "kept"}],
        "current": [{"title": t} for t in ("kept", "a", "b")],
    }
    delivery = read("gitlab", gitlab_merge_request("update") | {"changes": {"labels": labels}})
    assert not matches(delivery, action="synchronize")
    assert matches(delivery, action="labeled", removed_label="old")
    assert delivery.description.attributes["label"] == ["a", "b"]
    assert {f"gitlab/*/merge_request/{end}" for end in ("update", "labeled/a", "labeled/b")} <= set(
        delivery.topics
    )


def test_gitea_tells_a_new_commit_and_its_labels():
    assert matches(read("gitea", gitea_pull_request("synchronized"), "pull_request"), action="synchronize")
    delivery = read("gitea", gitea_pull_request("label_updated", label="preview"), "pull_request")
    assert matches(delivery, label="preview")
    assert "gitea/my-org/web/pull_request/label_updated/preview" in delivery.topics


@pytest.mark.parametrize(
    ("source", "payload", "event"),
    [
        ("github", github.review(), "pull_request"),
        ("github", github.pull_request("closed"), "issues"),
        ("github", github.pull_request("closed"), "push"),
        (
            "github",
            {"ref": "x", "ref_type": "branch", "master_branch": "main", "pusher_type": "user"},
            "delete",
        ),
        ("gitea", gitea_pull_request(), "pull_request_approved"),
        ("bitbucket", bitbucket_pull_request("OPEN"), "pullrequest:rejected"),
        ("bitbucket", bitbucket_pull_request("DECLINED"), "pullrequest:fulfilled"),
        ("bitbucket", bitbucket_pull_request() | {"comment": {"id": 1}}, "pullrequest:created"),
        ("bitbucket", bitbucket_pull_request(), "repo:push"),
    ],
)
def test_an_event_header_that_the_body_contradicts_is_refused(source, payload, event):
    with pytest.raises(MalformedError, match="but the signed body is that of"):
        read(source, payload, event)


@pytest.mark.parametrize("source", ["github", "gitea", "gitlab", "bitbucket"])
def test_an_unknown_event_is_taken_and_is_about_nothing(source):
    assert read(source, {}, "brand_new").topics == [f"{source}/brand_new"]
    assert key(read(source, github.pull_request("closed"), "brand_new")) is None


def test_an_organizations_event_is_offered_under_the_organization():
    delivery = read("github", {"action": "created", "organization": {"login": "my-org"}}, "team")
    assert sorted(delivery.topics) == [
        f"github/{scope}/{kind}" for scope in ("*", "my-org/*") for kind in ("team", "team/created")
    ]


@pytest.mark.parametrize(("action", "expected"), [("closed", MOMENT), ("auto_merge_enabled", None)])
def test_only_an_action_that_updates_the_time_has_one(action, expected):
    delivery = read("github", github.pull_request(action, updated_at=MOMENT), "pull_request")
    assert delivery.description.occurred_at == expected


RUN = {"id": 4, "head_sha": "abc", "pull_requests": []}
DEPLOYED = {"deployment": {"id": 5, "sha": "abc"}, "workflow_run": RUN}
TAG = {"ref": "v1", "ref_type": "tag"}


def bitbucket_push(*changes, ref_type="branch"):
    def side(name, sha):
        return sha and {"type": ref_type, "name": name, "target": {"hash": sha}}

    listed = [{"old": side(name, old), "new": side(name, new)} for name, old, new in changes]
    return {"repository": REPOSITORY, "push": {"changes": listed}}


def read_at(source, event, payload):
    project = {"id": 1, "path_with_namespace": "my-org/web"}
    return read(
        source, payload | ({"project": project} if source == "gitlab" else {"repository": REPOSITORY}), event
    )


@pytest.mark.parametrize(
    ("source", "event", "payload", "key_end"),
    [
        ("github", "merge_group", {"merge_group": {"head_sha": "abc"}}, "@abc"),
        ("github", "deployment", DEPLOYED, "/deployments/5"),
        (
            "github",
            "deployment_status",
            DEPLOYED | {"deployment_status": {}, "check_run": RUN},
            "/deployments/5",
        ),
        (
            "github",
            "deployment_protection_rule",
            DEPLOYED | {"deployment_callback_url": ""},
            "/deployments/5",
        ),
        ("github", "deployment_review", {"workflow_run": RUN, "since": ""}, "@abc"),
        ("github", "workflow_job", {"workflow_job": RUN, "deployment": {"id": 5}}, "@abc"),
        ("github", "release", {"release": {"id": 6, "tag_name": "v1"}}, "/releases/6"),
        ("github", "discussion", {"discussion": {"number": 8}}, "#8"),
        ("github", "discussion_comment", {"discussion": {"number": 8}, "comment": {}}, "#8"),
        ("github", "commit_comment", {"comment": {"commit_id": "abc"}}, "@abc"),
        ("github", "milestone", {"milestone": {"number": 2}}, "/milestones/2"),
        ("github", "dependabot_alert", {"alert": {"number": 2}}, "/dependabot_alerts/2"),
        ("github", "create", TAG | {"master_branch": "main"}, "/tags/v1"),
        ("github", "create", {"ref": "v1", "ref_type": "branch", "master_branch": "main"}, ":v1"),
        ("github", "push", {"ref": "refs/tags/v1", "after": "abc"}, "/tags/v1"),
        ("gitea", "status", {"sha": "abc", "state": "failure"}, "@abc"),
        ("gitea", "release", {"release": {"id": 6}}, "/releases/6"),
        ("gitea", "delete", TAG | {"pusher_type": "user"}, "/tags/v1"),
        ("gitlab", "release", {"id": 6, "tag": "v1"}, "/releases/6"),
        ("gitlab", "deployment", {"deployment_id": 5}, "/deployments/5"),
        ("gitlab", "milestone", {"object_attributes": {"iid": 2}}, "/milestones/2"),
        ("gitlab", "emoji", {"merge_request": {"iid": 7}}, "!7"),
        ("gitlab", "tag_push", {"ref": "refs/tags/v1"}, "/tags/v1"),
        ("bitbucket", "repo:push", bitbucket_push(("v1", "abc", None), ref_type="tag"), "/tags/v1"),
        ("bitbucket", "repo:commit_comment_created", {"commit": {"hash": "abc"}}, "@abc"),
    ],
)
def test_what_can_end_something_has_a_key(source, event, payload, key_end):
    delivery, webhook = read_at(source, event, payload), make_webhook(source)
    assert key(delivery) == f"my-org/web{key_end}"
    assert webhook.source.can_have_key(event)
    assert delivery.description.attributes.keys() <= webhook.attribute_names


@pytest.mark.parametrize(
    ("event", "payload"),
    [
        ("discussion", {"discussion": {"number": 8}, "comment": {}}),
        ("milestone", {"issue": {"number": 1}, "milestone": {"number": 2}}),
    ],
)
def test_another_events_body_gets_no_key(event, payload):
    assert key(read_at("github", event, payload)) is None


def test_a_gitlab_release_has_its_action():
    delivery = read_at("gitlab", "release", {"id": 6, "action": "delete", "tag": "v1"})
    assert matches(delivery, action="delete", tag="v1")
    assert {f"gitlab/*/release{end}" for end in ("", "/delete", "/deleted")} <= set(delivery.topics)


def test_a_bitbucket_commit_answers_to_its_hash_in_both_lengths():
    sha = "0123456789" * 4
    for delivery in (
        read("bitbucket", bitbucket_push(("main", "a" * 40, sha)), "repo:push"),
        read_at("bitbucket", "repo:commit_status_updated", {"commit_status": {"commit": {"hash": sha}}}),
    ):
        assert matches(delivery, head_sha=sha)
        assert matches(delivery, head_sha=sha[:12])
        assert not matches(delivery, head_sha=sha[:12] + "f" * 28)
        assert delivery.description.attributes["head_sha"] == sha


PUSH = {"ref": "refs/heads/main", "before": "a1", "after": "b2"}


@pytest.mark.parametrize(
    ("source", "event", "payload", "expected"),
    [
        ("gitea", "push", PUSH, ("a1", "b2")),
        (
            "gitea",
            "pull_request",
            gitea_pull_request("synchronized") | {"before": "a1", "after": "b2"},
            ("a1", "b2"),
        ),
        ("gitlab", "push", PUSH, ("a1", "b2")),
        ("gitlab", "merge_request", gitlab_merge_request("update", oldrev="a1"), ("a1", "abc123")),
        ("gitlab", "merge_request", gitlab_merge_request("update"), None),
        ("bitbucket", "repo:push", bitbucket_push(("main", "a1", "b2")), ("a1", "b2")),
        ("bitbucket", "repo:push", bitbucket_push(("main", None, "b2")), ("0", "b2")),
        ("bitbucket", "repo:push", bitbucket_push(("main", "a1", "b2"), ("next", "c3", "d4")), None),
    ],
)
def test_a_push_names_the_commits_before_and_after(source, event, payload, expected):
    assert read_at(source, event, payload).description.revisions == expected


HELLO = "Codertocat/Hello-World"
# The event and key of each published sample, by its file or else its folder.
SAMPLES = {
    "github/ping": ("ping", None),
    "github/release": ("release", f"{HELLO}/releases/17372790"),
    "github/repository_dispatch": ("repository_dispatch", None),
    "github/pull_request": ("pull_request", f"{HELLO}#2"),
    "github/pull_request_review": ("pull_request_review", f"{HELLO}#2"),
    "github/issue_comment": ("issue_comment", f"{HELLO}#1"),
    "github/issues": ("issues", f"{HELLO}#1"),
    "github/issues/milestoned.payload.json": ("issues", f"{HELLO}#2"),
    "github/issues/demilestoned.payload.json": ("issues", f"{HELLO}#2"),
    "github/issues/transferred.payload.json": ("issues", "octo-org/octo-repo#1"),
    "github/push": ("push", f"{HELLO}:master"),
    "github/push/payload.json": ("push", f"{HELLO}/tags/simple-tag"),
    "github/push/1.payload.json": ("push", f"{HELLO}/tags/simple-tag"),
    "github/check_run": ("check_run", f"{HELLO}#2"),
    "github/check_run/requested_action.payload.json": ("check_run", "electron/electron#26764"),
    "github/check_run/rerequested.payload.json": (
        "check_run",
        "github/hello-world@d6fde92930d4715a2b49857d24b940956b26d2d3",
    ),
    "github/workflow_run": ("workflow_run", "octo-org/octo-repo@3484a3fb816e0859fd6e1cea078d76385ff50625"),
    "gitlab/merge-request-event.json": ("merge_request", "gitlabhq/gitlab-test!1"),
    "gitlab/comment-merge-request-event.json": ("note", "gitlab-org/gitlab-test!1"),
    "gitlab/comment-commit-event.json": (
        "note",
        "gitlabhq/gitlab-test@cfe32cf61b73a0d5e9f13e774abde7ff789b1660",
    ),
    "gitlab/pipeline-event.json": ("pipeline", "gitlab-org/gitlab-test!1"),
    "gitlab/job-event.json": ("build", "gitlab-org/gitlab-test@2293ada6b400935a1378653304eaf6221e0fdb8f"),
    "gitlab/issue-event.json": ("issue", "gitlabhq/gitlab-test#23"),
    "gitlab/push-event.json": ("push", "mike/diaspora:master"),
    "gitlab/tag-event.json": ("tag_push", "jsmith/example/tags/v1.0.0"),
    "bitbucket/pull-request-created.json": ("pullrequest:created", "team_name/repo_name#1"),
    "bitbucket/pull-request-updated.json": ("pullrequest:updated", "team_name/repo_name#1"),
    "bitbucket/pull-request-merged.json": ("pullrequest:fulfilled", "team_name/repo_name#1"),
    "bitbucket/pull-request-declined.json": ("pullrequest:rejected", "team_name/repo_name#1"),
    "bitbucket/pull-request-comment-created.json": ("pullrequest:comment_created", "team_name/repo_name#1"),
    "bitbucket/issue-created.json": ("issue:created", "team_name/repo_name/issues/1"),
    "bitbucket/repo-push.json": ("repo:push", "team_name/repo_name:name-of-branch"),
    "gitea/pull-request-event.json": ("pull_request", "example/example#2"),
    "gitea/pull-request-label-event.json": ("pull_request", "example/example#2"),
    "gitea/pull-request-comment-event.json": ("issue_comment", "example/example#2"),
    "gitea/issues-event.json": ("issues", "example/example#1"),
    "gitea/push-event.json": ("push", "example/example:master"),
}


@pytest.mark.parametrize("source", ["github", "gitlab", "bitbucket", "gitea"])
def test_every_published_sample_is_taken_with_its_key(source, shared_payloads):
    webhook, found, expected = make_webhook(source), {}, {}
    for file in (shared_payloads / source).rglob("*.json"):
        name = file.relative_to(shared_payloads).as_posix()
        event, _ = expected[name] = SAMPLES.get(name) or SAMPLES[name.rpartition("/")[0]]
        delivery = read(webhook, file.read_bytes(), None if source == "gitlab" else event)
        found[name] = (delivery.description.event, key(delivery))
        assert webhook.source.can_have_key(event) == bool(key(delivery))
        assert delivery.description.attributes.keys() <= webhook.attribute_names
    assert found
    assert found == expected

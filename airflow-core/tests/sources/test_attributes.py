"""What the code hosts say of drafts, forks, comments and files, and the keys that survive a rename."""

import pytest

from airflow_webhooks.core.connections.webhook import MAX_FILES, VALUES_LENGTH
from airflow_webhooks.shared.matching import values_of
from webhooks_devel import github
from webhooks_devel.senders import (
    TYPICAL,
    bitbucket_pull_request,
    gitea_pull_request,
    gitlab_merge_request,
    make_webhook,
    read,
)

REPOSITORY = {"repository": {"id": 1, "uuid": "{1}", "full_name": "my-org/web"}}
PROJECT = {"project": {"id": 1, "path_with_namespace": "my-org/web"}}


def describe(source, event, payload):
    about = read(source, (PROJECT if source == "gitlab" else REPOSITORY) | payload, event).description
    assert about.attributes.keys() <= make_webhook(source).attribute_names
    return about


def found(name, *delivery):
    return values_of(describe(*delivery).attributes, name)


def changed(payload, thing, **fields):
    return payload | {thing: payload[thing] | fields}


def bitbucket(**fields):
    return "bitbucket", "pullrequest:created", changed(bitbucket_pull_request(), "pullrequest", **fields)


def gitlab(action="open", **fields):
    return "gitlab", "merge_request", gitlab_merge_request(action, **fields)


def pull(source, **fields):
    return source, "pull_request", changed(gitea_pull_request(), "pull_request", **fields)


@pytest.mark.parametrize("yes", [True, False])
def test_drafts_forks_and_bots_at_every_host(yes):
    ours = {"draft": yes, "fork": yes}
    for delivery in (
        ("github", "pull_request", github.pull_request(**ours, sender="renovate[bot]" if yes else "ada")),
        ("gitea", "pull_request", changed(gitea_pull_request(**ours), "sender", id=-2 if yes else 2)),
        (
            "gitlab",
            "merge_request",
            gitlab_merge_request(draft=yes, source_project_id=4 if yes else 3, target_project_id=3)
            | {"user": {"username": "project_3_bot_4ffca2" if yes else "project_3_botanist"}},
        ),
        (
            "bitbucket",
            "pullrequest:created",
            bitbucket(draft=yes, source={"repository": {"uuid": "{2}" if yes else "{1}"}})[2]
            | {"actor": {"type": "app_user" if yes else "user"}},
        ),
    ):
        assert [found(name, *delivery) for name in ("draft", "fork", "bot")] == [[str(yes).lower()]] * 3


def test_older_hosts_tell_drafts_in_their_own_way():
    assert found("draft", *gitlab(work_in_progress=True)) == ["true"]
    assert found("draft", *pull("gitea", draft=None, title="wip: search")) == ["true"]
    assert found("draft", *pull("gitea", draft=None, title="Wipe the cache")) == ["false"]
    assert found("draft", *bitbucket()) == ["false"]


@pytest.mark.parametrize(
    "delivery",
    [
        pull("github", head={"repo": None}),
        pull("gitea", head={"repo": None, "repo_id": -1}),
        gitlab(source_project_id=None, target_project_id=3),
        bitbucket(source={"repository": None}),
        ("github", "workflow_run", {"workflow_run": {"head_repository": None}}),
        ("github", "workflow_run", {"workflow_run": {"head_repository": {"id": 2}}}),
    ],
)
def test_a_deleted_fork_and_a_forks_workflow_are_forks(delivery):
    assert found("fork", *delivery) == ["true"]


def test_what_does_not_say_where_it_comes_from_is_not_called_ours():
    assert found("fork", "github", "issue_comment", github.comment(fork=True)) == []
    assert found("fork", "github", "check_run", {"check_run": {"pull_requests": []}}) == []


def comments(text, change=0):
    action, in_gitlab, in_bitbucket = [
        ("created", "create", "created"),
        ("edited", "update", "updated"),
        ("deleted", "delete", "deleted"),
    ][change]
    return [
        ("github", "issue_comment", github.comment(text, action=action)),
        ("gitea", "issue_comment", github.comment(text, action=action)),
        ("gitlab", "note", {"object_attributes": {"note": text, "action": in_gitlab}}),
        (
            "bitbucket",
            f"pullrequest:comment_{in_bitbucket}",
            bitbucket_pull_request() | {"comment": {"content": {"raw": text}}},
        ),
    ]


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("/cancel", ["/cancel"]),
        ("\r\n\r\n  /cancel\r\nIt hangs.", ["/cancel"]),
        ("\u200c\n\n/cancel\u00a0please", ["/cancel"]),
        ("/cancel-all now", ["/cancel-all"]),
        ("Do not /cancel", []),
        ("> /cancel\n\nWhy?", []),
        ("/ cancel", []),
        ("", []),
    ],
)
def test_a_command_is_a_comments_first_word(text, command):
    assert [found("command", *delivery) for delivery in comments(text)] == [command] * 4


@pytest.mark.parametrize("change", [1, 2])
def test_an_edited_or_deleted_comment_gives_no_command(change):
    assert [found("command", *delivery) for delivery in comments("/cancel", change)] == [[]] * 4


def test_a_commenter_has_their_own_standing():
    payload = github.comment(association="NONE")
    assert payload["issue"]["author_association"] == "MEMBER"
    assert found("association", "github", "issue_comment", payload) == ["NONE"]
    del payload["comment"]["author_association"]
    assert found("association", "github", "issue_comment", payload) == []


def gitea_review(end):
    review = {"review": {"type": f"pull_request_review_{end}"}}
    return "gitea", f"pull_request_{end}", gitea_pull_request("reviewed") | review


@pytest.mark.parametrize(
    ("delivery", "state"),
    [
        (("github", "pull_request_review", github.review("APPROVED")), ["approved"]),
        (("github", "pull_request_review", github.review() | {"action": "dismissed"}), ["dismissed"]),
        (("github", "pull_request_review", github.review() | {"action": "edited"}), []),
        (gitea_review("approved"), ["approved"]),
        (gitea_review("rejected"), ["changes_requested"]),
        (gitea_review("comment"), ["commented"]),
        (gitlab("approval"), ["approved"]),
        (gitlab("unapproved"), ["dismissed"]),
        (("bitbucket", "pullrequest:approved", bitbucket_pull_request()), ["approved"]),
        (("bitbucket", "pullrequest:rejected", bitbucket_pull_request("DECLINED")), []),
    ],
)
def test_a_reviews_state(delivery, state):
    assert found("review_state", *delivery) == state


def test_labels_are_all_that_there_are_now():
    listed = [{"name": name, "title": name} for name in "ab"]
    for delivery in (
        ("github", "issue_comment", github.comment(labels="ab")),
        ("github", "pull_request", github.pull_request("unlabeled", label="c", labels="abc")),
        ("github", "pull_request", github.pull_request("labeled", labels="a") | {"label": {"name": "b"}}),
        pull("gitea", labels=listed),
        ("gitlab", "merge_request", gitlab_merge_request() | {"labels": listed}),
        ("gitlab", "note", {"merge_request": {"iid": 7, "labels": listed}}),
    ):
        assert found("labels", *delivery) == ["a", "b"]


def test_states_answer_to_githubs_words():
    for delivery in (pull("github"), pull("gitea"), gitlab(), bitbucket()):
        assert "open" in found("state", *delivery)
    status = {"sha": "abc", "state": "failure", "context": "lint"}
    for delivery in (
        ("github", "status", status),
        ("gitea", "status", status),
        ("bitbucket", "repo:commit_status_updated", {"commit_status": {"key": "lint", "state": "FAILED"}}),
    ):
        assert "failure" in found("state", *delivery)
        assert found("workflow", *delivery) == ["lint"]
    deployment = "gitlab", "deployment", {"status": "failed", "environment": "staging"}
    assert found("state", *deployment) == ["failed", "failure"]
    for delivery in (
        deployment,
        ("gitlab", "build", {"environment": {"name": "staging"}}),
        ("github", "workflow_job", {"workflow_job": {}, "deployment": {"environment": "staging"}}),
    ):
        assert found("environment", *delivery) == ["staging"]


def push(commits=1, **fields):
    commit = {"added": ["a"], "modified": ["dbt/b"], "removed": ["c"]}
    return {"ref": "refs/heads/main", "after": "b2", "commits": [commit] * commits} | fields


@pytest.mark.parametrize(
    ("source", "payload", "is_partial"),
    [
        ("github", push(2047), False),
        ("github", push(2048), True),
        ("github", push(forced=True), True),
        ("github", push(created=True), False),
        ("github", push(0, created=True), True),
        ("github", push(0, deleted=True), False),
        ("gitea", push(4), False),
        ("gitea", push(5), True),
        ("gitea", push(5, total_commits=5), False),
        ("gitea", push(2, total_commits=3), True),
        ("gitea", push(2049, total_commits=2049), True),
        ("gitlab", push(20, total_commits_count=20), False),
        ("gitlab", push(20, total_commits_count=21), True),
        ("gitlab", push(20), True),
    ],
)
def test_a_push_lists_its_files_and_says_if_some_may_be_missing(source, payload, is_partial):
    about = describe(source, "push", payload)
    assert values_of(about.attributes, "files") == (["a", "dbt/b", "c"] if payload["commits"] else [])
    assert about.partial_attributes == ({"files"} if is_partial else set())


def bitbucket_push(*refs):
    changes = [{side: {"type": ref_type, "name": name}} for side, ref_type, name in refs]
    return "bitbucket", "repo:push", {"push": {"changes": changes}}


def test_files_that_are_not_sent_are_unknown_rather_than_none():
    for delivery in (
        bitbucket_push(("new", "branch", "main")),
        ("gitea", "push", push() | {"commits": [{"added": None}]}),
        *(pull("github"), pull("gitea"), gitlab(), bitbucket()),
    ):
        about = describe(*delivery)
        assert ("files" in about.attributes, about.partial_attributes) == (False, {"files"})


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ([str(n) for n in range(MAX_FILES)] * 2, MAX_FILES),
        ([str(n) for n in range(MAX_FILES + 1)], MAX_FILES),
        (["a", "x" * 1025], 1),
        ([f"{n:01000}" for n in range(200)], VALUES_LENGTH // 1000),
    ],
)
def test_files_that_we_leave_out_make_the_list_partial(files, kept):
    about = describe("github", "push", github.push(files=files))
    assert values_of(about.attributes, "files") == files[:kept]
    assert bool(about.partial_attributes) == (kept < len(set(files)))


def test_a_bitbucket_tag_counts_beside_a_branch_unless_it_went_the_other_way():
    delivery = bitbucket_push(("new", "branch", "main"), ("new", "tag", "v2"), ("old", "tag", "v1"))
    assert (found("tag", *delivery), found("deleted", *delivery)) == (["v2"], ["false"])


FORKS_PIPELINE = {
    "object_attributes": {"sha": "abc"},
    "merge_request": {"iid": 7, "source_project_id": 1, "target_project_id": 2},
}
NO_ID = {"repository": {"full_name": "my-org/web"}, "project": {"path_with_namespace": "my-org/web"}}


@pytest.mark.parametrize(
    ("delivery", "stable"),
    [
        (("github", "pull_request", github.pull_request(number=42, repository_id=7, fork=True)), "7#42"),
        (("gitea", "push", push()), "1:main"),
        (gitlab(), "3!7"),
        (("gitlab", "pipeline", FORKS_PIPELINE), "1@abc"),
        (("gitlab", "issue", NO_ID | {"object_attributes": {"iid": 2, "project_id": 5}}), "5#2"),
        (bitbucket(), "{1}#7"),
        (("gitlab", "push", push() | NO_ID), None),
        (("bitbucket", "pullrequest:created", bitbucket_pull_request() | NO_ID), None),
        (("gitea", "push", changed(push() | NO_ID, "repository", id=0)), None),
        (("github", "push", changed(push() | NO_ID, "repository", id="7" * 1024)), None),
        (("jira", None, TYPICAL["jira"].payload), "10001"),
        (("jira", None, changed(TYPICAL["jira"].payload, "issue", id=None)), None),
    ],
)
def test_a_key_is_also_spelled_by_the_id_that_survives_a_rename(delivery, stable):
    assert describe(*delivery).correlation_key.stable == stable

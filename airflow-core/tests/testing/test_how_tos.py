"""The manual's own code, against the stories that it tells."""

import re
from types import SimpleNamespace

import pytest
from airflow.dag_processing.dagbag import DagBag

from airflow_webhooks.testing import make_delivery, run_dag, would_cancel, would_start
from webhooks_devel import github
from webhooks_devel.environment import ROOT
from webhooks_devel.pull_requests import GITHUB, SECOND
from webhooks_devel.senders import s3_record


def code_of(page):
    """Return the page's opening example."""
    return re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / f"{page}.md").read_text())[1]


def run_code(code, folder):
    """From a file, as ``@dag`` reads its function's source."""
    code = code.replace("<a login>", "ana")
    (path := folder / "how_to.py").write_text(code)
    exec(compile(code, path, "exec"), names := {"__name__": "how_to"})
    return names


def delivery(sent):
    return make_delivery("github", sent.payload, event=sent.event)


def play(dag, own, *later):
    run = run_dag(dag, delivery(own), then=list(map(delivery, later)))
    return run.state, len(run.unsent), [type(error).__name__ for error in run.errors.values()]


@pytest.fixture
def green(tmp_path):
    return run_code(code_of("how-to/wait-for-green-checks"), tmp_path)["dag"]


def test_skipped_and_neutral_checks_are_green(green):
    ends = {"lint": "skipped", "build": "neutral", "test": "success"}
    checks = [GITHUB.check(name, end, 10, number) for number, (name, end) in enumerate(ends.items())]
    assert play(green, GITHUB.opened(), *checks) == ("success", 0, [])


def test_the_second_job_of_a_name_fails_the_gate(green):
    passed = [
        GITHUB.check(name, "success", 10, number) for number, name in enumerate(["lint", "build", "test"])
    ]
    begun, failed = (GITHUB.check("test", end, 20, 9, suite=2) for end in (None, "failure"))
    assert play(green, GITHUB.opened(), begun, *passed, failed) == ("failed", 0, ["WebhookWaitFailedError"])


@pytest.fixture
def approvals(tmp_path):
    return run_code(code_of("how-to/wait-for-an-approval"), tmp_path)["dag"]


def test_members_approve_the_runs_commit_and_outsiders_do_not(approvals):
    reviews = [
        GITHUB.review("cy", "approved", 25),
        GITHUB.review("eve", "approved", 30, SECOND, association="CONTRIBUTOR"),
        GITHUB.review("dee", "approved", 31, SECOND),
        GITHUB.review("ana", "approved", 32, SECOND, association="CONTRIBUTOR"),
    ]
    assert play(approvals, GITHUB.new_commit(20), *reviews) == ("success", 0, [])


def test_a_new_commit_starts_the_approvals_afresh(approvals):
    opened, pushed = delivery(GITHUB.opened()), delivery(GITHUB.new_commit(20))
    assert would_cancel(approvals, pushed, started_by=opened).whole_run
    assert would_start(approvals, pushed, after=opened)


def test_a_preview_is_built_from_its_opening_to_its_close(tmp_path):
    dag = run_code(code_of("runs-per-key"), tmp_path)["preview"]()
    opened, closed = delivery(GITHUB.opened()), delivery(GITHUB.pull("closed", 30))
    for start in (opened, delivery(GITHUB.pull("reopened", 40)), delivery(GITHUB.new_commit(20))):
        assert would_start(dag, start)
    assert would_cancel(dag, closed, started_by=opened).whole_run


@pytest.mark.parametrize(("sender", "cancels"), [("ana", True), ("eve", False)])
def test_a_private_member_cancels_by_comment_and_an_outsider_does_not(sender, cancels, tmp_path):
    dag = run_code((ROOT / "devel-common" / "dags" / "preview.py").read_text(), tmp_path)["preview"]()
    labeled = delivery(GITHUB.pull("labeled", 0, label="deploy-preview"))
    comment = github.comment("/cancel", 7, association="CONTRIBUTOR", sender=sender)
    stop = make_delivery("github", comment, event="issue_comment")
    assert bool(would_cancel(dag, stop, started_by=labeled)) is cancels


def test_a_folder_waits_for_its_marker(tmp_path):
    def sample(name):
        return make_delivery("minio", {"Records": [s3_record(name)]}, extra={"source_type": "s3"})

    dag = run_code(code_of("tutorials/partitions"), tmp_path)["load_partitions"]()
    file = sample("t/a.parquet")
    waits, starts = would_start(dag, file), would_start(dag, sample("t/_SUCCESS"), after=file)
    assert (bool(waits), waits.reasons, "_SUCCESS" in waits.why) == (False, ["awaiting_marker"], True)
    assert (bool(starts), starts.reasons) == (True, ["debouncing"])


@pytest.fixture
def small(tmp_path):
    return SimpleNamespace(**run_code(code_of("how-to/write-a-payload"), tmp_path))


def test_the_previews_work_on_gitlab_as_the_tutorial_says(small, tmp_path):
    code = code_of("tutorials/previews").replace("github", "gitlab")
    code = code.replace("/pull_request/", "/merge_request/").replace('"pull_request"', '"merge_request"')
    dag = run_code(code, tmp_path)["build_environment"]()
    pushed = small.gitlab_merge_request("update", SECOND, oldrev="a" * 40)
    assert would_cancel(dag, small.gitlab_merge_request("merge", SECOND), started_by=pushed).whole_run


def test_deeper_partitions_load_from_cloud_storage_as_the_tutorial_says(small, tmp_path):
    code = code_of("tutorials/partitions").replace("minio/", "gcs/")
    dag = run_code(code.replace("ObjectCreated", "OBJECT_FINALIZE"), tmp_path)["load_partitions"]()
    file = small.cloud_storage_file("t/dt=01/h=09/a.parquet")
    assert would_start(dag, file).reasons == ["awaiting_marker"]
    assert would_start(dag, small.cloud_storage_file("t/dt=01/h=09/_SUCCESS"), after=file)


def test_the_small_checks_and_reviews_open_the_gates(small, green, approvals):
    pushed = delivery(GITHUB.new_commit(20))
    small.WEB["id"] = GITHUB.opened().payload["repository"]["id"]
    checks = [small.github_check(name, "success", SECOND) for name in ("lint", "test", "build")]
    reviews = [small.github_review(login, "approved", SECOND) for login in ("cy", "dee")]
    assert run_dag(green, pushed, then=checks).state == "success"
    assert run_dag(approvals, pushed, then=reviews).state == "success"


@pytest.mark.parametrize(
    "page",
    [
        *("../README", "dags", "matches", "cancelling", "child-runs", "waits", "callbacks", "statuses"),
        *("poll-window", "how-to/tell-a-cancel-from-a-failure", "how-to/notice-a-missing-delivery"),
    ],
)
def test_a_page_opens_with_a_whole_dag_file(page, tmp_path):
    (tmp_path / "example.py").write_text(code_of(page))
    bag = DagBag(tmp_path)
    assert bag.import_errors == {}
    assert bag.dags
    assert all(dag.tasks for dag in bag.dags.values())


@pytest.mark.parametrize(("merged", "state"), [(True, "success"), (False, "skipped")])
def test_the_gate_releases_only_a_merge(merged, state, tmp_path):
    dag = run_code(code_of("gates"), tmp_path)["dag"]
    closed = GITHUB.pull("closed", 30)
    closed.payload["pull_request"].update(merged=merged, merge_commit_sha=SECOND)
    run = run_dag(dag, delivery(GITHUB.pull("labeled", 0, label="release")), then=delivery(closed))
    assert run.task_states["release"] == state


def test_a_failed_check_cancels_the_run_of_its_commit(tmp_path):
    dag = run_code(code_of("matches"), tmp_path)["build_models"]()
    repository = {"id": 2, "full_name": "my-org/data"}
    push = {"ref": "refs/heads/main", "after": SECOND, "commits": [{"modified": ["dbt/a.sql"]}]}
    pushed = make_delivery("github", {**push, "repository": repository}, event="push")

    def failed(commit):
        check = {"id": 1, "name": "lint", "head_sha": commit, "status": "completed", "conclusion": "failure"}
        payload = {"action": "completed", "check_run": check, "repository": repository}
        return make_delivery("github", payload, event="check_run")

    assert would_cancel(dag, failed(SECOND), started_by=pushed).whole_run
    assert not would_cancel(dag, failed("f" * 40), started_by=pushed)


def test_an_operator_resumes_with_its_jobs_answer(tmp_path):
    dag = run_code(code_of("waits").replace("str(uuid.uuid4())", "'ours'"), tmp_path)["dag"]
    extra = {"source_type": "token_header", "event_name": "done"}
    answers = [make_delivery("exports", {"job": job, "url": f"/{job}"}, extra=extra) for job in ("x", "ours")]
    assert run_dag(dag, then=answers).returned == {"export": "/ours"}

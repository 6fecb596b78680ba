"""The how-tos' own code, against the stories that they tell."""

import re

import pytest
from airflow.sdk import DAG, WebhookTopic

from airflow_webhooks.testing import make_delivery, run_dag, would_cancel, would_start
from webhooks_devel import github
from webhooks_devel.dags import Work
from webhooks_devel.environment import ROOT
from webhooks_devel.pull_requests import GITHUB, SECOND
from webhooks_devel.senders import s3_record


def code_of(page):
    [block] = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / "how-to" / f"{page}.md").read_text())
    return block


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
    with DAG("deploy", schedule=WebhookTopic("github/my-org/web/pull_request/opened")) as dag:
        run_code(code_of("wait-for-green-checks"), tmp_path)
    return dag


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
    return run_code(code_of("wait-for-an-approval"), tmp_path)["dag"]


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
    dag = run_code(code_of("debounce-previews"), tmp_path)["preview"]()
    Work(task_id="build", dag=dag)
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

    dag, file = run_code(code_of("load-a-folder"), tmp_path)["load_partitions"](), sample("t/a.parquet")
    waits, starts = would_start(dag, file), would_start(dag, sample("t/_SUCCESS"), after=file)
    assert (bool(waits), waits.reasons, "_SUCCESS" in waits.why) == (False, ["awaiting_marker"], True)
    assert (bool(starts), starts.reasons) == (True, ["debouncing"])

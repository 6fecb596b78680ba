"""A pull request's check goes from queued to running to cancelled, at a stand-in for GitHub."""

from __future__ import annotations

from webhooks_devel.demo.story import Story
from webhooks_devel.github import comment, pull_request

DAG_FILE = "api_tests.py"

_DAG, _REPOSITORY, _NUMBER, _COMMIT = "api_tests", "my-org/api", 43, "decade" * 6 + "0000"


def tell(story: Story, *, shows_queued: bool = True) -> None:
    """A busy machine can miss the check while it is queued, so a test does not wait to see that."""
    who, check = f"PR #{_NUMBER}", f"airflow/{_DAG}"

    story.scene("A pull request's check follows its run")
    opened = story.send(f"{who} opened", pull_request("opened", _NUMBER, repository=_REPOSITORY, sha=_COMMIT))
    if shows_queued:
        story.see_check(who, _COMMIT, check, "queued")
    story.see_check(who, _COMMIT, check, "in_progress")
    run_id = story.airflow.wait_for_run_of(_DAG, opened)
    story.see_task_log(who, _DAG, run_id, "test", f"Testing {_COMMIT}")
    story.send(f"{who} has the comment /cancel", comment("/cancel", _NUMBER, repository=_REPOSITORY))
    story.see_check(who, _COMMIT, check, "cancelled")
    story.see_run(who, _DAG, run_id, "failed", {"test": "failed"})
    story.expect("The number of check runs", len(story.airflow.statuses.checks_of(_COMMIT, check)), 1)

"""The demo's chapters, told on the shared Airflow. A story raises when a fact is not as it says."""

import pytest

from webhooks_devel import github
from webhooks_devel.demo import checks, merges, previews, pushes
from webhooks_devel.demo.story import Story


def test_closing_a_pull_request_cancels_its_run_and_no_other(live):
    try:
        previews.tell(Story(live))
    finally:
        live.github.send(github.pull_request("closed", previews.OPEN))


def test_one_merge_resumes_the_gate_and_cancels_the_preview(live):
    merges.tell(Story(live))


@pytest.mark.ci_only
def test_five_quick_pushes_become_one_run(live):
    pushes.tell(Story(live))


def test_a_check_follows_its_run_until_that_is_cancelled(live):
    checks.tell(Story(live), shows_queued=False)

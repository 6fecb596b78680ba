"""Task loops on a live Airflow 3.4: the example that waits for reviews, and what workers see."""

import pytest

from webhooks_devel import github
from webhooks_devel.loops import COUNTED

pytestmark = pytest.mark.airflow("3.4")

DAG = "review_loop"
ASKED = "/dags/asking_loop/dagRuns/asked"
APPROVED, CLOSED, EAGER = 6001, 6002, 6003


class PullRequest:
    def __init__(self, live, number):
        self.live = live
        self.number = number
        live.github.send(github.pull_request("labeled", number, label="release"))
        self.run_id = live.wait_until(f"the run for {number}", self._find_run)

    def _find_run(self):
        for run in self.live.api.runs(DAG):
            [event] = self.live.api.run_events(DAG, run["dag_run_id"])
            if event["extra"]["attributes"]["number"] == str(self.number):
                return run["dag_run_id"]
        return None

    def review(self, state):
        self.live.github.send(github.review(state, self.number))

    def states(self, task_id):
        tis = sorted(self.live.api.task_instances(DAG, self.run_id), key=lambda ti: ti["id"])
        return [ti["state"] for ti in tis if ti["task_id"] == task_id]

    def wait_in_pass(self, number):
        expected = ["success"] * (number - 1) + ["awaiting_input"]
        self.live.wait_until(f"the wait of pass {number}", lambda: self.states("reviews.review") == expected)

    def end(self):
        return self.live.wait_for_run(DAG, self.run_id)["state"]


@pytest.fixture(scope="module")
def pulls(live):
    """Brings two pull requests to their second pass, and gives a third all its reviews at once."""
    live.api.trigger("counting_loop", run_id="counted")
    live.api.trigger("asking_loop", run_id="asked")
    pulls = {number: PullRequest(live, number) for number in (APPROVED, CLOSED, EAGER)}
    for state in ("commented", "changes_requested", "approved"):
        pulls[EAGER].review(state)
    for number in (APPROVED, CLOSED):
        pulls[number].wait_in_pass(1)
        pulls[number].review("changes_requested")
    for number in (APPROVED, CLOSED):
        pulls[number].wait_in_pass(2)
    return pulls


def test_each_pass_waits_for_a_review_of_its_own_until_one_approves(pulls):
    pull = pulls[APPROVED]
    assert pull.states("release") == [None]
    pull.review("approved")
    assert pull.end() == "success"
    assert pull.states("reviews.review") == pull.states("reviews.approved") == ["success"] * 2
    assert pull.states("release") == ["success"]


def test_closing_the_pull_request_ends_the_loop(live, pulls):
    pull = pulls[CLOSED]
    live.github.send(github.pull_request("closed", CLOSED))
    assert pull.end() == "failed"
    pull.review("approved")
    assert pull.states("reviews.review") == ["success", "failed"]
    assert pull.states("reviews.approved") == ["success", "skipped"]
    assert pull.states("release") == ["skipped"]


def test_reviews_that_come_ahead_of_their_passes_resume_one_each(pulls):
    assert pulls[EAGER].end() == "success"
    assert pulls[EAGER].states("reviews.review") == ["success"] * 3


def test_workers_see_the_passes_and_results_that_dag_test_sees(live, pulls):
    assert live.wait_for_run("counting_loop", "counted")["state"] == "success"
    assert live.marks.read("counting_loop") == COUNTED


def test_each_pass_has_a_poll_window_of_its_own(live, pulls):
    def open_requests():
        return live.api.collect(f"{ASKED}/hitlDetails", "hitl_details", response_received=False)

    for answer in ("again", "done"):
        [request] = live.wait_until("the pass to ask", open_requests)
        ti = request["task_instance"]
        assert ti["state"] == "running"
        path = f"{ASKED}/taskInstances/{ti['task_id']}/-1/hitlDetails"
        region = {"region_id": ti["region_id"], "region_index": ti["region_index"]}
        live.api.request("PATCH", path, {"chosen_options": [answer]}, **region)
    assert live.wait_for_run("asking_loop", "asked")["state"] == "success"

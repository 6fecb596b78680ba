"""Airflow passes a task's start-up message to sudo in one environment variable, of at most 128 KiB."""

import pytest

from webhooks_devel import github

DAG = "impersonating"
NOTES = "é" * 100_000


@pytest.mark.ci_only
def test_a_large_delivery_starts_and_resumes_tasks_of_another_user(live):
    def send(action):
        payload = github.pull_request(action, 1, repository="my-org/impersonating") | {"notes": NOTES}
        return live.github.send(payload).json()["delivery_id"]

    run_id = live.wait_for_run_of(DAG, send("opened"))
    send("reopened")
    assert live.wait_for_run(DAG, run_id)["state"] == "success"
    assert live.api.xcom(DAG, run_id, "as_another") == ["tester", len(NOTES), len(NOTES)]
    assert live.api.xcom(DAG, run_id, "as_itself") == [None, len(NOTES), len(NOTES)]
    assert live.api.xcom(DAG, run_id, "gate")["payload"]["notes"] == NOTES

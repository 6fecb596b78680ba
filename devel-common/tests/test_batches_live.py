"""Workers and the Dag processor fetch a batch through our routes."""

from webhooks_devel import github


def test_a_task_and_its_callbacks_read_their_batch(live):
    for title in "ab":
        payload = github.pull_request("synchronize", 1, repository="batch-readers/web", title=title)
        live.github.send(payload).raise_for_status()
    assert live.wait_for_mark("batch_readers", 3) == [["a", "b"]] * 3

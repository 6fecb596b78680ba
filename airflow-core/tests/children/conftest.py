import pytest


@pytest.fixture
def send(stage, scheduler):
    """Sends a pull request's event, and lets the scheduler act on it."""
    from webhooks_devel.github import pull_request

    def send(action, number=7, *, options=None, **fields):
        receipt = stage.send(pull_request(action, number, **fields), **(options or {}))
        scheduler.step()
        return receipt

    return send


@pytest.fixture
def start(send, stage):
    def start(number=7, action="labeled", **fields):
        send(action, number, **fields)
        return stage.runs("preview")[-1]

    return start

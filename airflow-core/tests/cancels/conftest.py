import pytest


@pytest.fixture
def start(sync_dags, stage, scheduler):
    """Stores a Dag, labels a pull request, and returns its run once the first tasks are queued."""
    from webhooks_devel.github import pull_request

    def start(dag=None, number=7, **fields):
        if dag:
            sync_dags(dag)
        stage.send(pull_request("labeled", number, label="preview", **fields))
        scheduler.step()
        return stage.runs()[-1]

    return start


@pytest.fixture
def cancel(stage, scheduler):
    """Sends a pull request's event and lets the scheduler apply it."""
    from webhooks_devel.github import pull_request

    def cancel(action="closed", number=7, delivery_id=None, **fields):
        receipt = stage.send(pull_request(action, number, **fields), delivery_id=delivery_id)
        scheduler.step()
        return receipt

    return cancel

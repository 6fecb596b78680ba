import pytest


@pytest.fixture
def stage(session):
    from webhooks_devel.stage import Stage

    return Stage(session)

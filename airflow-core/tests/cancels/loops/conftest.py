import pytest


@pytest.fixture
def start(sync_dags, trigger_run, stage, scheduler):
    """Stores a Dag, if one is given, and triggers a run of it about a pull request."""
    from webhooks_devel.github import REPOSITORY
    from webhooks_devel.loops import LoopingRun

    def start(dag=None, number=7):
        if dag:
            sync_dags(dag)
        return LoopingRun(trigger_run("looping", conf={"pr": f"{REPOSITORY}#{number}"}), stage, scheduler)

    return start

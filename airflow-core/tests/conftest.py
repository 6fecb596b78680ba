import pytest


@pytest.fixture
def stage(session):
    from webhooks_devel.stage import Stage

    return Stage(session)


@pytest.fixture
def give_to_team(session, conf_vars):
    from airflow.models.dagbundle import DagBundleModel
    from airflow.models.team import Team

    def give():
        conf_vars({("core", "multi_team"): True})
        bundle = session.get(DagBundleModel, "dags-folder")
        bundle.teams.append(Team(name="web"))

    return give

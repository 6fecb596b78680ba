import pytest

from webhooks_devel.commands import airflow
from webhooks_devel.components import beside


@pytest.fixture
def webhooks(session, monkeypatch):
    """Runs ``airflow webhooks`` as the user ada."""
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    monkeypatch.setattr("airflow_webhooks.core.cli.running.getuser", lambda: "ada")

    def run(*arguments):
        with beside(session):
            return airflow("webhooks", *arguments)

    return run

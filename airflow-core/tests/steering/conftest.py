import pytest


@pytest.fixture
def webhooks(webhooks, monkeypatch):
    """Runs ``airflow webhooks`` as the user ada."""
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    monkeypatch.setattr("airflow_webhooks.core.cli.running.getuser", lambda: "ada")
    return webhooks

"""Teams with Dags and webhooks, in the test process."""

from __future__ import annotations

import itertools
import json
from types import SimpleNamespace
from typing import Any

import pytest
from airflow.api_fastapi.execution_api.datamodels.taskinstance import DagRun as RunData
from airflow.models import DagRun
from airflow.models.dagbundle import DagBundleModel
from airflow.models.team import Team
from airflow.sdk import DAG

from airflow_webhooks.core.dispatch import Receipt
from airflow_webhooks.core.handover.sending import start_task
from webhooks_devel import github
from webhooks_devel.components import beside, write_dags
from webhooks_devel.stage import Stage


class Teams:
    """Red and blue, each with a bundle of its name. ``[core] multi_team`` has to be on."""

    def __init__(self, stage: Stage, monkeypatch: pytest.MonkeyPatch) -> None:
        self._stage, self._session, self._monkeypatch = stage, stage.session, monkeypatch
        self._extras: dict[str, dict[str, Any]] = {}
        self._serial = itertools.count()
        for name in ("red", "blue"):
            bundle = DagBundleModel(name=name)
            bundle.teams = [Team(name=name)]
            self._session.add(bundle)
        self._session.commit()

    def serve(self, webhook: str = "github", **extra: Any) -> None:
        """Give a GitHub webhook these extras, in place of any that it had."""
        self._extras[webhook] = extra
        fields = {"password": github.SECRET, "extra": {"source_type": "github", **extra}}
        connection = json.dumps({"conn_type": "inbound_webhook", **fields})
        self._monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{webhook.upper()}", connection)

    def store(self, team: str | None, *dags: DAG) -> None:
        with beside(self._session):
            write_dags(*dags, bundle=team or "dags-folder")

    def send(
        self, action: str, repository: str, number: int = 7, *, webhook: str = "github", **fields: Any
    ) -> Receipt:
        """Send a pull request's event, whose title and delivery id name its repository."""
        title = f"{repository} {next(self._serial)}"
        payload = github.pull_request(action, number, repository=repository, title=title, **fields)
        return self._stage.send(payload, webhook=webhook, delivery_id=title, **self._extras[webhook])

    def as_sent(self, run: DagRun) -> Any:
        """Return the run as the API server sends it to a task."""
        task_instance_id = self._stage.task_instances(run)[0].id
        len(run.consumed_asset_events)  # Airflow's model leaves out a relationship that is not loaded.
        context = SimpleNamespace(dag_run=RunData.model_validate(run, from_attributes=True))
        return start_task(task_instance_id, lambda: context, session=self._session).dag_run

"""What the soak's Dags are made of. Their tasks and callbacks leave notes for the checker."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, BaseOperator

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic, get_webhook_delivery
from webhooks_devel import marks
from webhooks_devel.soak.traffic import REPORTS_THROUGH

closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
pushed = WebhookMatch("github", events=["pull_request"], match={"action": "synchronize"})
reviewed = WebhookMatch("github", events=["pull_request_review"], match={"review_state": "approved"})


def _delivery() -> Any:
    return get_webhook_delivery()


def _note(what: str, context: Any, value: object = None) -> None:
    ti = context["ti"]
    marks.leave("soak", [what, ti.dag_id, ti.run_id, ti.try_number, value])


def report(context: Any) -> None:
    marks.leave("soak", ["callback", context["dag"].dag_id, context["run_id"], 0, context["reason"]])


def roomy(name: str, **arguments: Any) -> DAG:
    # The retries are for the tasks that die with their scheduler.
    retrying = {"retries": 6, "retry_delay": timedelta(seconds=1)}
    return DAG(name, max_active_runs=10_000, default_args=retrying, **arguments)


def labelled(name: str, **arguments: Any) -> DAG:
    return roomy(name, schedule=WebhookTopic(f"github/soak/*/pull_request/labeled/{name}"), **arguments)


def reporting(dag_id: str) -> dict[str, Any]:
    """Under ``--upgrade`` there is no connection, as the last release has no ``CommitStatus``."""
    if f"AIRFLOW_CONN_{REPORTS_THROUGH[dag_id].upper()}" not in os.environ:
        return {}
    from airflow_webhooks.sdk import CommitStatus

    return {"webhook_status": CommitStatus(REPORTS_THROUGH[dag_id], dag_id)}


class Work(BaseOperator):
    def execute(self, context: Any) -> None:
        try:
            _note("started", context, os.getpid())
            if (delivery := _delivery()).payload["pull_request"]["title"] == "endless":
                marks.leave("at work", delivery.delivery_id)
                time.sleep(3600)
        except BaseException:
            _note("interrupted", context)
            raise


class Gate(BaseOperator):
    def execute(self, context: Any) -> None:
        _note("started", context, os.getpid())
        wait = self.wait_for_webhook  # type: ignore[attr-defined]
        wait(**self.waits_for(), timeout=3600, method_name="opened")

    def waits_for(self) -> dict[str, Any]:
        pr = _delivery().attributes
        match = {"repository": pr["repository"], "number": pr["number"]}
        return {"webhook": "github", "events": ["pull_request_review"], "match": match}

    def opened(self, context: Any, event: dict[str, Any]) -> None:
        _note("resumed", context, event["delivery_id"])


class Quorum(Gate):
    def waits_for(self) -> dict[str, Any]:
        return {"until": reviewed, "for_each": {"sender": 2}}


class Trigger(TriggerDagRunOperator):
    """The child's id says which event and try it comes from."""

    def execute(self, context: Any) -> Any:
        delivery_id = _delivery().delivery_id
        self.trigger_run_id = f"{delivery_id}-{context['ti'].try_number}"
        if self.wait_for_completion:
            _note("started", context, os.getpid())
            marks.leave("at work", delivery_id)
        return super().execute(context)

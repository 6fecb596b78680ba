"""What the soak's Dags are made of. Their tasks and callbacks leave notes for the checker."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, BaseOperator

from airflow_webhooks import sdk
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic, get_webhook_deliveries, get_webhook_delivery
from webhooks_devel import marks
from webhooks_devel.soak.traffic import DRAFTED, LOCKED, REPORTS_THROUGH, TEAM

closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
pushed = WebhookMatch("github", events=["pull_request"], match={"action": "synchronize"})
drafted = WebhookMatch("github", events=["pull_request"], match={"action": DRAFTED})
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


def label(name: str, webhook: str = "github", **arguments: Any) -> WebhookTopic:
    return WebhookTopic(f"{webhook}/soak/*/pull_request/labeled/{name}", **arguments)


def labelled(name: str, **arguments: Any) -> DAG:
    return roomy(name, schedule=label(name), **arguments)


def reporting(dag_id: str) -> dict[str, Any]:
    """The last release has no ``CommitStatus``, so the Dags begin to report with the upgrade."""
    if not hasattr(sdk, "CommitStatus"):
        return {}
    return {"webhook_status": sdk.CommitStatus(REPORTS_THROUGH[dag_id], dag_id)}


def of_team(name: str) -> DAG:
    """Both teams ask for the same deliveries, so only the webhook's audience keeps them apart."""
    locked = WebhookMatch("teams", events=["pull_request"], match={"action": LOCKED})
    with roomy(name, schedule=label(TEAM, "teams"), cancel_on=locked) as dag:
        Read(task_id="read")
        Work(task_id="serve", pool="no_slots")
    return dag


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


class Read(BaseOperator):
    def execute(self, context: Any) -> None:
        _note("started", context, os.getpid())
        deliveries: Any = get_webhook_deliveries()
        _note("read", context, [delivery.payload["id"] for delivery in deliveries])
        for delivery in deliveries:
            marks.leave("at work", delivery.delivery_id)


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


class About(Gate):
    def waits_for(self) -> dict[str, Any]:
        landed = WebhookMatch("lake", events=["ObjectCreated"])
        return {"until": landed, "about": f"reports/{_delivery().attributes['head_sha']}", "lookback": 3600}


class Job(BaseOperator):
    """The sender stands in for the service, and finds each try's URL among the marks."""

    def execute(self, context: Any) -> None:
        _note("started", context, os.getpid())
        delivery = _delivery()
        register = self.register_webhook_callback  # type: ignore[attr-defined]
        wait = register(match={"$.status": "done"}, timeout=3600)
        is_endless = delivery.payload["pull_request"]["title"] == "endless"
        marks.leave("jobs", [wait.url, delivery.delivery_id, is_endless])
        marks.leave("at work", delivery.delivery_id)
        wait.park(method_name="done")

    def done(self, context: Any, event: dict[str, Any]) -> None:
        _note("resumed", context, event["payload"]["result"])


class Trigger(TriggerDagRunOperator):
    """The child's id says which event and try it comes from."""

    def execute(self, context: Any) -> Any:
        delivery_id = _delivery().delivery_id
        self.trigger_run_id = f"{delivery_id}-{context['ti'].try_number}"
        if self.wait_for_completion:
            _note("started", context, os.getpid())
            marks.leave("at work", delivery_id)
        return super().execute(context)

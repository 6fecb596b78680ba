"""Deliveries, runs and task instances in the test process, without a server or a worker."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from airflow._shared.timezones import timezone
from airflow.callbacks.callback_requests import DagCallbackRequest, TaskCallbackRequest
from airflow.models import DagRun, Log, TaskInstance
from airflow.models.db_callback_request import DbCallbackRequest
from airflow.models.taskinstance import clear_task_instances
from airflow.utils.state import State
from sqlalchemy import Row, Table, delete, select
from sqlalchemy.orm import Session

from airflow_webhooks.core.cancels.accounted import accounted_for
from airflow_webhooks.core.cancels.runs import results_of
from airflow_webhooks.core.connections.loading import build_webhook
from airflow_webhooks.core.connections.webhook import read_delivery
from airflow_webhooks.core.db.tables import WorkKind, webhook_stopping_work
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.dispatch import Receipt, process_delivery
from airflow_webhooks.core.sources.request import Request
from webhooks_devel import github
from webhooks_devel.components import beside


def github_delivery(
    payload: github.Json,
    event: str | None = None,
    *,
    webhook: str = "github",
    delivery_id: str | None = None,
    received_at: datetime | None = None,
    **options: Any,
) -> Delivery:
    """Read a payload as the endpoint does. ``options`` are the extras of the webhook's connection."""
    body, headers = github.sign(payload, event, delivery_id=delivery_id)
    served = build_webhook(webhook, github.SECRET, {"source_type": "github", **options})
    delivery = read_delivery(served, Request(headers, body), received_at or timezone.utcnow())
    assert isinstance(delivery, Delivery)
    return delivery


class Stage:
    def __init__(self, session: Session) -> None:
        self.session = session

    def send(self, payload: github.Json | Delivery, event: str | None = None, **options: Any) -> Receipt:
        delivery = payload if isinstance(payload, Delivery) else github_delivery(payload, event, **options)
        with beside(self.session):
            return process_delivery(delivery)

    def rows(self, table: Table) -> list[Row[Any]]:
        return list(self.session.execute(select(table).order_by(*table.primary_key)))

    def runs(self, dag_id: str | None = None) -> list[DagRun]:
        runs = self.session.scalars(select(DagRun).order_by(DagRun.id))
        return [run for run in runs if dag_id in (None, run.dag_id)]

    def run_states(self, dag_id: str | None = None) -> list[str]:
        return [run.state for run in self.runs(dag_id)]

    def task_instances(self, run: DagRun, *task_ids: str) -> list[TaskInstance]:
        query = select(TaskInstance).filter_by(dag_id=run.dag_id, run_id=run.run_id)
        found = self.session.scalars(query.order_by(TaskInstance.task_id, TaskInstance.map_index))
        return [ti for ti in found if not task_ids or ti.task_id in task_ids]

    def task_states(self, run: DagRun) -> dict[str, str | None]:
        """By task id, which a map index follows in brackets."""
        return {_label(ti): ti.state for ti in self.task_instances(run)}

    def put(self, run: DagRun, states: dict[str, str | None]) -> None:
        """Put task instances, named as in ``task_states``, in the states that workers would report."""
        by_label = {_label(ti): ti for ti in self.task_instances(run)}
        now = timezone.utcnow()
        for label, state in states.items():
            ti = by_label[label]
            with accounted_for(ti):
                ti.state = state
            if state not in (None, State.SCHEDULED, State.QUEUED):
                ti.try_number = max(ti.try_number, 1)
                ti.start_date = ti.last_heartbeat_at = now
                ti.end_date = None if state == State.RUNNING else now
        self.session.commit()

    def clear(self, run: DagRun, *task_ids: str) -> None:
        clear_task_instances(self.task_instances(run, *task_ids), self.session)
        self.session.commit()
        self.session.expire_all()

    def result_of(self, request: Row[Any]) -> dict[str, Any]:
        return results_of(request.inbound_delivery_id, session=self.session)[request.id]

    def report_stopped(self) -> None:
        """Say for workers and triggerers that the processes and triggers of stopped tasks have gone."""
        theirs = webhook_stopping_work.c.kind.in_((WorkKind.PROCESS, WorkKind.TRIGGER))
        self.session.execute(delete(webhook_stopping_work).where(theirs))
        self.session.commit()

    def _callbacks(self, kind: type) -> list[Any]:
        stored = self.session.scalars(select(DbCallbackRequest).order_by(DbCallbackRequest.id))
        requests = (row.get_callback_request() for row in stored)
        return [request for request in requests if isinstance(request, kind)]

    def dag_callbacks(self) -> list[DagCallbackRequest]:
        return self._callbacks(DagCallbackRequest)

    def task_callbacks(self) -> list[TaskCallbackRequest]:
        return self._callbacks(TaskCallbackRequest)

    def audit_log(self, event: str) -> list[Log]:
        return list(self.session.scalars(select(Log).where(Log.event == event).order_by(Log.id)))


def _label(ti: TaskInstance) -> str:
    return ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]"

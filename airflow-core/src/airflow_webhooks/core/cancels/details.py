"""What ``get_webhook_cancel()`` tells Dag code: a task asks for it, and a callback's request brings it."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import exists, select

from airflow_webhooks.core.db.tables import (
    WHOLE_RUN,
    RequestKind,
    RunEffect,
    inbound_delivery,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.deliveries.payloads import PAYLOAD_COLUMNS, payload_json
from airflow_webhooks.core.runs.in_force import cancels_in_force, is_as_cancelled
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.cancel_notice import DETAILS_KEY

if TYPE_CHECKING:
    from uuid import UUID

    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session


_run, _task = webhook_cancelled_run.c, webhook_cancelled_task.c
_request, _record = webhook_cancel_request.c, inbound_delivery.c
_ti = TaskInstance.__table__.c

Details = dict[str, Any]


def details_of_task(task_instance_id: UUID, *, session: Session) -> Details | None:
    """Describe the cancel that stopped a try, unless Airflow has since set that try running again."""
    query = select(_task.request_id, _task.run_id).where(
        _task.task_instance_id == task_instance_id,
        ~exists().where(_ti.id == task_instance_id, _ti.state == TaskInstanceState.RUNNING),
    )
    row = session.execute(query.order_by(_task.cancelled_at.desc())).first()
    return details_of_request(row.request_id, row.run_id, session=session) if row else None


def details_of_run(run: DagRun, *, session: Session) -> Details | None:
    """Describe the cancel of a whole run, unless a clear has lifted it."""
    whole = [cancel for cancel in cancels_in_force(run, session=session) if cancel.effect in WHOLE_RUN]
    return _details(whole[-1].request_id, "run", session) if whole else None


def details_for_worker(task_instance_id: UUID, dag_bag: DBDagBag, *, session: Session) -> Details | None:
    """
    Describe a task's own cancel, or else its run's, or else, for a teardown, the cancel of a task upstream.
    """
    if own := details_of_task(task_instance_id, session=session):
        return own
    if not (ti := session.get(TaskInstance, task_instance_id)):
        return None
    if of_run := details_of_run(ti.dag_run, session=session):
        return of_run
    query = (
        select(_task.task_id, _task.request_id)
        .join_from(
            webhook_cancelled_run,
            webhook_cancelled_task,
            (_task.request_id == _run.request_id) & (_task.run_id == _run.run_id),
        )
        .where(_run.dag_id == ti.dag_id, _run.run_id == ti.run_id, _run.effect == RunEffect.TASKS)
        .where(exists().where(is_as_cancelled))
    )
    cancelled = session.execute(query.distinct()).all()
    dag = dag_bag.get_dag_for_run(ti.dag_run, session=session) if cancelled else None
    task = dag.task_dict.get(ti.task_id) if dag else None
    if task is None or not task.is_teardown:
        return None
    upstream = task.get_flat_relative_ids(upstream=True)
    request_ids = [row.request_id for row in cancelled if row.task_id in upstream]
    return _details(max(request_ids), "task", session) if request_ids else None


def details_of_request(request_id: int, run_id: str, *, session: Session) -> Details:
    effect = session.scalar(select(_run.effect).where(_run.request_id == request_id, _run.run_id == run_id))
    return _details(request_id, "task" if effect == RunEffect.TASKS else "run", session)


def attach_details(callback_request: Any, details: Details | None) -> None:
    """
    Put the cancel's details in the callback's copy of the run's conf.

    A callback has no token to ask for them, and the conf is the only free-form field of its request.
    """
    run = callback_request.context_from_server.dag_run
    run.conf = {**(run.conf or {}), DETAILS_KEY: details}


def _details(request_id: int, scope: str, session: Session) -> Details:
    row = session.execute(
        select(_request.kind, _request.person, _request.sender).filter_by(id=request_id)
    ).first()
    return {
        "cause": row.kind if row else RequestKind.WEBHOOK.value,
        "person": row and (row.person or row.sender),
        "scope": scope,
        "delivery": _delivery(request_id, session),
    }


def _delivery(request_id: int, session: Session) -> dict[str, Any] | None:
    same = (_record.webhook, _record.source_type, _record.event, _record.delivery_id, _record.correlation_key)
    query = (
        select(*same, _record.id, _record.description, *PAYLOAD_COLUMNS)
        .join_from(webhook_cancel_request, inbound_delivery, _record.id == _request.inbound_delivery_id)
        .where(_request.id == request_id, _request.person.is_(None))
    )
    if not (row := session.execute(query).first()):
        return None
    document = payload_json(row) or b"null"
    is_too_large = len(document) > get_settings().max_event_payload_bytes
    return {column.name: getattr(row, column.name) for column in same} | {
        "inbound_delivery_id": row.id,
        "path": row.description["path"],
        "attributes": row.description["attributes"],
        "payload": None if is_too_large else json.loads(document),
        "payload_truncated": is_too_large,
    }

"""Carrying a cancel on to the runs that its tasks wait for. Each gets a request of its own."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import insert, select

from airflow_webhooks.core.cancels.matching import is_link_of_run
from airflow_webhooks.core.cancels.requests import Child, Request, Target, encode_targets
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    webhook_awaited_run,
    webhook_cancel_request,
    webhook_child_run,
)
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

_link, _awaited = webhook_child_run.c, webhook_awaited_run.c
_AWAITED_CHILDREN = (
    select(DagRun.id, DagRun.queued_at, DagRun.created_at, webhook_child_run)
    .join_from(
        webhook_awaited_run,
        webhook_child_run,
        (_link.dag_id == _awaited.dag_id)
        & (_link.run_id == _awaited.run_id)
        & (_link.parent_task_instance_id == _awaited.task_instance_id),
    )
    .join(DagRun, is_link_of_run)
    .where(DagRun.state.in_(sorted(State.unfinished_dr_states)))
    .order_by(DagRun.id)
)


def requests_for_children(
    request: Request, cancelled: Collection[TaskInstance], *, session: Session
) -> list[Request]:
    """Return the requests that cancelling these task instances leads to. They have no ids of their own."""
    if not cancelled:
        return []
    of_tasks = among(_awaited.task_instance_id, [ti.id for ti in cancelled], session=session)
    return [
        replace(
            request,
            dag_id=row.dag_id,
            targets={WHOLE_DAG: Target(None)},
            state=RequestState.PENDING,
            child=Child(
                row.id,
                row.queued_at or row.created_at,
                row.parent_dag_id,
                row.parent_run_id,
                row.parent_task_id,
            ),
        )
        for row in session.connection().execute(_AWAITED_CHILDREN.where(of_tasks))
    ]


def cancel_children(request: Request, cancelled: Collection[TaskInstance], *, session: Session) -> list[int]:
    """Call this once the tasks have their states. Return the ids of the new requests."""
    session.flush()  # Where Airflow takes no row locks, this is what waits for a task that is triggering.
    if not (requests := requests_for_children(request, cancelled, session=session)):
        return []
    own = session.execute(select(webhook_cancel_request).filter_by(id=request.id)).one()._asdict()
    del own["id"]
    own |= {
        "state": RequestState.PENDING,
        "error": None,
        "created_at": timezone.utcnow(),
        "finished_at": None,
    }
    ids: list[int] = []
    for new in requests:
        assert new.child
        row = own | {
            "dag_id": new.dag_id,
            "targets": encode_targets(new.targets),
            "child": new.child.to_json(),
            "names_digest": digest("child", request.id, new.child.dag_run_id),
        }
        ids += session.connection().execute(insert(webhook_cancel_request), row).inserted_primary_key or ()
    wake_schedulers(session=session)
    return ids

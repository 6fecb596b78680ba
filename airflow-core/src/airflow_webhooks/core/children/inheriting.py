"""
What a child run takes from its parent.

It consumes the same events, which give it their deliveries, keys and places in the order.
"""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.utils.types import DagRunType
from sqlalchemy import delete, func, insert, literal, select

from airflow_webhooks.core.cancels.matching import reached_targets
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.children.keys import add_keys
from airflow_webhooks.core.db.tables import (
    RequestState,
    inbound_event,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_child_run,
)
from airflow_webhooks.core.db.teams import has_teams, is_heard_by, teams_of
from airflow_webhooks.core.handover.sending import events_of
from airflow_webhooks.core.runs.about import about_run, is_link_of_run

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

_consumed = association_table.c
_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c

_MOST_ANCESTORS = 20  # A Dag can trigger itself for ever.


def link_child(task: TaskInstance, child: DagRun, *, session: Session) -> None:
    """
    Record a run as the child of the task that triggered or reset it, and give it the parent's deliveries.
    """
    parent = task.dag_run
    link: dict[str, Any] = {
        "dag_id": child.dag_id,
        "run_id": child.run_id,
        "parent_task_instance_id": task.id,
        "parent_dag_id": task.dag_id,
        "parent_run_id": task.run_id,
        "parent_task_id": task.task_id,
        "clear_number": child.clear_number,
        "linked_at": max(filter(None, (timezone.utcnow(), child.created_at))),
    }
    # A run that was not first triggered by a task keeps its own deliveries when a task resets it.
    if child.run_type == DagRunType.OPERATOR_TRIGGERED:
        session.execute(delete(association_table).where(_consumed.dag_run_id == child.id))
        # There can be many thousands of events, so the database makes the rows.
        rows = events_of(parent.id, literal(child.id), _consumed.event_id)
        if session.scalar(select(rows.exists())) and _may_inherit(child, parent, rows, session):
            link |= _inheritance(task, session)
            session.execute(insert(association_table).from_select(["dag_run_id", "event_id"], rows))
            add_keys(child.dag_id, parent, link["root_dag_id"], session=session)
    session.execute(delete(webhook_child_run).filter_by(dag_id=child.dag_id, run_id=child.run_id))
    session.execute(insert(webhook_child_run), link)


def may_adopt(task: TaskInstance, run: DagRun, *, session: Session) -> bool:
    """
    Tell whether a run that a task has reset becomes the task's child.

    Another team's run does not, or the task could replace the run's deliveries and have it cancelled.
    """
    if not has_teams():
        return True
    link = select(webhook_child_run.c.parent_dag_id).where(is_link_of_run, DagRun.id == run.id)
    owners = [run.dag_id, *session.scalars(link)]
    teams = teams_of([task.dag_id, *owners], session=session)
    return teams.get(task.dag_id) in map(teams.get, owners)


def _may_inherit(child: DagRun, parent: DagRun, events: Any, session: Session) -> bool:
    """A child inherits all of its parent's deliveries or none, as no Dag may see only part of a batch."""
    teams = teams_of([child.dag_id, parent.dag_id], session=session)
    # The parent's team has the deliveries already, even if the parent took them before it joined that team.
    if (team := teams.get(child.dag_id)) == teams.get(parent.dag_id):
        return True
    unheard = events.where(~is_heard_by(inbound_event.c.heard_by, team))
    return not session.scalar(select(unheard.exists()))


def _inheritance(task: TaskInstance, session: Session) -> dict[str, Any]:
    run = task.dag_run
    own = session.execute(select(webhook_child_run).filter_by(dag_id=run.dag_id, run_id=run.run_id)).first()
    spared = [own and own.spared_until]
    # Cancels spare a parent that was rerun by hand, so they must also spare the runs that it triggers.
    if run.clear_number > (own.clear_number if own else 0):
        spared.append(run.queued_at)
    dag = DBDagBag().get_dag_for_run(run, session=session)
    operator = dag.task_dict.get(task.task_id) if dag else None
    if operator and operator.is_teardown:
        spared += _cancels_of(run, session)
    outlasting = (own and own.outlasting_ancestors) or []
    if operator and (operator.is_teardown or operator.is_setup):
        outlasting = [*outlasting, [run.dag_id, run.run_id]][-_MOST_ANCESTORS:]
    return {
        "root_dag_id": (own and own.root_dag_id) or run.dag_id,
        "spared_until": max(filter(None, spared), default=None),
        "outlasting_ancestors": outlasting or None,
    }


def _cancels_of(run: DagRun, session: Session) -> list[datetime | None]:
    """
    Return the times of receipt of the cancels that reach a run: the last applied one, and all pending ones.
    """
    # Read pending requests first. A request that is applied between the two reads is then seen by its effect.
    of_dag = select(webhook_cancel_request).filter_by(dag_id=run.dag_id, state=RequestState.PENDING)
    pending, about = list(map(Request.from_row, session.execute(of_dag))), about_run(run, session=session)
    applied = select(func.max(_request.received_at)).where(
        _effect.dag_id == run.dag_id, _effect.run_id == run.run_id, _request.id == _effect.request_id
    )
    return [session.scalar(applied), *(r.position.received_at for r in pending if reached_targets(r, about))]

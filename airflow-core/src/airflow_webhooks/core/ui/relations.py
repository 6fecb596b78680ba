"""What a run is about, the task that triggered it, and the runs that its tasks triggered."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow.models import DagRun, TaskInstance
from sqlalchemy import exists, select

from airflow_webhooks.core.cancels.children import is_awaited
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import webhook_child_run
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.runs.about import about_run, is_link_of_run

CHILDREN_SHOWN = 50

_link = webhook_child_run.c
_parent = DagRun.__table__.alias("parent").c
# A new run can have the id of a deleted parent.
_has_parent = exists().where(TaskInstance.__table__.c.id == _link.parent_task_instance_id) | exists().where(
    _parent.dag_id == _link.parent_dag_id,
    _parent.run_id == _link.parent_run_id,
    (_parent.created_at > _link.linked_at).is_not(True),
)
_LINKS = select(
    webhook_child_run, DagRun.state, is_awaited.label("is_awaited"), _has_parent.label("has_parent")
).join_from(webhook_child_run, DagRun, is_link_of_run)


@dataclass(frozen=True)
class Subject:
    webhook: str
    text: str
    is_correlation_key: bool


def subjects_of(run: DagRun, viewer: Viewer) -> list[Subject]:
    """Return the keys of a run's deliveries, to those who can read them in its asset events anyway."""
    if not viewer.sees_asset_events(run.dag_id):
        return []
    subjects = (
        Subject(origin.webhook, origin.key.text, is_correlation_key=True)
        if not origin.key.names
        else Subject(origin.webhook, origin.key.show(with_payload=True), is_correlation_key=False)
        for origin in about_run(run, session=viewer.session).origins
    )
    return list(dict.fromkeys(subjects))


def link_to_parent(run: DagRun, viewer: Viewer) -> Any:
    link = viewer.session.execute(_LINKS.where(DagRun.id == run.id)).first()
    return link if link and viewer.sees_tasks(link.parent_dag_id) else None


def links_to_children(run: DagRun, viewer: Viewer, *where: Any) -> list[Any]:
    """Return the newest, and one more than is shown if there are more."""
    if not viewer.sees_tasks(run.dag_id):
        return []
    query = _LINKS.where(
        _link.parent_dag_id == run.dag_id, _link.parent_run_id == run.run_id, _has_parent, *where
    )
    dag_ids = viewer.session.scalars(query.with_only_columns(_link.dag_id).distinct()).all()
    query = query.where(_link.dag_id.in_(list(filter(viewer.sees_runs, dag_ids)))).order_by(DagRun.id.desc())
    return list(execute_sorted(query.limit(CHILDREN_SHOWN + 1), DagRun.id, session=viewer.session))

"""What a run is about, what it shows on commits, the task that triggered it, and the runs it triggered."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from airflow.models import DagRun, TaskInstance
from airflow.models.dagbag import DBDagBag
from airflow.utils.state import State
from sqlalchemy import exists, func, select

from airflow_webhooks.core.cancels.children import awaited_children, is_awaited
from airflow_webhooks.core.cancels.matching import has_conf
from airflow_webhooks.core.cancels.requests import Target
from airflow_webhooks.core.cancels.runs import judge_run
from airflow_webhooks.core.cancels.tasks import read_unfinished
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    dag_cancel_condition,
    webhook_child_run,
    webhook_status,
    webhook_status_entry,
)
from airflow_webhooks.core.db.teams import outsiders, team_of
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.runs.about import RUN_COLUMNS, About, about_run, conf_keys, is_link_of_run
from airflow_webhooks.core.runs.work import is_active
from airflow_webhooks.core.statuses import states
from airflow_webhooks.shared.keys import CorrelationKey

CHILDREN_SHOWN = 50
RUNS_SEARCHED = 1000
"""No index leads from a key to a conf, so a timeline reads the active runs and this many of the newest."""

_condition, _status, _entry = dag_cancel_condition.c, webhook_status.c, webhook_status_entry.c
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
    typed: str
    """As a cancel by hand takes it."""


@dataclass(frozen=True)
class RunByHand:
    """A run that has a key in its conf."""

    dag_id: str
    run_id: str
    since: datetime
    webhook: str


@dataclass(frozen=True)
class ShownStatus:
    """What a commit shows for a delivery, or is about to."""

    inbound_delivery_id: int
    dag_id: str
    name: str
    head_sha: str
    state: states.State
    is_written: bool


def subjects_of(run: DagRun, viewer: Viewer) -> list[Subject]:
    """Return the keys in a run's conf and, to readers of its asset events, those of its deliveries."""
    keys = []
    if viewer.sees_asset_events(run.dag_id):
        keys = [(origin.webhook, origin.key) for origin in about_run(run, session=viewer.session).origins]
    if run.conf:
        declared = conf_keys(_condition.dag_id == run.dag_id, session=viewer.session)[run.dag_id]
        keys += About.by_conf(run).keys_in_conf(sorted(declared))
    subjects = (
        Subject(webhook, key.show(with_payload=True) if key.names else key.text, not key.names, key.in_full)
        for webhook, key in keys
    )
    return list(dict.fromkeys(subjects))


def runs_by_hand(correlation_key: str, webhooks: Collection[str], viewer: Viewer) -> list[RunByHand]:
    """Return the runs whose conf has a key where their Dag's ``cancel_on`` looks, newest first."""
    session, wanted = viewer.session, CorrelationKey(correlation_key).in_any_case()
    declared = conf_keys(_condition.webhook.in_(webhooks), session=session)
    if not declared:
        return []
    of_dags = select(DagRun.id).where(DagRun.dag_id.in_(declared))
    ids = {*session.scalars(of_dags.order_by(DagRun.id.desc()).limit(RUNS_SEARCHED))}
    ids.update(session.scalars(of_dags.where(is_active)))
    query = select(
        *RUN_COLUMNS, DagRun.run_id, func.coalesce(DagRun.created_at, DagRun.run_after).label("since")
    )
    runs = session.execute(query.where(among(DagRun.id, list(ids), session=session), has_conf))
    found = {
        run.id: RunByHand(run.dag_id, run.run_id, run.since, webhook)
        for run in runs
        for webhook, key in About.by_conf(run).keys_in_conf(declared[run.dag_id])
        if key.is_same(wanted) and viewer.sees_runs(run.dag_id)
    }
    return [found[dag_run_id] for dag_run_id in sorted(found, reverse=True)]


def statuses_of_run(run: DagRun, viewer: Viewer) -> list[ShownStatus]:
    return _statuses(viewer, _entry.dag_id == run.dag_id, _entry.run_id == run.run_id)


def statuses_of_deliveries(ids: Collection[int], viewer: Viewer) -> list[ShownStatus]:
    return _statuses(viewer, _entry.inbound_delivery_id.in_(ids))


def _statuses(viewer: Viewer, *where: Any) -> list[ShownStatus]:
    query = select(_entry.inbound_delivery_id, _entry.dag_id, _entry.target, _status.state)
    query = query.add_columns(_status.version, _status.written_version)
    query = query.where(_status.id == _entry.status_id, _status.entry_id == _entry.id, *where)
    return [
        ShownStatus(
            row.inbound_delivery_id,
            row.dag_id,
            row.target["name"],
            row.target["head_sha"],
            states.State(row.state),
            is_written=row.written_version == row.version,
        )
        for row in sorted(
            viewer.session.execute(query), key=lambda row: (row.inbound_delivery_id, row.dag_id)
        )
        if viewer.sees_asset_events(row.dag_id)
    ]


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


def stopped_with_parent(links: Collection[Any], viewer: Viewer) -> dict[tuple[str, str], bool]:
    """
    Of the children of one run, return those that a cancel of that run would now stop too.

    The value is false for a child in another team, which a delivery cancels only if that team hears it.
    """
    session = viewer.session
    link = next((one for one in links if one.is_awaited and one.state in State.unfinished_dr_states), None)
    if not link or not link.has_parent:
        return {}
    query = select(DagRun).filter_by(dag_id=link.parent_dag_id, run_id=link.parent_run_id)
    if not (parent := session.scalar(query.where(is_active))):
        return {}
    parent.dag = DBDagBag().get_dag_for_run(parent, session=session)
    ruling = judge_run(
        parent, {WHOLE_DAG: Target(None)}, read_unfinished(parent, session=session), session=session
    )
    children = [child for _, child in awaited_children(ruling.changes, session=session) if child.is_active]
    own_team = frozenset([team_of(parent.dag_id, session=session)])
    foreign = outsiders({child.dag_id for child in children}, own_team, session=session)
    return {(child.dag_id, child.run_id): child.dag_id not in foreign for child in children}

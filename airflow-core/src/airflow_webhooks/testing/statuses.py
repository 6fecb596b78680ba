"""What a Dag's ``webhook_status`` shows on each commit after some deliveries. No code host is called."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow.utils.session import create_session
from sqlalchemy import ColumnElement, select

from airflow_webhooks.core.db.tables import webhook_status, webhook_status_entry
from airflow_webhooks.core.statuses.deriving import derive_all
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.testing.sandbox import Deliveries, as_list, sandbox

if TYPE_CHECKING:
    from airflow.sdk import DAG

_status, _entry = webhook_status.c, webhook_status_entry.c


@dataclass(frozen=True)
class ShownStatus:
    name: str
    state: str
    """``queued``, ``running``, ``success``, ``failure`` or ``cancelled``, whatever the host calls it."""
    description: str


def would_show(dag: DAG, deliveries: Deliveries) -> dict[str, ShownStatus]:
    """Return the status of each commit, by its ``head_sha``, after these deliveries. No task runs."""
    story = as_list(deliveries)
    with sandbox(dag, story) as airflow:
        for delivery in story:
            airflow.send(delivery)
            airflow.schedule()
        return _read()


def status_of_run(dag_id: str, run_id: str) -> ShownStatus | None:
    """Return the status on the commit of a run's last delivery."""
    of_run = select(_entry.status_id).where(_entry.dag_id == dag_id, _entry.run_id == run_id)
    last = of_run.order_by(_entry.id.desc()).limit(1).correlate(None).scalar_subquery()
    return next(iter(_read(_status.id == last).values()), None)


def _read(*where: ColumnElement[bool]) -> dict[str, ShownStatus]:
    query = select(_entry.target, _status.state).where(_entry.id == _status.entry_id, *where)
    with create_session(scoped=False) as session:
        derive_all(session=session)
        rows = session.execute(query).all()
    return {
        target["head_sha"]: ShownStatus(target["name"], State(state).phase.value, State(state).description)
        for target, state in rows
    }

"""Which Dags report: keeping ``dag_commit_status`` in step with them, and warning of those that cannot."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from sqlalchemy import ColumnElement, delete, insert, select, update

from airflow_webhooks.core.db.statuses import is_of_team
from airflow_webhooks.core.db.tables import dag_commit_status, webhook_status, webhook_status_entry
from airflow_webhooks.core.db.teams import teams_of
from airflow_webhooks.core.runs.own_pipeline import OWN_PIPELINE, webhooks_asked_for_pipelines
from airflow_webhooks.core.statuses.targets import host_of, may_have_commit
from airflow_webhooks.shared.commit_status import SERIALIZED_KEY, CommitStatus

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook
    from airflow_webhooks.shared.gates import Gate

NO_COMMITS = (
    "webhook_status does nothing, as none of the Dag's deliveries names a commit at GitHub, GitLab or Gitea. "
    "Schedule the Dag on a topic of pull requests, pushes or comments."
)

_declared, _status = dag_commit_status.c, webhook_status.c


def webhook_status_of(dag: LazyDeserializedDAG) -> CommitStatus | None:
    """Decode a Dag's ``webhook_status``, or raise ``ValueError``."""
    encoded = dag.data["dag"].get(SERIALIZED_KEY)
    return None if encoded is None else CommitStatus.from_json(encoded)


def read_declared(*where: ColumnElement[bool], session: Session) -> dict[str, CommitStatus]:
    rows = session.connection().execute(select(dag_commit_status).where(*where))
    return {row.dag_id: CommitStatus(row.conn_id, row.name) for row in rows}


def declared_by(dag_ids: Collection[str], *, session: Session) -> dict[str, CommitStatus]:
    return read_declared(_declared.dag_id.in_(dag_ids), session=session) if dag_ids else {}


def sync_declared(dags: Collection[LazyDeserializedDAG], *, session: Session) -> None:
    """
    Store the Dags' ``webhook_status``.

    A status that exists keeps its name when the Dag changes it, or the old name would stay pending at the
    host.
    """
    stored = declared_by([dag.dag_id for dag in dags], session=session)
    for dag in sorted(dags, key=lambda dag: dag.dag_id):
        dag_id, new = dag.dag_id, webhook_status_of(dag)
        if new == (old := stored.get(dag_id)):
            continue
        session.execute(delete(dag_commit_status).filter_by(dag_id=dag_id))
        if new:
            session.execute(insert(dag_commit_status).values(dag_id=dag_id, **new.to_json(dag_id)))
        if new and (not old or old.conn_id != new.conn_id):
            _move_to_connection(dag_id, new.conn_id, session)


def _move_to_connection(dag_id: str, conn_id: str, session: Session) -> None:
    """
    Have a Dag's existing statuses written with its new connection.

    Statuses from before the Dag moved to another team are left alone. Otherwise the Dag could name a
    connection of its old team, and have it used.
    """
    team = teams_of([dag_id], session=session).get(dag_id)
    in_team = webhook_status_entry.c.target["team"].as_string().is_not_distinct_from(team)
    entries = update(webhook_status_entry).filter_by(dag_id=dag_id).where(in_team)
    session.execute(entries.values(conn_id=conn_id))
    of_dag = update(webhook_status).where(_status.shown_dag_id == dag_id, is_of_team(team))
    session.execute(of_dag.values(conn_id=conn_id))
    anew = {"due_at": timezone.utcnow(), "failures": 0, "error": None, "needs_mending": None}
    session.execute(of_dag.where(_status.error.is_not(None)).values(anew))


def status_warnings(
    topics: Collection[str],
    gates: Iterable[tuple[str, Gate]],
    webhooks: Callable[[str], Webhook | None],
    *,
    has_other_assets: bool,
) -> Iterator[str]:
    """
    Yield the warnings for a Dag with a ``webhook_status``.

    With ``has_other_assets`` we cannot tell that no delivery names a commit, as a route can bring any.
    """
    if not has_other_assets and not any(_may_name_commit(topic, webhooks) for topic in topics):
        yield NO_COMMITS
    starting = {topic.partition("/")[0] for topic in topics}
    for task_id, gate in gates:
        asked = filter(None, map(webhooks, sorted(starting.intersection(webhooks_asked_for_pipelines(gate)))))
        if any(host_of(webhook.source_type) == "GitLab" for webhook in asked):
            yield f"The gate {task_id!r} will be refused: {OWN_PIPELINE}"


def _may_name_commit(topic: str, webhooks: Callable[[str], Webhook | None]) -> bool:
    name, *segments = topic.split("/")
    if not (webhook := webhooks(name)):
        return True
    if not (host := host_of(webhook.source_type)):
        return False
    # A repository or a label can be named like an event, so any of these may be the one that is meant.
    events = set(segments).intersection(webhook.source.known.events)
    return not events or any(may_have_commit(host, event) for event in events)

"""What ``explain``, ``check`` and the pages say of commit statuses. Nothing here calls a host."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, Literal

from sqlalchemy import func, select

from airflow_webhooks.core.connections.hosts import is_local
from airflow_webhooks.core.connections.loading import WebhookError
from airflow_webhooks.core.db.statuses import uses_connection
from airflow_webhooks.core.db.tables import webhook_status, webhook_status_entry
from airflow_webhooks.core.diagnostics.blockers import NO_SCHEDULER
from airflow_webhooks.core.diagnostics.findings import MANY, ExplainContext, Finding, iso_time
from airflow_webhooks.core.statuses.access import read_access
from airflow_webhooks.core.statuses.declared import declared_by
from airflow_webhooks.core.statuses.echoes import rerun_ids
from airflow_webhooks.core.statuses.links import base_url
from airflow_webhooks.core.statuses.reruns import Rerun
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.statuses.targets import Target, target_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.commit_status import CommitStatus

Level = Literal["problem", "warning", "ok"]

_CAUSES_SHOWN = 5

_status, _entry = webhook_status.c, webhook_status_entry.c


def explain_statuses(context: ExplainContext, source_type: str) -> list[Finding]:
    did = context.actions
    paused = {entry["dag_id"] for entry in did.skipped_subscribers if entry["reason"] == "dag_paused"}
    its = select(webhook_status_entry).where(
        _entry.inbound_delivery_id == context.position.inbound_delivery_id
    )
    rows = [] if context.dry else sorted(context.session.execute(its), key=lambda row: row.id)
    entries = {row.dag_id: row for row in rows if context.asks_about(row.dag_id)}
    declared = declared_by(
        list(filter(context.asks_about, did.dags_started | paused)), session=context.session
    )
    findings = [
        _recorded(context, entries[dag_id])
        if dag_id in entries
        else _unrecorded(context, source_type, dag_id, declared[dag_id])
        for dag_id in sorted({*entries, *declared})[:MANY]
    ]
    return [*findings, *_reruns(context, source_type)]


def _place(target: Target) -> str:
    return f"{target.name!r} on commit {target.head_sha[:7]} of {target.repository}"


def _unrecorded(context: ExplainContext, source_type: str, dag_id: str, declared: CommitStatus) -> Finding:
    if not (target := target_of(source_type, context.about, declared.name_in(dag_id))):
        message = "It gets no status, as it names no commit at GitHub, GitLab or Gitea."
        if context.about.event == "issue_comment":
            message += " A comment has one only if an earlier event of its pull request came to this webhook."
        return Finding("status", False, "no_commit", message, dag_id)
    if context.dry:
        message = f"The status {_place(target)} would follow it, unless that shows a newer run or a result."
        return Finding("status", True, "status_written", message, dag_id)
    message = "It has no status, as the Dag had no webhook_status when the delivery came."
    return Finding("status", False, "status_added_since", message, dag_id)


def _recorded(context: ExplainContext, entry: Any) -> Finding:
    status = context.session.execute(select(webhook_status).where(_status.id == entry.status_id)).first()
    subject, dag_id = f"The status {_place(Target(**entry.target))}", entry.dag_id
    soon = "The scheduler is about to write it." if context.scheduler_is_alive else NO_SCHEDULER
    if not status or entry.is_waiting is None:
        return Finding("status", False, "status_due", f"{subject} is new. {soon}", dag_id)
    if status.entry_id != entry.id and (status.state, status.run_id) != (entry.state, entry.run_id):
        message = (
            f"{subject} shows another delivery. A commit shows its newest run, and a result yields only to a "
            "run about the same key."
        )
        return Finding("status", False, "status_of_another", message, dag_id)
    state = State(status.state)
    says = f"{state.phase}: {state.description!r}"
    if status.written_version == status.version:
        message = f"{subject} was written at {iso_time(status.written_at)} as {says}."
        return Finding("status", True, "status_written", message, dag_id, status.run_id)
    of_connection = select(_status.error).where(
        _status.due_at.is_not(None), uses_connection(status.conn_id, status.team_name)
    )
    cause = status.error or context.session.scalar(of_connection.where(_status.error.is_not(None)).limit(1))
    if not cause:
        return Finding(
            "status", False, "status_due", f"{subject} is to be {says}. {soon}", dag_id, status.run_id
        )
    then = (
        "It will be tried again." if status.due_at else "It was given up after [webhooks] delivery_retention."
    )
    message = f"{subject} is to be {says}, and is not written yet. {cause} {then}"
    return Finding("status", False, "status_failed", message, dag_id, status.run_id)


def _reruns(context: ExplainContext, source_type: str) -> Iterator[Finding]:
    ids = rerun_ids(source_type, context.about, session=context.session)
    for status in context.session.execute(select(webhook_status).where(_status.id.in_(ids))) if ids else ():
        if not context.asks_about(dag_id := status.shown_dag_id):
            continue
        if context.dry:
            message = (
                "It is a press of Re-run. That would clear the check's run if it has ended, or start one."
            )
            yield Finding("status", True, "rerun_due", message, dag_id)
        elif status.rerun_by != context.position.inbound_delivery_id:
            yield Finding("status", False, "rerun_again", "Re-run has been pressed again since.", dag_id)
        elif status.rerun_due:
            yield Finding(
                "status", False, "rerun_due", "The scheduler is about to act on this Re-run.", dag_id
            )
        else:
            result = Rerun(status.rerun_result)
            yield Finding(
                "status", result.acts, result.value, f"Re-run was pressed. {result.meaning}", dag_id
            )


def on_connection(conn_id: str, team: str | None) -> list[tuple[Level, str]]:
    try:
        site = read_access(conn_id, team).site
    except WebhookError as error:
        return [("problem", f"No commit status can be written. {error}")]
    found: list[tuple[Level, str]] = []
    if site.startswith("http:") and not is_local(site):
        found.append(("warning", f"The connection {conn_id} sends its token without TLS. Use https://."))
    if not base_url():
        found.append(
            ("warning", "Commit statuses have no link. Set [api] base_url to Airflow's whole address.")
        )
    return found


def on_writes(dag_id: str, known: Collection[str] = (), *, session: Session) -> list[tuple[Level, str]]:
    """Say why statuses are not written. ``known`` are messages that have been given already."""
    # Statuses that wait behind a connection's failure have no error of their own.
    unwritten = _status.due_at.is_not(None) & _status.written_version.is_distinct_from(_status.version)
    waiting = session.execute(
        select(_status.conn_id, _status.team_name, func.count())
        .where(unwritten, _status.shown_dag_id == dag_id)
        .group_by(_status.conn_id, _status.team_name)
    ).all()
    found: list[tuple[Level, str]] = []
    for conn_id, team, count in waiting:
        failed = select(_status.error, _status.needs_mending).where(unwritten, _status.error.is_not(None))
        failed = failed.where(uses_connection(conn_id, team))
        causes = session.execute(failed.where(_status.shown_dag_id == dag_id).limit(100)).all()
        for cause, needs_mending in list(dict.fromkeys(causes or session.execute(failed.limit(1))))[
            :_CAUSES_SHOWN
        ]:
            if not any(cause in message for message in known):
                message = f"Commit statuses that are not written yet: {count:,}. {cause}"
                found.append(("problem" if needs_mending else "warning", message))
    return found

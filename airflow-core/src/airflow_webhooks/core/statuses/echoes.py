"""
Our own statuses, as they come back in deliveries.

An echo starts and cancels no Dag that reports, or two such Dags could start each other for ever.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, exists, select, update

from airflow_webhooks.core.db.tables import webhook_status, webhook_status_entry
from airflow_webhooks.core.sources.fields import text_at
from airflow_webhooks.core.statuses.declared import declared_by, read_declared
from airflow_webhooks.core.statuses.targets import commit_in, name_digest, target_of
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.sources.description import Description

EXTERNAL_ID_PREFIX = "airflow-webhooks:"
"""Followed by the status's id, this marks our check runs."""

OWN_STATUS, PIPELINE_REPEATED = "own_status", "pipeline_repeated"

_status, _entry = webhook_status.c, webhook_status_entry.c


def is_echo(about: Description, *, session: Session) -> bool:
    if about.event not in ("status", "check_run", "check_suite") or not (sha := commit_in(about)):
        return False
    if about.event == "check_suite":
        # GitHub requests a suite of every App at a push, whatever we write.
        is_requested = text_at(about.attributes, "action") == "requested"
        return not is_requested and bool(session.scalar(select(exists().where(_of_suite(about, sha)))))
    external_id = text_at(about.read_payload(), "check_run.external_id")
    if external_id and not external_id.startswith(EXTERNAL_ID_PREFIX):
        return False
    name = text_at(about.attributes, "workflow") or ""
    is_written = exists().where(_status.head_sha == sha, _status.name_digest == name_digest(name))
    return bool(session.scalar(select(is_written))) or any(
        declared.name_in(dag_id).lower() == name.lower()
        for dag_id, declared in read_declared(session=session).items()
    )


def is_echo_to(dag_id: str, about: Description, *, session: Session) -> bool:
    return is_echo(about, session=session) and bool(declared_by([dag_id], session=session))


def _of_suite(about: Description, sha: str) -> ColumnElement[bool]:
    app = [text_at(about.read_payload(), f"check_suite.app.{name}") for name in ("id", "client_id")]
    return (_status.head_sha == sha) & _status.app_id.in_(list(filter(None, app)))


def pipeline_digest(delivery: Delivery) -> str | None:
    """Alike for a GitLab pipeline's deliveries with one status. Our writes have it send those again."""
    about = delivery.description
    if about.event != "pipeline" or not about.subject:
        return None
    return digest(delivery.webhook, about.subject.id, text_at(about.attributes, "status"))


def spared_dags(
    delivery: Delivery, reporting: Collection[str], replayed_for: Collection[str], *, session: Session
) -> dict[str, str]:
    """
    Return which of these reporting Dags a delivery must not start, each with the reason.

    :param replayed_for: The Dags that this very delivery has started before.
    """
    if not reporting:
        return {}
    if is_echo(delivery.description, session=session):
        return dict.fromkeys(reporting, OWN_STATUS)
    if not (pipeline := pipeline_digest(delivery)):
        return {}
    started = set(session.scalars(select(_entry.dag_id).where(_entry.pipeline_digest == pipeline)))
    return dict.fromkeys(started.intersection(reporting).difference(replayed_for), PIPELINE_REPEATED)


def rerun_ids(source_type: str, about: Description, *, session: Session) -> list[str]:
    """Return the statuses whose *Re-run* somebody has pressed, on our check run or on our App's suite."""
    if text_at(about.attributes, "action") != "rerequested" or not (sha := commit_in(about)):
        return []
    if about.event == "check_suite":
        is_asked_for = _of_suite(about, sha)
    elif (external_id := text_at(about.read_payload(), "check_run.external_id") or "").startswith(
        EXTERNAL_ID_PREFIX
    ):
        is_asked_for = (_status.head_sha == sha) & (
            _status.id == external_id.removeprefix(EXTERNAL_ID_PREFIX)
        )
    else:
        return []
    rows = session.execute(
        select(_status.id, _entry.target).where(is_asked_for, _entry.id == _status.entry_id)
    )
    # A fork has the same commits, and its people must not rerun what the repository itself has run.
    here = ((status_id, target_of(source_type, about, target["name"])) for status_id, target in rows)
    return sorted(status_id for status_id, target in here if target and target.status_id == status_id)


def note_rerun(delivery: Delivery, record_id: int, *, session: Session) -> None:
    """The job acts on the note, as the endpoint loads no Dag and locks no run."""
    if ids := rerun_ids(delivery.source_type, delivery.description, session=session):
        asked = {"rerun_due": True, "rerun_by": record_id, "rerun_result": None}
        session.execute(update(webhook_status).where(_status.id.in_(ids)).values(asked))

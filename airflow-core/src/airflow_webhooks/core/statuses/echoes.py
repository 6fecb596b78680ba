"""
Echoes: our own statuses, as the host sends them back in deliveries.

An echo neither starts nor cancels a Dag with a ``webhook_status``, or two such Dags could start each other
for ever.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, exists, select, update

from airflow_webhooks.core.db.statuses import is_of_team
from airflow_webhooks.core.db.tables import webhook_status, webhook_status_entry
from airflow_webhooks.core.db.teams import has_teams, hears, teams_of
from airflow_webhooks.core.sources.fields import text_at
from airflow_webhooks.core.statuses.declared import declared_by, read_declared
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.statuses.targets import commit_in, name_digest, target_of
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.sources.description import Description

EXTERNAL_ID_PREFIX = "airflow-webhooks:"
"""Followed by the status's id, this marks our check runs."""

OWN_STATUS, PIPELINE_REPEATED = "own_status", "pipeline_repeated"

_DESCRIPTIONS = {state.description for state in State}

_status, _entry = webhook_status.c, webhook_status_entry.c


def _dags_echoed(about: Description, reporting: Collection[str], session: Session) -> set[str]:
    """Return those of the reporting Dags to which a delivery is an echo."""
    if about.event not in ("status", "check_run", "check_suite") or not (sha := commit_in(about)):
        return set()
    teams = teams_of(reporting, session=session)
    is_echo = functools.cache(lambda team: _is_echo(about, sha, team, session))
    return {dag_id for dag_id in reporting if is_echo(teams.get(dag_id))}


def _is_echo(about: Description, sha: str, team: str | None, session: Session) -> bool:
    """
    Tell whether a delivery is an echo to a team's Dags.

    It is not enough that another team reports under the same name. Otherwise that team could silence this
    team's real checks by choosing their name.
    """
    if about.event == "check_suite":
        # GitHub requests a suite of every App at a push, whatever we write.
        if text_at(about.attributes, "action") == "requested":
            return False
        is_ours = _of_suite(about, sha) & (is_of_team(team) | _status.written_version.is_not(None))
        return bool(session.scalar(select(exists().where(is_ours))))
    payload = about.read_payload()
    external_id = text_at(payload, "check_run.external_id")
    if external_id and not external_id.startswith(EXTERNAL_ID_PREFIX):
        return False
    name = text_at(about.attributes, "workflow") or ""
    is_written = exists().where(_status.head_sha == sha, _status.name_digest == name_digest(name))
    has_our_mark = external_id or text_at(payload, "description") in _DESCRIPTIONS
    if session.scalar(select(is_written if has_our_mark else is_written.where(is_of_team(team)))):
        return True
    declared = read_declared(session=session).items()
    named = [dag_id for dag_id, status in declared if status.name_in(dag_id).lower() == name.lower()]
    return team in map(teams_of(named, session=session).get, named)


def is_echo_to(dag_id: str, about: Description, *, session: Session) -> bool:
    return bool(_dags_echoed(about, [dag_id], session) and declared_by([dag_id], session=session))


def _of_suite(about: Description, sha: str) -> ColumnElement[bool]:
    app = [text_at(about.read_payload(), f"check_suite.app.{name}") for name in ("id", "client_id")]
    return (_status.head_sha == sha) & _status.app_id.in_(list(filter(None, app)))


def pipeline_digest(delivery: Delivery) -> str | None:
    """Return a digest of a GitLab pipeline and its status, to spot the repeats that our own writes cause."""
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
    if echoed := _dags_echoed(delivery.description, reporting, session):
        return dict.fromkeys(echoed, OWN_STATUS)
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
    here = ((status_id, target_of(source_type, about, to["name"], to.get("team"))) for status_id, to in rows)
    return sorted(status_id for status_id, target in here if target and target.status_id == status_id)


def note_rerun(delivery: Delivery, record_id: int, *, session: Session) -> None:
    """
    Note a press of *Re-run* for the background job to act on, as the endpoint loads no Dag and locks no run.
    """
    ids = rerun_ids(delivery.source_type, delivery.description, session=session)
    if ids and has_teams():
        ids = _heard_statuses(ids, delivery, session)
    if ids:
        asked = {"rerun_due": True, "rerun_by": record_id, "rerun_result": None}
        session.execute(update(webhook_status).where(_status.id.in_(ids)).values(asked))


def _heard_statuses(ids: list[str], press: Delivery, session: Session) -> list[str]:
    """Keep the statuses whose Dag hears the press, and is still in the team that the status was made for."""
    query = select(_status.id, _status.shown_dag_id, _status.team_name).where(_status.id.in_(ids))
    rows = session.execute(query).all()
    teams = teams_of({row.shown_dag_id for row in rows}, session=session)
    return [
        status_id
        for status_id, dag_id, team in rows
        if teams.get(dag_id) == team and hears(team, press.hearers)
    ]

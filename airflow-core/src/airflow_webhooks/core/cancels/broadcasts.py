"""
A broadcast: one row that stands for the requests of many Dags.

Where every Dag cancels on ``closed``, few have a run about any one key. A Dag gets its own row once it has
such a run. Until then, whoever reads its requests gets the broadcast in that row's place.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from sqlalchemy import Select, select

from airflow_webhooks.core.cancels.matching import dags_with_candidates
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import BROADCAST, REPLACING, RequestState, webhook_cancel_request

if TYPE_CHECKING:
    from sqlalchemy import Row
    from sqlalchemy.orm import Session

_request = webhook_cancel_request.c
_Member: Any = namedtuple("_Member", _request.keys())  # type: ignore[misc]
_FOR_LATER_RUNS = select(webhook_cancel_request).where(
    _request.state != RequestState.FAILED, _request.names_digest != REPLACING
)


def requests_to(dag_id: str) -> Select[Any]:
    """Those that can reach runs that come later. Pass the rows through ``expand_broadcasts``."""
    return _FOR_LATER_RUNS.where(_request.dag_id.in_([dag_id, BROADCAST]))


def expand_broadcasts(rows: Iterable[Row[Any]], dag_id: str | None = None) -> list[Any]:
    """Replace each broadcast with the rows that it stands for, to one Dag or all. They have its id."""
    found = list(rows)
    own = {_identity(row) for row in found}
    return [
        one
        for row in found
        for one in ([row] if row.dag_id != BROADCAST else _members(row, dag_id))
        if one is row or _identity(one) not in own
    ]


def _identity(row: Any) -> tuple[int, str, str]:
    return row.inbound_delivery_id, row.dag_id, row.names_digest


def _members(broadcast: Row[Any], only_dag: str | None) -> Iterator[Any]:
    alike = broadcast._asdict() | {"names_digest": broadcast.targets["names_digest"]}
    for group in broadcast.targets["groups"]:
        for dag_id in group["dag_ids"]:
            if only_dag in (None, dag_id):
                yield _Member(**alike | {"dag_id": dag_id, "targets": group["targets"]})


def spread(broadcast: Row[Any], *, session: Session) -> list[int]:
    """Give rows, in the broadcast's state, to the Dags with runs that it may reach. Return their ids."""
    members = {member.dag_id: member for member in _members(broadcast, None)}
    dag_ids = dags_with_candidates([Request.from_row(one) for one in members.values()], session=session)
    if not dag_ids:
        return []
    rows = [{name: v for name, v in members[dag_id]._asdict().items() if name != "id"} for dag_id in dag_ids]
    insert_missing(webhook_cancel_request, [row | {"error": None} for row in rows], session=session)
    wake_schedulers(session=session)
    same = {name: rows[0][name] for name in ("inbound_delivery_id", "names_digest", "state")}
    return list(session.scalars(select(_request.id).filter_by(**same).where(_request.dag_id.in_(dag_ids))))

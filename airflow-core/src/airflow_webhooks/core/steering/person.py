"""Who is steering, what they may do, and why a replay or a cancel is refused."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.models.dag import DagModel

from airflow_webhooks.core.db.statements import can_be_id
from airflow_webhooks.core.db.tables import PERSON_LENGTH, inbound_delivery
from airflow_webhooks.core.db.teams import Hearers, is_heard_by
from airflow_webhooks.core.sources.payloads import safe_text

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.parents import WaitingParent


class SteeringError(Exception):
    """The message names the cause and the next step."""


class NotFoundError(SteeringError):
    """There is no such Dag or delivery, or the key reaches nothing."""


class UnknownKeyError(NotFoundError):
    """As far as the person is told, no delivery and no run has the key."""


class ForbiddenError(SteeringError):
    """The person lacks a permission."""


class Right(enum.StrEnum):
    """What one may do to a Dag's runs, or in the last case to the Dag."""

    READ = "read"
    TRIGGER = "trigger"
    EDIT = "edit"
    EDIT_CHILD = "edit_child"
    """As ``EDIT``, for a run that a cancelled task waits for. Its Dag need not be in the person's teams."""
    UNPAUSE = "unpause"


@dataclass(frozen=True)
class Person:
    user_name: str
    may: Callable[[Right, str], bool] = lambda right, dag_id: True
    """Takes a Dag's id. Whoever runs a command has the database, and so may do anything."""
    teams: Hearers | None = None
    """If not None, the person is told only of these teams' deliveries and runs."""

    @property
    def name(self) -> str:
        return safe_text(self.user_name.strip())[:PERSON_LENGTH] or "anonymous"

    @property
    def is_told_of(self) -> list[ColumnElement[bool]]:
        """What a delivery's record must meet for the person to be told of it."""
        return [is_heard_by(inbound_delivery.c.heard_by, *self.teams)] if self.teams else []

    def readable_parents(self, parents: Iterable[WaitingParent]) -> tuple[WaitingParent, ...]:
        may_read = functools.partial(self.may, Right.READ)
        return tuple(one for one in parents if may_read(one.dag_id) and may_read(one.child_dag_id))

    def require(self, right: Right, dag_ids: Collection[str], advice: str = "") -> None:
        if denied := sorted(dag_id for dag_id in set(dag_ids) if not self.may(right, dag_id)):
            names = (repr(d) if self.may(Right.READ, d) else "a Dag that you may not read" for d in denied)
            which = ", ".join(dict.fromkeys(names))
            what = "edit the Dag" if right is Right.UNPAUSE else f"{right} the runs of"
            advice = advice or "Ask an administrator for it."
            raise ForbiddenError(f"This takes permission to {what} {which}. {advice}")

    def require_dag(self, dag_id: str, *, session: Session) -> None:
        may_read = can_be_id(dag_id, session=session) and self.may(Right.READ, dag_id)
        if not may_read or not session.get(DagModel, safe_text(dag_id)):
            raise NotFoundError(
                f"There is no Dag {dag_id!r}. Check its spelling. If its file is new, see "
                "`airflow dags list-import-errors`."
            )


def in_dag(row: tuple[Any, dict[str, Any]], dag_id: str) -> tuple[Any, dict[str, Any]]:
    """Have an audit entry show in a Dag's own log."""
    return row[0], row[1] | {"dag_id": dag_id}

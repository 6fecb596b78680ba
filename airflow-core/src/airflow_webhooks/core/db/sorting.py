"""
Reading rows that hold JSON or long text in order.

MySQL 8 passes a sorted row's JSON through a buffer of 256 KiB, and fails the query if a row is larger. So on
MySQL a subquery sorts just the rows' ids, and Python puts the whole rows in that order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sqlalchemy import and_, func

if TYPE_CHECKING:
    from sqlalchemy import Result, Select
    from sqlalchemy.orm import Session

MAY_SORT = "webhooks_may_sort"
"""The execution option by which tests know a query that ``execute_sorted`` runs as it is."""


def execute_sorted(
    query: Select[Any], *ids: Any, parameters: Mapping[str, Any] | None = None, session: Session
) -> Result[Any]:
    """Run a query that has an ``ORDER BY``. ``ids`` are the columns that tell its rows apart."""
    if session.get_bind().dialect.name != "mysql":
        return session.execute(query, parameters, execution_options={MAY_SORT: True})
    place = func.row_number().over(order_by=query._order_by_clauses).label("sorted_place")
    named_ids = (column.label(f"sorted_id_{number}") for number, column in enumerate(ids))
    narrow = query.with_only_columns(place, *named_ids, maintain_column_froms=True)
    # Order by the row number, so that a LIMIT cuts tied rows in the same order as they were numbered.
    places = narrow.order_by(None).order_by(place).subquery()
    is_its_place = and_(*(column == its for column, its in zip(ids, list(places.c)[1:], strict=True)))
    wide = query.order_by(None).limit(None).add_columns(places.c.sorted_place).where(is_its_place)
    frozen = session.execute(wide, parameters).freeze()
    in_order = frozen.with_new_rows(sorted(frozen(), key=lambda row: row[-1]))()
    return in_order.columns(*range(len(in_order.keys()) - 1))

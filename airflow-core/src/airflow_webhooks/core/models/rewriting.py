"""Adding to a query that one of Airflow's functions makes, without a copy of that function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sqlalchemy import Select, event

if TYPE_CHECKING:
    from sqlalchemy.orm import ORMExecuteState, Session


@contextlib.contextmanager
def rewriting(
    model: Any, change: Callable[[Select[Any]], Select[Any]], *, session: Session
) -> Iterator[None]:
    """Pass the block's queries for whole objects of ``model`` through ``change``."""

    def rewrite(state: ORMExecuteState) -> None:
        query = state.statement
        if not isinstance(query, Select) or state.is_relationship_load or state.is_column_load:
            return
        if [column["expr"] is model for column in query.column_descriptions] == [True]:
            state.statement = change(query)

    event.listen(session, "do_orm_execute", rewrite)
    try:
        yield
    finally:
        event.remove(session, "do_orm_execute", rewrite)

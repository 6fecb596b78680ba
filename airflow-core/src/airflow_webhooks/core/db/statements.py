"""Building statements that work alike on every database, and adding to Airflow's own."""

from __future__ import annotations

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.models.dagrun import DagRun
from sqlalchemy import (
    JSON,
    ColumnElement,
    Select,
    String,
    Text,
    any_,
    bindparam,
    cast,
    event,
    func,
    insert,
    literal,
    select,
)
from sqlalchemy import column as sql_column
from sqlalchemy.dialects import mysql, postgresql, sqlite

from airflow_webhooks.core.db.chained_inserts import MOST_ROWS, IdOf, Rows, insert_chained

if TYPE_CHECKING:
    from sqlalchemy import Insert, Table
    from sqlalchemy.orm import ORMExecuteState, Session


def insert_row(table: Table, row: dict[str, Any], *, session: Session) -> int:
    """Return the id that the database has given to the row."""
    return session.connection().execute(_inserting(table), row).inserted_primary_key[0]  # type: ignore[index]


def insert_together(rows: Rows, *, session: Session) -> None:
    """Insert rows of any tables. A row that others refer to by ``IdOf`` must refer to none itself."""
    connection = session.connection()
    if 1 < len(rows) <= MOST_ROWS and connection.dialect.name == "postgresql":
        insert_chained(rows, connection)
        return
    referred_to = {value.table for _, row in rows for value in row.values() if isinstance(value, IdOf)}
    ids, alike = {}, defaultdict(list)
    for table, row in rows:
        if table in referred_to:
            ids[table] = insert_row(table, row, session=session)
        else:
            values = {name: ids[v.table] if isinstance(v, IdOf) else v for name, v in row.items()}
            alike[table, tuple(row)].append(values)
    for (table, _), same in alike.items():
        connection.execute(_inserting(table), same)


@functools.cache
def _inserting(table: Table) -> Insert:
    return insert(table)


def insert_missing(table: Table, rows: list[dict[str, Any]], *, session: Session) -> None:
    session.connection().execute(_statement(table, session.get_bind().dialect.name), rows)


def insert_many_missing(table: Table, rows: list[dict[str, Any]], *, session: Session) -> None:
    """PostgreSQL takes the rows as one JSON array, as a statement for each would cost three times as much."""
    if session.get_bind().dialect.name != "postgresql":
        return insert_missing(table, rows, session=session)
    array = cast(literal(json.dumps(rows, default=datetime.isoformat)), JSON)
    columns = (sql_column(name, table.c[name].type) for name in rows[0])
    records = func.json_to_recordset(array).table_valued(*columns).render_derived(with_types=True)
    return insert_missing_from(table, select(records), session=session)


def insert_missing_from(table: Table, rows: Select[Any], *, session: Session) -> None:
    """The query's columns have the names of the table's."""
    statement = _statement(table, session.get_bind().dialect.name)
    session.connection().execute(statement.from_select(list(rows.selected_columns.keys()), rows))


def insert_or_lock(table: Table, row: dict[str, Any] | list[dict[str, Any]], *, session: Session) -> None:
    """Lock one row, or several in the given order, until the transaction ends. Missing rows are inserted."""
    session.connection().execute(_statement(table, session.get_bind().dialect.name, locks=True), row)


@functools.cache
def _statement(table: Table, dialect: str, *, locks: bool = False) -> Insert:
    key = next(iter(table.primary_key))
    if dialect == "mysql":
        return mysql.insert(table).on_duplicate_key_update({key.name: key})
    statement = postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)
    if locks:
        return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_={key.name: key})
    return statement.on_conflict_do_nothing()


def _array_of(column: Any) -> postgresql.ARRAY[Any]:
    # The cast to an array of VARCHAR(n) would cut longer values short.
    return postgresql.ARRAY(Text if isinstance(column.type, String) else column.type)


def is_among(column: ColumnElement[Any], parameter: str, dialect: str) -> ColumnElement[bool]:
    """Make a reusable ``IN``. PostgreSQL gets an array, as SQLAlchemy would rewrite an ``IN`` at each use."""
    if dialect == "postgresql":
        return column == any_(bindparam(parameter, type_=_array_of(column)))
    return column.in_(bindparam(parameter, expanding=True))


def among(column: Any, ids: list[Any], *, session: Session) -> ColumnElement[bool]:
    """Make an ``IN``. PostgreSQL gets one array, as a parameter for each id is slow and limited to 65,535."""
    if session.get_bind().dialect.name == "postgresql":
        return column == any_(literal(ids, _array_of(column)))
    return column.in_(ids)


def can_be_id(text: str, *, session: Session) -> bool:
    """On MySQL, Airflow's ids hold no emoji or the like, and a query that compares an id with one fails."""
    return max(text, default="") <= "\uffff" or session.get_bind().dialect.name != "mysql"


def distinct_values(column: Any, where: ColumnElement[bool], dialect: str) -> Any:
    """Step through an index from value to value, which MySQL does by itself. The last row can be null."""
    if dialect == "mysql":
        return select(column).where(where).distinct().subquery()
    least = select(column).where(where).order_by(column).limit(1)
    found = select(least.scalar_subquery().label(column.name)).cte(recursive=True)
    last = found.c[column.name]
    return found.union_all(select(least.where(column > last).scalar_subquery()).where(last.is_not(None)))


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


def existed_at(moment: Any) -> ColumnElement[bool]:
    """
    Tell whether the query's ``DagRun`` already existed at a moment. This also holds if either time is null.

    Our rows name a run by its id and outlive it, and a new run can have the id of a deleted one.
    """
    return (DagRun.created_at > moment).is_not(True)

"""Building statements that work alike on every database, and adding to Airflow's own."""

from __future__ import annotations

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from airflow.models.dagrun import DagRun
from sqlalchemy import (
    JSON,
    ColumnElement,
    Dialect,
    Select,
    Text,
    any_,
    bindparam,
    cast,
    column,
    event,
    func,
    insert,
    literal,
    literal_column,
    null,
    select,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.types import UserDefinedType

if TYPE_CHECKING:
    from sqlalchemy import CTE, Connection, Insert, Table
    from sqlalchemy.orm import ORMExecuteState, Session

Rows = list[tuple["Table", dict[str, Any]]]

_MOST_IN_ONE_STATEMENT = 10


class IdOf(NamedTuple):
    """A value in ``Rows``: the id that the database gives to the nearest row of this table above."""

    table: Table


def insert_together(rows: Rows, *, in_order: bool = False, session: Session) -> None:
    """
    PostgreSQL takes a few rows in one statement, and statements are most of what a delivery costs.

    It then numbers them in any order, unless they are to be ``in_order``.
    """
    connection = session.connection()
    if in_order or connection.dialect.name != "postgresql" or not 1 < len(rows) <= _MOST_IN_ONE_STATEMENT:
        _insert_by_table(rows, connection)
        return
    layout = tuple(
        (table, tuple((name, value if isinstance(value, IdOf) else None) for name, value in row.items()))
        for table, row in rows
    )
    values = {
        f"{name}_{n}": value
        for n, (_, row) in enumerate(rows)
        for name, value in row.items()
        if not isinstance(value, IdOf)
    }
    connection.execute(_chained(layout), values)


def _insert_by_table(rows: Rows, connection: Connection) -> None:
    """The rows that others refer to must refer to none."""
    referred_to = {value.table for _, row in rows for value in row.values() if isinstance(value, IdOf)}
    coming = {
        table: iter(insert_numbered(table, [row for its, row in rows if its is table], connection=connection))
        for table in referred_to
    }
    ids: dict[Table, int] = {}
    alike = defaultdict(list)
    for table, row in rows:
        if table in coming:
            ids[table] = next(coming[table])
        else:
            values = {name: ids[v.table] if isinstance(v, IdOf) else v for name, v in row.items()}
            alike[table, tuple(row)].append(values)
    for (table, columns), values_of_rows in alike.items():
        connection.execute(_inserting(table, columns), values_of_rows)


def next_id_of(table: Table, dialect: str) -> ColumnElement[Any]:
    """Use up an id for a row that is yet to be inserted. It is null if the column owns no sequence."""
    if dialect != "postgresql":
        return null()
    name = postgresql.dialect().identifier_preparer.format_table(table)
    return func.nextval(func.pg_get_serial_sequence(literal(name), literal_column("'id'")))


def insert_numbered(table: Table, rows: list[dict[str, Any]], *, connection: Connection) -> list[int]:
    """Insert rows with the same columns, and return their ids, which rise."""
    if connection.dialect.name == "postgresql" and len(rows) > 1:
        wanted = select(next_id_of(table, "postgresql")).select_from(func.generate_series(1, len(rows)))
        if all(ids := list(connection.scalars(wanted))):
            ids.sort()
            numbered = [row | {"id": row_id} for row, row_id in zip(rows, ids, strict=True)]
            connection.execute(_inserting(table, tuple(numbered[0])), numbered)
            return ids
    results = (connection.execute(_inserting(table, tuple(row)), row) for row in rows)
    return [result.inserted_primary_key[0] for result in results]  # type: ignore[index]


@functools.lru_cache
def _inserting(table: Table, columns: tuple[str, ...]) -> Insert:
    return insert(table).values({name: _parameter(table, name, name) for name in columns})


@functools.lru_cache
def _chained(layout: tuple[tuple[Table, tuple[tuple[str, IdOf | None], ...]], ...]) -> Insert:
    referred_to = {id_of.table for _, columns in layout for _, id_of in columns if id_of}
    steps: list[CTE] = []
    ids: dict[Table, Any] = {}
    for n, (table, columns) in enumerate(layout):
        values = {
            name: ids[id_of.table] if id_of else _parameter(table, name, f"{name}_{n}")
            for name, id_of in columns
        }
        statement = insert(table).inline().values(values)
        if table in referred_to:
            steps.append(statement.returning(table.c.id).cte())
            ids[table] = select(steps[-1].c.id).scalar_subquery()
        else:
            steps.append(statement.cte())
    return statement.add_cte(*steps[:-1])


def _parameter(table: Table, column: str, name: str) -> Any:
    is_json = isinstance(table.c[column].type, JSON)
    return bindparam(name, None, type_=_JsonText()) if is_json else bindparam(name)


def insert_missing(table: Table, rows: list[dict[str, Any]], *, session: Session) -> None:
    session.connection().execute(_statement(table, session.get_bind().dialect.name), rows)


def insert_plain(table: Table, rows: list[dict[str, Any]], *, session: Session) -> None:
    """The same for many rows of text, numbers and times. PostgreSQL would plan a statement for each."""
    if session.get_bind().dialect.name != "postgresql" or len(rows) < 2:
        insert_missing(table, rows, session=session)
    else:
        document = msgspec.json.encode(rows).decode()
        session.connection().execute(_inserting_json(table, tuple(rows[0])), {"document": document})


@functools.cache
def _inserting_json(table: Table, names: tuple[str, ...]) -> Insert:
    rows = func.json_to_recordset(cast(bindparam("document", type_=Text), JSON))
    typed = rows.table_valued(*(column(name, table.c[name].type) for name in names))
    as_table = typed.render_derived(with_types=True)
    return postgresql.insert(table).from_select(names, select(as_table)).on_conflict_do_nothing()


def insert_or_lock(table: Table, row: dict[str, Any] | list[dict[str, Any]], *, session: Session) -> None:
    """Hold a row, or several in their order, until the transaction ends, whether or not they were there."""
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


class _JsonText(UserDefinedType[Any]):
    """Stands for a JSON column's value in a statement. None is stored as NULL."""

    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], str | None]:
        return _encode


def _encode(value: Any) -> str | None:
    if value is None:
        return None
    encoded = msgspec.json.encode(value)
    # msgspec cannot escape other characters, and escapes pass whatever character set the database has.
    return encoded.decode() if encoded.isascii() else json.dumps(value)


class _ArrayText(UserDefinedType[Any]):
    """psycopg would walk a list several times in Python, to find out its type."""

    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], str]:
        return lambda values: "{" + ",".join(_quoted(value) for value in values if value is not None) + "}"


def _quoted(value: object) -> str:
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


def is_among(column: ColumnElement[Any], parameter: str, dialect: str) -> ColumnElement[bool]:
    """For ``IN``, SQLAlchemy rewrites the statement at each use. PostgreSQL takes an array instead."""
    if dialect == "postgresql":
        return column == any_(bindparam(parameter, type_=_ArrayText()))
    return column.in_(bindparam(parameter, expanding=True))


def among(column: Any, ids: list[Any], *, session: Session) -> ColumnElement[bool]:
    """On PostgreSQL a parameter for each id costs more than the statement does, and 65,535 is the most."""
    if session.get_bind().dialect.name == "postgresql":
        return column == any_(literal(ids, _ArrayText()))
    return column.in_(ids)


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
    Tell whether the query's ``DagRun`` was there at a moment, if both times are known.

    Our rows name a run by its id and outlive it, and a new run can have the id of a deleted one.
    """
    return (DagRun.created_at > moment).is_not(True)

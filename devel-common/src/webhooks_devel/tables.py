"""Putting a database back to how its migration left it."""

from __future__ import annotations

import sqlalchemy as sa

# Airflow's tables refer to each other in cycles, so no order of deletes satisfies every foreign key.
_FOREIGN_KEYS_OFF = {
    "mysql": "SET foreign_key_checks = 0",
    "postgresql": "SET session_replication_role = replica",
    "sqlite": "PRAGMA foreign_keys = OFF",
}


class Snapshot:
    """Every table, with the rows that it holds now, such as the default pool and the schema's version."""

    def __init__(self, engine: sa.Engine) -> None:
        self._connection = connection = engine.connect()
        connection.detach()  # No test must get a connection that ignores foreign keys.
        connection.exec_driver_sql(_FOREIGN_KEYS_OFF[engine.dialect.name])
        names = sa.inspect(connection).get_table_names()
        self._find_filled = sa.union_all(
            *(sa.select(sa.literal(name)).where(sa.exists().select_from(sa.table(name))) for name in names)
        )
        filled = connection.scalars(self._find_filled).all()
        tables = [sa.Table(name, sa.MetaData(), autoload_with=connection) for name in filled]
        self._rows = {table: connection.execute(table.select()).mappings().all() for table in tables}
        if engine.dialect.name == "postgresql":
            # A procedure keeps its plans. Planning for a hundred tables takes far longer than emptying them.
            deletes = " ".join(f'DELETE FROM "{name}";' for name in names)
            connection.exec_driver_sql(
                f"CREATE PROCEDURE pg_temp.empty_tables() LANGUAGE plpgsql AS 'BEGIN {deletes} END'"
            )
        connection.commit()

    def restore(self) -> None:
        connection = self._connection
        with connection.begin():
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("CALL pg_temp.empty_tables()")
            else:
                for name in connection.scalars(self._find_filled).all():
                    connection.execute(sa.table(name).delete())
            for table, rows in self._rows.items():
                connection.execute(table.insert(), list(map(dict, rows)))

    def close(self) -> None:
        self._connection.close()

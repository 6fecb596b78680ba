"""Putting a database back to how its migration left it."""

from __future__ import annotations

import sqlalchemy as sa

# Airflow's tables refer to each other in cycles, so no order of deletes satisfies every foreign key.
_FOREIGN_KEYS_OFF_AND_ON = {
    "mysql": ("SET foreign_key_checks = 0", "SET foreign_key_checks = 1"),
    "postgresql": ("SET session_replication_role = replica", "SET session_replication_role = DEFAULT"),
    "sqlite": ("PRAGMA foreign_keys = OFF", "PRAGMA foreign_keys = ON"),
}


class Snapshot:
    """Every table, with the rows that it holds now, such as the default pool and the schema's version."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        with engine.connect() as connection:
            self._find_filled = sa.union_all(
                *(
                    sa.select(sa.literal(name)).where(sa.exists().select_from(sa.table(name)))
                    for name in sa.inspect(connection).get_table_names()
                )
            )
            filled = connection.scalars(self._find_filled).all()
            tables = [sa.Table(name, sa.MetaData(), autoload_with=connection) for name in filled]
            self._rows = {table: connection.execute(table.select()).mappings().all() for table in tables}

    def restore(self) -> None:
        off, on = _FOREIGN_KEYS_OFF_AND_ON[self._engine.dialect.name]
        with self._engine.connect() as connection:
            connection.exec_driver_sql(off)
            try:
                for name in connection.scalars(self._find_filled).all():
                    connection.execute(sa.table(name).delete())
                for table, rows in self._rows.items():
                    connection.execute(table.insert(), list(map(dict, rows)))
                connection.commit()
            finally:
                connection.rollback()
                connection.exec_driver_sql(on)
                connection.commit()

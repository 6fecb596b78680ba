"""Give cancel requests a kind and each Dag its own, and store stopping work and returned events."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0015"
down_revision = "0014"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
REQUESTS = "webhook_cancel_request"


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.add_column(REQUESTS, sa.Column("kind", _exact(32), nullable=False, server_default="webhook"))
    op.add_column(REQUESTS, sa.Column("sender", _exact(250)))
    # The request for a child names the person who cancelled its parent, so the order matters.
    for kind, test in (
        ("manual", "person IS NOT NULL"),
        ("replaced", "names_digest = 'replace'"),
        ("parent", "child IS NOT NULL"),
    ):
        op.execute(f"UPDATE {REQUESTS} SET kind = '{kind}' WHERE {test}")
    op.drop_index(f"idx_{REQUESTS}_person_dag_id", REQUESTS)
    op.create_index(f"idx_{REQUESTS}_kind_dag_id", REQUESTS, ["kind", "dag_id"])
    _give_each_dag_its_request()
    _move_stopping_work()
    op.create_table(
        "webhook_returned_event",
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("run_id", StringID(), primary_key=True),
        sa.Column("asset_event_id", sa.Integer, primary_key=True, autoincrement=False),
    )


def _give_each_dag_its_request() -> None:
    """A row without a Dag stood for a request to each Dag that it listed, unless that had its own row."""
    connection = op.get_bind()
    names = [column["name"] for column in sa.inspect(connection).get_columns(REQUESTS)]
    table = sa.table(REQUESTS, *(sa.column(name, sa.JSON if name == "targets" else None) for name in names))
    row = table.c
    own = {
        "dag_id": sa.bindparam("own_dag_id", type_=sa.Text),
        "names_digest": sa.bindparam("own_names_digest", type_=sa.Text),
        "targets": sa.bindparam("own_targets", type_=sa.JSON),
    }
    copied = [name for name in names if name != "id"]
    values = sa.select(*(own.get(name, row[name]) for name in copied)).where(row.id == sa.bindparam("shared"))
    copy = sa.insert(table).from_select(copied, values)
    for shared in connection.scalars(sa.select(row.id).where(row.dag_id == "").order_by(row.id)).all():
        delivery_id, stored = connection.execute(
            sa.select(row.inbound_delivery_id, row.targets).where(row.id == shared)
        ).one()
        alike = row.inbound_delivery_id == delivery_id, row.names_digest == stored["names_digest"]
        have_rows = set(connection.scalars(sa.select(row.dag_id).where(*alike)))
        rows = [
            {"shared": shared, "own_names_digest": stored["names_digest"]}
            | {"own_dag_id": dag_id, "own_targets": group["targets"]}
            for group in stored["groups"]
            for dag_id in group["dag_ids"]
            if dag_id not in have_rows
        ]
        if rows:
            connection.execute(copy, rows)
    connection.execute(sa.delete(table).where(row.dag_id == ""))


def _move_stopping_work() -> None:
    work = op.create_table(
        "webhook_stopping_work",
        sa.Column("task_instance_id", sa.Uuid, primary_key=True),
        sa.Column("kind", _exact(32), primary_key=True),
        sa.Column("child_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("run_id", StringID(), nullable=False),
        sa.Column("task_id", StringID(), nullable=False),
        sa.Column("request_id", ROW_ID),
        sa.Column("until", UtcDateTime, nullable=False),
        sa.Index(None, "dag_id", "until"),
    )
    same = ("task_instance_id", "dag_id", "run_id", "task_id")
    columns: Any = map(sa.column, (*same, "request_id", "previous_state", "stopping_until"))
    task = sa.table("webhook_cancelled_task", *columns).c
    kind = sa.case((task.previous_state == "deferred", "trigger"), else_="process")
    stopping = (
        sa.select(*(task[name] for name in same), sa.func.max(kind), sa.literal_column("0"))
        .add_columns(sa.func.max(task.request_id), sa.func.max(task.stopping_until))
        .where(task.stopping_until.is_not(None))
        .group_by(*(task[name] for name in same))
    )
    op.execute(sa.insert(work).from_select([*same, "kind", "child_id", "request_id", "until"], stopping))
    op.drop_index("idx_webhook_cancelled_task_dag_id_stopping_until", "webhook_cancelled_task")
    with op.batch_alter_table("webhook_cancelled_task") as batch:
        batch.drop_column("stopping_until")

"""A transaction is all or nothing, whatever state its connection comes in."""

import pytest
from airflow.models import Variable
from sqlalchemy import event, func, insert, select, text
from sqlalchemy.orm import Session

from airflow_webhooks.core.db.pool import engine_for_deliveries
from airflow_webhooks.core.db.transactions import in_transaction, step
from webhooks_devel.github import pull_request


def test_a_transaction_after_a_delivery_is_still_all_or_nothing(stage, session):
    def fail_halfway(session):
        session.execute(insert(Variable.__table__).values(key="half", val=""))
        raise KeyError

    stage.send(pull_request("opened"))
    for _ in range(8):  # More than the pool has connections.
        with pytest.raises(KeyError):
            in_transaction(fail_halfway, engine=engine_for_deliveries())
    assert session.scalar(select(func.count()).select_from(Variable)) == 0


@pytest.mark.postgres
def test_connections_that_have_died_cost_no_delivery(stage, session):
    engine = engine_for_deliveries()
    with (
        engine.connect() as one,
        engine.connect() as two,
        engine.connect() as three,
        engine.connect() as four,
    ):
        backends = [its.scalar(text("SELECT pg_backend_pid()")) for its in (one, two, three, four)]
    for backend in backends:
        assert session.scalar(text(f"SELECT pg_terminate_backend({backend}, 60000)"))
    assert stage.send(pull_request("opened")).outcome == "early"


def test_a_connection_that_comes_with_a_transaction_begun_is_committed(session, database):
    def ping(connection):  # As a deployment's own listener might.
        connection.execute(select(1))

    event.listen(database, "engine_connect", ping)
    try:
        in_transaction(lambda session: session.execute(insert(Variable.__table__).values(key="kept", val="")))
    finally:
        event.remove(database, "engine_connect", ping)
    assert session.scalar(select(Variable.key)) == "kept"


@pytest.mark.postgres
def test_the_jit_is_off_for_a_step_and_no_longer(database):
    with database.connect() as connection, Session(connection) as session:
        session.execute(text("SET jit = on"))
        with step(session):
            assert session.scalar(text("SHOW jit")) == "off"
        assert session.scalar(text("SHOW jit")) == "on"
        connection.invalidate()  # Or the pool would keep the setting.

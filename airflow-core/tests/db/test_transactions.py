"""A transaction is all or nothing, whatever state its connection comes in."""

import pytest
from airflow.models import Variable
from sqlalchemy import event, func, insert, select, text

from airflow_webhooks.core.db.transactions import in_transaction
from webhooks_devel.github import pull_request


def test_a_transaction_after_a_delivery_is_still_all_or_nothing(stage, session):
    def fail_halfway(session):
        session.execute(insert(Variable.__table__).values(key="half", val=""))
        raise KeyError

    stage.send(pull_request("opened"))
    for _ in range(8):  # More than the pool has connections.
        with pytest.raises(KeyError):
            in_transaction(fail_halfway)
    assert session.scalar(select(func.count()).select_from(Variable)) == 0


@pytest.mark.postgres
def test_a_connection_that_has_died_costs_no_delivery(session):
    def backend(session):
        return session.scalar(text("SELECT pg_backend_pid()"))

    backend(session)  # So that the test's own connection is not the one to be ended.
    first = in_transaction(backend)
    session.execute(text(f"SELECT pg_terminate_backend({first}, 60000)"))
    assert first not in {in_transaction(backend) for _ in range(8)}


def test_a_connection_that_comes_with_a_transaction_begun_is_committed(session, database):
    def ping(connection):  # As a deployment's own listener might.
        connection.execute(select(1))

    event.listen(database, "engine_connect", ping)
    try:
        in_transaction(lambda session: session.execute(insert(Variable.__table__).values(key="kept", val="")))
    finally:
        event.remove(database, "engine_connect", ping)
    assert session.scalar(select(Variable.key)) == "kept"

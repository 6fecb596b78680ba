"""A recorder keeps its connection for a moment, and each delivery is still one transaction."""

import asyncio
import threading

import pytest
from airflow.models import Variable
from sqlalchemy import event, func, insert, select, text

from airflow_webhooks.core.db.transactions import for_reading, in_transaction, one_connection
from airflow_webhooks.core.ingress import recorders
from webhooks_devel.waiting import wait_until


def driver_of(session):
    return session.connection().connection.driver_connection


async def test_no_more_than_so_many_work_at_once_and_the_last_to_rest_goes_on():
    two, both_at_work = recorders.Recorders(2), threading.Barrier(2, timeout=60)

    def meet():
        both_at_work.wait()
        return threading.get_ident()

    assert len(set(await asyncio.gather(*(two.run(meet) for _ in range(8))))) == 2
    assert len({await two.run(threading.get_ident) for _ in range(8)}) == 1


async def test_the_connection_goes_back_to_the_pool_after_a_burst(database, monkeypatch):
    monkeypatch.setattr(recorders, "KEEP_CONNECTION_SECONDS", 0.01)
    used = await recorders.Recorders(1).run(lambda: in_transaction(lambda session: session.connection()))
    wait_until("the connection to be closed", lambda: used.closed)


def test_a_transaction_after_a_plain_read_is_still_all_or_nothing(session):
    def fail_halfway(session):
        session.execute(insert(Variable.__table__).values(key="half", val=""))
        raise KeyError

    with one_connection():
        first = in_transaction(driver_of)
        with for_reading() as connection:
            connection.execute(select(1))
        assert in_transaction(driver_of) is first
        with pytest.raises(KeyError):
            in_transaction(fail_halfway)
    assert session.scalar(select(func.count()).select_from(Variable)) == 0


@pytest.mark.postgres
def test_a_kept_connection_that_has_died_costs_no_delivery(session):
    def backend(session):
        return session.scalar(text("SELECT pg_backend_pid()"))

    with one_connection():
        first = in_transaction(backend)
        session.execute(text(f"SELECT pg_terminate_backend({first}, 60000)"))
        assert in_transaction(backend) != first


def test_a_connection_that_comes_with_a_transaction_begun_is_committed(session, database):
    def ping(connection):  # As a deployment's own listener might.
        connection.execute(select(1))

    event.listen(database, "engine_connect", ping)
    try:
        in_transaction(lambda session: session.execute(insert(Variable.__table__).values(key="kept", val="")))
    finally:
        event.remove(database, "engine_connect", ping)
    assert session.scalar(select(Variable.key)) == "kept"

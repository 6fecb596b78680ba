"""The hot paths take no more statements for a larger input."""

from airflow.sdk import DAG

from airflow_webhooks.core.cancels.applying import claim_and_apply
from airflow_webhooks.core.cancels.backlog import Backlog
from airflow_webhooks.core.db.tables import RequestState, webhook_cancel_request
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.dags import CLOSED, LABELED, Work, preview
from webhooks_devel.github import pull_request


def test_a_delivery_to_more_dags(sync_dags, stage, statements):
    def count(dags):
        sync_dags(*(preview(f"dag_{n}") for n in range(dags)))
        stage.send(pull_request("opened", dags))  # The first meets new shapes, and counts for the cap.
        with statements() as starting:
            assert stage.send(pull_request("labeled", dags, label="preview")).outcome == "accepted"
        with statements() as cancelling:
            assert stage.send(pull_request("closed", dags)).outcome == "cancel_requested"
        # The cap on early deliveries is counted at every so many records.
        return [
            len(sql) - len(sql.matching("^SET |'jit'|OFFSET|received_at DESC"))
            for sql in (starting, cancelling)
        ]

    assert count(12) == count(24)


def test_applying_a_request_to_a_run_of_more_tasks(start, stage, scheduler, session, statements):
    def count(tasks):
        closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed", "number": tasks})
        topic = WebhookTopic(LABELED.name, match={"number": tasks})
        with DAG(f"dag_{tasks}", schedule=topic, cancel_on=closed) as dag:
            for n in range(tasks):
                Work(task_id=f"t{n}")
        stage.put(start(dag, tasks), {"t0": "running"})
        stage.send(pull_request("closed", tasks))
        request = stage.rows(webhook_cancel_request)[-1]
        session.expunge_all()
        with statements() as sql:
            claim_and_apply(
                request.id, RequestState.PENDING, scheduler.runner.scheduler_dag_bag, session=session
            )
        assert stage.run_states(dag.dag_id) == ["failed"]
        return len(sql)

    assert count(3) >= count(12)


def test_applying_more_requests_of_one_dag(start, sync_dags, stage, scheduler, session, statements):
    def count(numbers):
        for number in numbers:
            stage.put(start(number=number), {"deploy": "running"})
        for number in numbers:
            stage.send(pull_request("closed", number))
        session.expunge_all()
        with statements() as sql:
            Backlog(scheduler.runner.scheduler_dag_bag).take_turn(session=session)
        assert set(stage.run_states()) == {"failed"}
        return len(sql)

    sync_dags(preview(on_failure_callback=None))
    assert count(range(1, 3)) >= count(range(3, 9))


def test_an_idle_scheduler_beside_more_dags(sync_dags, scheduler, statements):
    def count(dags):
        sync_dags(*(preview(f"dag_{n}") for n in range(dags)))
        scheduler.step()
        with statements() as sql:
            scheduler.step(timers=True)
        return len(sql.matching("inbound_|webhook_cancel"))

    assert count(1) == count(6)


def test_a_condition_of_a_new_shape_counts_from_the_next_delivery_on(start, stage, sync_dags):
    start(preview())
    assert stage.send(pull_request("edited", 7, sender="ada")).outcome == "early"
    by_sender = WebhookMatch("github", events=["pull_request"], match={"sender": "ada"})
    sync_dags(preview(cancel_on=[CLOSED, by_sender]))
    assert stage.send(pull_request("edited", 7, sender="ada", title="New")).outcome == "cancel_requested"

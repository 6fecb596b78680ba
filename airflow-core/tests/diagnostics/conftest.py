import pytest


def _gist(findings):
    # The delivery's own run does not exist yet in a dry run.
    told = (finding for finding in findings if finding.reason != "own_event")
    return sorted((f.kind, f.happened, f.reason, f.dag_id or "", f.task_id or "") for f in told)


@pytest.fixture
def predict(session, statements):
    """Explains a delivery without sending it, and holds that to reading alone."""
    from airflow_webhooks.core.diagnostics.explain import explain_dry_run

    def predict(delivery, **options):
        session.commit()
        with statements() as sql:
            prediction = explain_dry_run(delivery, session=session, **options)
            session.commit()
        assert sql.matching("SELECT") == sql
        assert sql.matching(r"\b(INSERT|UPDATE|DELETE)\b") == []
        assert sql.matching("FOR (NO KEY )?UPDATE") == []
        return prediction

    return predict


@pytest.fixture
def explain(session):
    from airflow_webhooks.core.diagnostics.explain import explain_stored

    return lambda receipt, **options: explain_stored(receipt.inbound_delivery_id, session=session, **options)


@pytest.fixture
def play(stage, scheduler, predict, explain):
    """Predicts a delivery, sends it, and returns the findings from its record, which must be the same."""
    from webhooks_devel.stage import github_delivery

    def play(payload, event=None, **options):
        delivery = github_delivery(payload, event, **options)
        prediction = predict(delivery)
        receipt = stage.send(delivery)
        scheduler.step()
        findings = explain(receipt)
        assert (prediction.outcome, _gist(prediction.findings)) == (receipt.outcome, _gist(findings))
        return findings

    return play


@pytest.fixture
def only():
    """Returns the one finding of a kind."""

    def only(findings, kind):
        (finding,) = [finding for finding in findings if finding.kind == kind]
        return finding

    return only


@pytest.fixture
def stop_scheduler(scheduler, session):
    from airflow.jobs.job import Job
    from sqlalchemy import update

    return lambda: session.execute(update(Job).values(state="success"))

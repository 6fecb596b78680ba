"""The operators from end to end, as ``dag.test()`` runs them."""

import threading
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import TaskInstance
from airflow.sdk import DAG, BaseOperator, task
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_webhooks.core.waits.callbacks import find_callback, take_call
from airflow_webhooks.sdk import (
    WaitForWebhookOperator,
    WebhookMatch,
    WebhookWaitError,
    WebhookWaitTimeoutError,
)
from webhooks_devel.github import pull_request, review
from webhooks_devel.waiting import wait_until

GITHUB = {"webhook": "github", "events": ["pull_request"], "timeout": timedelta(seconds=60)}


@pytest.fixture
def play(sync_dags, stage):
    """Runs a Dag, and returns its tasks' states and errors."""

    def play(dag):
        errors = {}
        for operator in dag.tasks:
            operator.on_failure_callback = [lambda c: errors.update({c["ti"].task_id: c["exception"]})]
        sync_dags(dag)
        run = dag.test()
        stage.session.rollback()
        return stage.task_states(run), errors

    return play


@pytest.mark.ci_only
def test_a_dag_test_waits_resumes_and_times_out(play, stage):
    got = []
    with DAG("tested") as dag:

        @task.webhook_wait(match={"action": "closed"}, **GITHUB)
        def early(number, run_id=None) -> dict:
            assert run_id
            return {"number": number}

        @task
        def note(*events):
            got.extend(event["delivery_id"] for event in events)

        note(early(7), WaitForWebhookOperator(task_id="parked", match={"number": 8}, **GITHUB).output)
        for task_id in ("hard", "soft"):
            arguments = {"match": {"number": 9}, "timeout": 0.1, "soft_fail": task_id == "soft"}
            WaitForWebhookOperator(task_id=task_id, webhook="github", **arguments)

    def is_parked():
        with create_session(scoped=False) as session:
            return session.scalar(select(TaskInstance.state).filter_by(task_id="parked")) == "awaiting_input"

    def send_once_parked():
        wait_until("the task to park", is_parked, 60)
        stage.send(pull_request("closed", 8), delivery_id="parked")

    stage.send(pull_request("closed", 7), delivery_id="early")
    sender = threading.Thread(target=send_once_parked)
    sender.start()
    states, errors = play(dag)
    sender.join()
    assert got == ["early", "parked"]
    assert (states["hard"], states["soft"], type(errors["hard"])) == (
        "failed",
        "skipped",
        WebhookWaitTimeoutError,
    )
    assert str(errors["hard"]).startswith("No delivery to 'github' with number '9' came by 20")


def test_an_operator_registers_first_and_resumes_with_its_own_arguments(play, stage):
    got = []

    class Job(BaseOperator):
        def execute(self, context):
            wait = self.register_webhook_wait(match={"number": 7}, **GITHUB)
            sender = threading.Thread(target=stage.send, args=[pull_request("closed", 7, title="Done")])
            sender.start(), sender.join()
            wait.park(method_name="finish", kwargs={"job": ("export", timedelta(hours=1))})

        def finish(self, context, event, job):
            got.append((event["payload"]["pull_request"]["title"], job))

    with DAG("tested") as dag:
        Job(task_id="job")
    stage.send(pull_request("closed", 7, title="An earlier job"))
    assert play(dag) == ({"job": "success"}, {})
    assert got == [("Done", ("export", timedelta(hours=1)))]


def test_what_templates_and_functions_get_wrong_fails_the_try_with_the_cause(play):
    class Forgetful(BaseOperator):
        def execute(self, context):
            self.wait_for_webhook(**GITHUB)

    with DAG("tested", params={"nothing": None, "several": ["a", "b"], "blank": ""}) as dag:
        for name in dag.params:
            WaitForWebhookOperator(task_id=name, match={"label": f"{{{{ params.{name} }}}}"}, **GITHUB)
        task.webhook_wait(task_id="no_return", **GITHUB)(lambda: None)()
        task.webhook_wait(task_id="unrendered", **GITHUB)(lambda: {"number": "{{ params.pr }}"})()
        WaitForWebhookOperator(task_id="no_match", match=task(task_id="up")(lambda: None)(), **GITHUB)
        WaitForWebhookOperator(task_id="no_timeout", webhook="github")
        Forgetful(task_id="no_method")
    causes = {
        "nothing": "match['label'] was rendered as the text 'None'",
        "several": "set render_template_as_native_obj=True",
        "blank": "match['label'] is empty",
        "no_return": "the function returned None",
        "unrendered": "which nothing has rendered",
        "no_match": "match came out as None",
        "no_timeout": "it has no timeout",
        "no_method": "Forgetful has no method 'execute_complete'",
    }
    states, errors = play(dag)
    assert {name: states[name] for name in causes} == dict.fromkeys(causes, "failed")
    for name, cause in causes.items():
        assert isinstance(errors[name], WebhookWaitError)
        assert cause in str(errors[name])


def test_gates_open_fail_skip_and_time_out(sync_dags, stage):
    def reviews(state, **key):
        return WebhookMatch("github", match={"review_state": state}, **{"correlation_key_conf": "pr"} | key)

    class Careless(BaseOperator):
        def execute(self, context):
            self.wait_for_webhook(until=reviews("approved"), fail_on=reviews("changes_requested"), **past)

        def execute_complete(self, context, event):
            pass

    errors, past = {}, {"lookback": 60, "timeout": 60}
    noting = {"on_failure_callback": lambda c: errors.update({c["ti"].task_id: str(c["exception"])})}
    with DAG("tested", default_args=noting, params={"who": "ana"}) as dag:
        approved = {"until": reviews("approved"), **past}
        WaitForWebhookOperator(task_id="opens", for_each={"sender": ["{{ params.who }}"]}, **approved)
        WaitForWebhookOperator(task_id="skips", skip_on=reviews("changes_requested"), **approved)
        WaitForWebhookOperator(
            task_id="late", for_each={"sender": ["ana", "cy"]}, **approved | {"timeout": 0.1}
        )
        WaitForWebhookOperator(
            task_id="keyless", until=reviews("approved", correlation_key_conf=None), retries=9, **past
        )
        task.webhook_wait(task_id="decorated", **past)(lambda: {"until": reviews("approved")})()
        Careless(task_id="refused", retries=9)
    sync_dags(dag)
    stage.send(review("approved", 7, sender="ana"))
    stage.send(review("changes_requested", 7, sender="ben"), delivery_id="no")
    run = dag.test(run_conf={"pr": "my-org/web#7"})
    stage.session.rollback()
    ends = {"opens": "success", "decorated": "success", "skips": "skipped"}
    assert stage.task_states(run) == ends | dict.fromkeys(["late", "keyless", "refused"], "failed")
    assert errors["late"].endswith("Of sender, the gate has 'ana' and lacks 'cy'.")
    assert errors["refused"] == "The 'pull_request_review' delivery no met fail_on."
    assert "until has no key to go by" in errors["keyless"]


def test_a_callback_resumes_in_a_dag_test(play, settings):
    settings(public_url="http://127.0.0.1")
    got, tokens = [], []
    with DAG("called") as dag:

        @task.webhook_callback(timeout=60)
        def job(callback_url):
            tokens.append(callback_url.partition("?token=")[2])

        task(task_id="note")(lambda call: got.append(call["payload"]))(job())

    def call_once_parked():
        wait_until("the task to park", lambda: tokens and find_callback(*tokens).parked_at, 60)
        take_call(find_callback(*tokens), "done", timezone.utcnow())

    service = threading.Thread(target=call_once_parked)
    service.start()
    states, _ = play(dag)
    service.join()
    assert (states, got) == ({"job": "success", "note": "success"}, ["done"])

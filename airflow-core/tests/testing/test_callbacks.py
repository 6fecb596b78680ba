"""Callbacks and gates with ``about``, from the Dag's code to the task's result, in ``run_dag``."""

import runpy
from datetime import datetime

import pytest
from airflow.sdk import DAG, BaseOperator, task, task_group
from airflow.sdk._shared.secrets_masker import redact

from airflow_webhooks.core.waits.callbacks import find_callback, take_call
from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch, WebhookWaitTimeoutError
from airflow_webhooks.testing import make_call, make_delivery, run_dag
from webhooks_devel import github, senders
from webhooks_devel.environment import EXAMPLE_DAGS

CLOSED = WebhookMatch("github", events=["pull_request"], correlation_key_conf="pr")


class Quick(BaseOperator):
    """Its job calls back before the task parks."""

    def execute(self, context):
        wait = self.register_webhook_callback(timeout=60)
        token = wait.url.partition("?token=")[2]
        assert token not in redact(wait.url) + repr(wait)
        take_call(find_callback(token), "at once", wait.deadline)
        wait.park(method_name="finish", kwargs={"url": wait.url})

    def finish(self, context, event, url):
        return event["payload"], url


def test_each_mapped_job_gets_its_own_call_and_one_that_times_out_is_stopped():
    stopped = []
    with DAG("jobs", params={"end": "done"}) as dag:

        @task.webhook_callback(match={"$.state": "{{ params.end }}"}, timeout=60, on_cancel=stopped.append)
        def render(scene, callback_url):
            assert callback_url.startswith("https://airflow.invalid/webhooks/_callback?token=")
            return f"job for {scene}"

        render.expand(scene=["a", "b"])
        Quick(task_id="quick")
    calls = [make_call({"state": state}, task="render[1]") for state in ("busy", "done")]
    run = run_dag(dag, then=[make_call("text"), *calls])
    assert list(run.returned["quick"]) == ["at once", "https://airflow.invalid/webhooks/_callback?token=***"]
    assert (run.returned["render[1]"]["job"], run.returned["render[1]"]["payload"]) == (
        "job for b",
        {"state": "done"},
    )
    assert isinstance(run.errors["render[0]"], WebhookWaitTimeoutError)
    assert "No call to its callback URL with $.state 'done' came by" in str(run.errors["render[0]"])
    assert stopped == ["job for a"]


@pytest.mark.usefixtures("session")  # So that it is repeated in a process configured for each database.
def test_a_job_that_cannot_be_waited_for_is_stopped():
    stopped, job = [], object()
    with DAG("jobs") as dag:
        task.webhook_callback(task_id="odd", timeout=60, on_cancel=stopped.append)(lambda callback_url: job)()
    assert (run_dag(dag).state, stopped) == ("failed", [job])


@pytest.mark.airflow("3.4")
def test_each_pass_of_a_loop_has_its_own_url():
    urls = []
    with DAG("looping") as dag:

        @task.webhook_callback(timeout=60)
        def attempt(callback_url):
            urls.append(callback_url)

        @task_group
        def rounds():
            attempt()

        def is_good(*, loop):
            return loop.result["payload"] == "good"

        rounds.loop(max_iterations=3, until=is_good)
    run = run_dag(dag, then=[make_call("bad"), make_call("good")])
    assert (run.state, len(set(urls)), run.unsent) == ("success", 2, [])


def test_a_key_that_renders_as_nothing_fails_the_try():
    causes = {
        "empty": ("{{ '' }}", "no key is empty"),
        "none": ("{{ none }}", "rendered as the text 'None'"),
        "undefined": ("my-org/web#{{ ds }}", "'ds' is undefined"),
        "unrendered": ("{{ '{{ ds }}' }}", "which nothing has rendered"),
    }
    with DAG("keyless", default_args={"until": CLOSED, "timeout": 60}) as dag:
        for name, (about, _) in causes.items():
            WaitForWebhookOperator(task_id=name, about=about)
        WaitForWebhookOperator(task_id="xcom", about=task(task_id="nothing")(lambda: None)())
        task.webhook_wait(task_id="returned")(lambda: {"about": None})()
    closed = make_delivery("github", github.pull_request("closed", 7), event="pull_request")
    errors = run_dag(dag, then=closed, conf={"pr": "my-org/web#7"}).errors
    causes |= dict.fromkeys(("xcom", "returned"), (None, "about came out as None"))
    assert {
        name: errors.get(name) for name, (_, cause) in causes.items() if cause not in str(errors.get(name))
    } == {}


def test_the_nightly_load_takes_only_its_days_marker():
    dag = runpy.run_path(str(EXAMPLE_DAGS / "nightly_load.py"))["nightly_load"]()
    dag.get_task("landed").on_failure_callback = []
    markers = [
        make_delivery("s3", senders.s3_record(f"orders/dt=2026-03-0{day}/_SUCCESS")) for day in (1, 2, 3)
    ]
    run = run_dag(dag, then=markers, logical_date=datetime.fromisoformat("2026-03-02T04:00Z"))
    assert (run.returned["load"], run.unsent) == ("s3://lake/orders/dt=2026-03-02", markers[2:])

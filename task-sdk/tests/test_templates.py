"""``webhook_delivery`` in templates."""

from types import SimpleNamespace

import jinja2
import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, BaseNotifier, task

from airflow_webhooks.sdk import WebhookTopic, delivery, get_webhook_delivery
from airflow_webhooks.testing import make_delivery, run_dag
from webhooks_devel.github import pull_request

TITLE = "{{ webhook_delivery.payload.pull_request.title }}"
MARKUP = "{{ 6 * 7 }}"


class Note(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text, self.sent = text, []

    def notify(self, context):
        self.sent.append(self.text)


def render(template, **dag_arguments):
    """For a run that was triggered by hand."""
    operator = BashOperator(task_id="t", bash_command=template, dag=DAG("d", **dag_arguments))
    operator.render_template_fields({"run_id": "r", "dag_run": SimpleNamespace(consumed_asset_events=[])})
    return operator.bash_command


def test_it_is_none_by_hand_and_gives_way_to_a_macro():
    assert render("{{ webhook_delivery is none }}") == "True"
    assert render("{{ webhook_delivery }}", user_defined_macros={"webhook_delivery": "mine"}) == "mine"


def test_it_is_read_only_when_named(monkeypatch):
    reads = []
    monkeypatch.setattr(delivery, "get_webhook_delivery", lambda: reads.append(1))
    assert (render("{{ run_id }}"), reads) == ("r", [])
    assert (render("{{ webhook_delivery }}"), reads) == ("None", [1])


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.ci_only)])
def test_what_a_sender_wrote_is_never_rendered_again(native):
    note = Note(TITLE)
    topic = WebhookTopic("github/*/pull_request")
    with DAG("templated", schedule=topic, render_template_as_native_obj=native) as dag:

        @task(on_success_callback=[note, note])
        def read(title, whole):
            assert whole == (get_webhook_delivery() if native else str(get_webhook_delivery()))
            return title

        @task.bash
        def quoted(title):
            return f"echo '{title.strip()}'"

        @task.bash
        def harmless(key):
            return f"echo '{key} {MARKUP}'"

        read(TITLE, "{{ webhook_delivery }}")
        quoted(TITLE)
        harmless("{{ webhook_delivery.correlation_key }}")

    run = run_dag(dag, make_delivery("github", pull_request(title=f"{MARKUP} "), event="pull_request"))
    assert run.returned == {"read": f"{MARKUP} ", "harmless": "my-org/web#1 42"}
    assert note.sent == [f"{MARKUP} "] * 2
    assert isinstance(run.errors["quoted"], jinja2.TemplateError)

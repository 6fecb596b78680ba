"""What is checked of a wait when its Dag is parsed."""

import json
import re
from datetime import timedelta

import pytest
from airflow.sdk import DAG, WaitForWebhookOperator, WebhookMatch, task
from airflow.serialization.serialized_objects import DagSerialization

MISTAKES = [
    ({"webhook": "Git Hub"}, "is not a webhook name"),
    ({"events": "pull_request"}, "Write events=['pull_request']"),
    ({"match": {"number": 7.0}}, "the float 7.0"),
    ({"match": {"number": "{{ params.pr }}", "merged": None}}, "match['merged'] holds None"),
    ({"match": "closed"}, "match must be a dict"),
    ({"timeout": timedelta(days=366)}, "at most 365 days"),
    ({"timeout": 0}, "more than zero"),
    ({"timeout": float("nan")}, "more than zero"),
    ({"timeout": "3d"}, "a timedelta or a number of seconds"),
]


@pytest.mark.parametrize(("arguments", "cause"), MISTAKES)
def test_a_mistake_is_an_import_error(arguments, cause):
    arguments = {"webhook": "github"} | arguments
    with pytest.raises(ValueError, match=re.escape(cause)):
        WaitForWebhookOperator(task_id="gate", **arguments)
    with pytest.raises(ValueError, match=re.escape(cause)):
        task.webhook_wait(task_id="gate", **arguments)(lambda: {})()


def test_a_match_can_come_from_other_tasks_and_be_mapped():
    with DAG("d", default_args={"webhook": "github", "timeout": timedelta(days=365)}) as dag:
        up = task(task_id="up")(lambda: 7)()
        WaitForWebhookOperator(task_id="whole", match=up)
        WaitForWebhookOperator(task_id="value", match={"number": [up, 8]})
        WaitForWebhookOperator.partial(task_id="mapped", webhook="github").expand(match=up)
    loaded = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    assert loaded.get_task("up").downstream_task_ids == {"whole", "value", "mapped"}


MERGED = WebhookMatch("github", match={"merged": True})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs until="),
        ({"until": []}, "until is missing or empty"),
        ({"fail_on": MERGED}, "until is missing"),
        ({"until": {"merged": True}}, "until must be a WebhookMatch"),
        ({"until": MERGED, "match": {"number": 7}}, "until cannot go with match"),
        ({"webhook": "github", "lookback": 60}, "lookback cannot go with webhook"),
        ({"until": MERGED, "for_each": {"workflow": "lint"}}, "must be a list"),
        ({"until": MERGED, "for_each": {"workflow": []}}, "must be a list"),
        ({"until": MERGED, "for_each": {"sender": 0}}, "asks for 0 values"),
        ({"until": MERGED, "for_each": {"sender": 1, "workflow": 1}}, "a dict with one name"),
        ({"until": MERGED, "lookback": -1}, "lookback must be from zero"),
    ],
)
def test_a_mistake_in_a_gate_is_an_import_error(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        WaitForWebhookOperator(task_id="gate", **arguments)


def test_a_gates_values_can_come_from_other_tasks_and_be_mapped():
    with DAG("d", default_args={"webhook": "github", "until": MERGED}) as dag:
        up = task(task_id="up")(lambda: 7)()
        WaitForWebhookOperator(task_id="whole", for_each=up)
        WaitForWebhookOperator(task_id="value", for_each={"workflow": up})
        WaitForWebhookOperator.partial(task_id="mapped", until=MERGED).expand(for_each=up)
        WaitForWebhookOperator.partial(task_id="conditions").expand(until=[MERGED, [MERGED]])
    loaded = DagSerialization.from_dict(json.loads(json.dumps(DagSerialization.to_dict(dag))))
    assert loaded.get_task("up").downstream_task_ids == {"whole", "value", "mapped"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"until": MERGED, "about": ""}, "no key is empty"),
        ({"until": MERGED, "about": 1.5}, "about must be a string"),
        ({"until": MERGED, "about": ["a", "b"]}, "until needs one correlation key"),
        ({"until": WebhookMatch("github", key=["repository", "number"]), "about": "a"}, "one for each of"),
        ({"webhook": "github", "about": "{{ ds }}"}, "about cannot go with webhook"),
    ],
)
def test_a_mistake_in_about_is_an_import_error(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        WaitForWebhookOperator(task_id="gate", **arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (lambda: None, {}, "needs the parameter callback_url"),
        (lambda callback_url: None, {"match": {"status": "done"}}, "a call has no attributes"),
        (lambda callback_url: None, {"on_cancel": "stop"}, "on_cancel must be a function"),
        (lambda callback_url: None, {"on_cancel": lambda: None}, "on_cancel must be a function"),
    ],
)
def test_a_mistake_in_a_callback_is_an_import_error(function, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        task.webhook_callback(task_id="job", **arguments)(function)()


def test_mapped_callbacks_and_keys_serialize_alike_each_time():
    def serialized():
        with DAG("d") as dag:
            job = task.webhook_callback(task_id="job", on_cancel=lambda job: None)
            job(lambda file, callback_url: None).expand(file=["a", "b"])
            WaitForWebhookOperator.partial(task_id="gate", until=MERGED).expand(about=["a#1", "a#2"])
        return dag, json.loads(json.dumps(DagSerialization.to_dict(dag)))

    (_, first), (_, second) = serialized(), serialized()
    assert first == second
    assert DagSerialization.from_dict(second).task_ids == ["job", "gate"]
    gate, job = first["dag"]["webhook_waits"]
    assert (gate["about"], job["is_callback"]) == ("{{ … }}", True)

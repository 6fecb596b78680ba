"""Dags that have our arguments' names for their own ends. Each must do as it does under any other name."""

import json
from datetime import timedelta

import pytest
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, BaseOperator, task
from airflow.serialization.serialized_objects import DagSerialization
from airflow.settings import dag_policy

from airflow_webhooks.sdk.poll_window import window_of
from airflow_webhooks.shared.conditions import CancelOn
from webhooks_devel.dags import PUSHED, Work

OTHER = "some_other_name"
SOURCE = """
class Takes(Base):
    def __init__(self, *, NAME="unset", item=None, **kwargs):
        super().__init__(**kwargs)
        self.NAME = NAME

class Templates(Takes):
    template_fields = ("NAME",)

class SetsFirst(Base):
    def __init__(self, **kwargs):
        self.NAME = VALUE
        super().__init__(**kwargs)

class SetsLast(Base):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.NAME = VALUE

class HasMethod(Base):
    def NAME(self): ...

class HasProperty(Base):
    @property
    def NAME(self):
        raise RuntimeError("Only while the task runs")

class Mixin:
    NAME = VALUE

class Mixes(Base, Mixin): ...

@task
def anything(item=None, **kwargs): ...
"""
# What builds the task, and whether the task is then to have the value.
USES = {
    "Takes(**T, NAME=VALUE)": True,
    "Takes(**T, default_args={'NAME': VALUE})": True,
    "Templates(**T, NAME=VALUE)": True,
    "Takes.partial(**T, NAME=VALUE).expand(item=[1])": True,
    "Templates.partial(**T, NAME=VALUE).expand(item=[1])": True,
    "Takes.partial(**T).expand(NAME=[VALUE])": True,
    "Templates.partial(**T).expand_kwargs([{'NAME': VALUE}])": True,
    "SetsFirst(**T)": True,
    "SetsLast(**T)": True,
    "Mixes(**T)": True,
    "HasMethod(**T)": False,
    "HasProperty(**T)": False,
    "Base(**T)": False,
    "Work.partial(task_id='t').expand(item=[1])": False,
    "anything.expand(item=[1]).operator": False,
    "anything.partial(NAME=VALUE).expand(item=[1]).operator": False,
    "anything.expand(NAME=[VALUE]).operator": False,
}


def build(use, name, value, **default_args):
    is_hitl = name == "response_poll_window" or default_args.pop("hitl", False)
    names = {
        "Base": ApprovalOperator if is_hitl else BaseOperator,
        "Work": Work,
        "task": task,
        "VALUE": value,
    }
    names |= {"T": {"task_id": "t", **({"subject": "s"} if is_hitl else {})}, "__name__": __name__}
    exec(SOURCE.replace("NAME", name), names)
    with DAG("d", default_args=default_args) as dag:
        made = eval(use.replace("NAME", name), names)
    dag_policy(dag)
    return made, DagSerialization.to_dict(dag)


def as_run(made):
    if not made.is_mapped:
        return made
    given = made._get_specified_expand_input().value
    resolved = given[0] if isinstance(given, list) else {key: values[0] for key, values in given.items()}
    return made.unmap({"op_kwargs": resolved} if hasattr(made, "python_callable") else resolved)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cancel_on", ["timeout"]),
        ("cancel_state", "ABORTED"),
        ("cancel_state", "skipped"),
        ("response_poll_window", 30),
    ],
)
def test_it_behaves_and_serializes_as_under_another_name(use, name, value):
    for in_defaults in (False, True):
        made, data = build(use, name, value, **{name: value} if in_defaults else {})
        other_defaults = {OTHER: value} if in_defaults else {}
        _, other = build(use, OTHER, value, hitl=name == "response_poll_window", **other_defaults)
        assert json.loads(json.dumps(data)) == json.loads(json.dumps(other).replace(OTHER, name))
        running = as_run(made)
        assert window_of(running) is None
        if USES[use]:
            assert getattr(running, name) == value


def test_an_own_window_is_no_poll_window_even_as_a_timedelta():
    window = timedelta(seconds=5)
    made, _ = build("Takes(**T)", "response_poll_window", window, response_poll_window=window)
    assert (made.response_poll_window, window_of(made)) == (window, None)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        (name, use)
        for name in ("cancel_on", "cancel_state")
        for use in ("Takes(**T, NAME=VALUE)", "Takes.partial(**T, NAME=VALUE).expand(item=[1])")
    ]
    + [("cancel_on", use) for use in ("SetsFirst(**T)", "SetsLast(**T)", "Mixes(**T)")],
)
def test_such_a_task_keeps_its_own_value_and_still_inherits_conditions(name, use):
    made, data = build(use, name, "own", cancel_on=[PUSHED])
    assert getattr(as_run(made), name) == "own"
    assert CancelOn.from_json(data["dag"]["cancel_on"]).tasks == {"t": ({PUSHED.serialized}, "failed")}


def test_a_subclass_can_hand_our_arguments_on():
    class HandsOn(ApprovalOperator):
        def __init__(self, *, cancel_on=PUSHED, cancel_state="skipped", response_poll_window=None, **kwargs):
            super().__init__(
                cancel_on=cancel_on,
                cancel_state=cancel_state,
                response_poll_window=response_poll_window,
                **kwargs,
            )

    with DAG("d") as dag:
        made = HandsOn(task_id="t", subject="s", response_poll_window=timedelta(seconds=5))
    stored = CancelOn.from_json(DagSerialization.to_dict(dag)["dag"]["cancel_on"])
    assert (stored.tasks, window_of(made)) == ({"t": ({PUSHED.serialized}, "skipped")}, timedelta(seconds=5))

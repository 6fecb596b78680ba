"""Declaring ``cancel_on``, and what of it the serialized Dag holds."""

import copy
import pickle

import pytest
from airflow.models.serialized_dag import SerializedDagModel
from airflow.sdk import DAG, TaskGroup, WebhookMatch, dag, task, teardown
from airflow.serialization.serialized_objects import DagSerialization
from airflow.settings import dag_policy

from airflow_webhooks.shared.conditions import CancelOn
from webhooks_devel.dags import CLOSED, PUSHED, Work

SKIP = {"cancel_on": [PUSHED], "cancel_state": "skipped"}


def serialized(build, **arguments):
    with DAG("d", **arguments) as built:
        build()
    dag_policy(built)
    return DagSerialization.to_dict(built)


def task_conditions(build, **arguments):
    data = serialized(build, **arguments)
    assert "cancel_on" in vars(DagSerialization.from_dict(copy.deepcopy(data)))
    cancel_on = CancelOn.from_json(data["dag"].pop("cancel_on"))
    assert "cancel_" not in str(data).replace(__file__, "").replace("test_cancel_on", "")
    return cancel_on.tasks


def hash_of(build, **arguments):
    return SerializedDagModel.hash(serialized(build, **arguments))


@task
def t(item=None, **kwargs): ...


def in_group(build, **default_args):
    with TaskGroup("g", prefix_group_id=False, default_args=default_args):
        build()


PLAIN_TASKS = {
    "operator": lambda: Work(task_id="t"),
    "@task": lambda: t(),
    "mapped operator": lambda: Work.partial(task_id="t").expand(item=[1]),
    "mapped @task": lambda: t.expand(item=[1]),
}
SKIPPED_ON_PUSH = {"t": (frozenset({PUSHED.serialized}), "skipped")}


@pytest.mark.parametrize(
    "build",
    [
        lambda: Work(task_id="t", **SKIP),
        lambda: Work(task_id="t", cancel_on=PUSHED, cancel_state="skipped"),
        lambda: Work(task_id="t", default_args=SKIP),
        lambda: Work.partial(task_id="t", **SKIP).expand(item=[1]),
        lambda: task(task_id="t", **SKIP)(lambda: None)(),
        lambda: t.override(**SKIP)(),
        lambda: t.override(**SKIP).expand(item=[1]),
        lambda: t.partial(**SKIP).expand(item=[1]),
    ],
)
def test_a_task_takes_the_arguments(build):
    assert task_conditions(build) == SKIPPED_ON_PUSH


@pytest.mark.parametrize("build", PLAIN_TASKS.values(), ids=PLAIN_TASKS)
def test_a_task_inherits_them(build):
    assert task_conditions(build, default_args=SKIP) == SKIPPED_ON_PUSH
    assert task_conditions(lambda: in_group(build, **SKIP)) == SKIPPED_ON_PUSH


def test_a_task_fails_by_default_and_can_drop_what_it_inherits():
    def build():
        Work(task_id="a")
        Work(task_id="b", cancel_on=None)

    assert task_conditions(build, default_args={"cancel_on": CLOSED}) == {
        "a": ({CLOSED.serialized}, "failed")
    }


@pytest.mark.parametrize("build", [PLAIN_TASKS["operator"], PLAIN_TASKS["mapped operator"]])
def test_a_cluster_policy_can_set_them(build):
    def with_policy():
        made = build()
        made.cancel_on, made.cancel_state = [PUSHED], "skipped"

    assert task_conditions(with_policy) == SKIPPED_ON_PUSH


def test_an_operators_class_can_declare_them():
    class Declares(Work):
        cancel_on = (PUSHED,)
        cancel_state = "skipped"

    assert task_conditions(lambda: (Declares(task_id="t"), Work(task_id="plain"))) == SKIPPED_ON_PUSH


def test_a_dag_takes_them_and_keeps_its_file():
    @dag(cancel_on=CLOSED)
    def decorated(): ...

    for built in (DAG("d", cancel_on=[CLOSED]), decorated()):
        assert built.fileloc == __file__
        assert CancelOn.from_json(DagSerialization.to_dict(built)["dag"]["cancel_on"]).dag == {
            CLOSED.serialized
        }


@pytest.mark.parametrize("build", PLAIN_TASKS.values(), ids=PLAIN_TASKS)
def test_without_conditions_nothing_is_stored(build):
    assert serialized(build, cancel_on=[]) == serialized(build)
    assert "cancel_on" not in vars(DagSerialization.from_dict(serialized(build)))


@pytest.mark.parametrize("build", [PLAIN_TASKS["operator"], PLAIN_TASKS["mapped operator"]])
def test_a_cluster_policy_can_drop_them(build):
    def with_policy():
        build().cancel_on = None

    assert serialized(with_policy, default_args=SKIP) == serialized(build)


def test_reordering_makes_no_new_version_and_changing_does():
    def hashed(cancel_on, **arguments):
        return hash_of(lambda: Work(task_id="t", cancel_on=cancel_on, **arguments), cancel_on=cancel_on)

    assert (
        hashed([CLOSED, PUSHED])
        == hashed([PUSHED, CLOSED, PUSHED])
        == hashed([CLOSED, PUSHED], cancel_state="failed")
    )
    assert (
        len({hashed([CLOSED]), hashed([PUSHED]), hashed([PUSHED], cancel_state="skipped"), hashed([])}) == 4
    )


@pytest.mark.airflow("3.4")
def test_a_changed_condition_is_a_change_in_execution():
    from airflow.serialization.dag_version_diff import build_serialized_dag_diff

    base, target = (serialized(PLAIN_TASKS["operator"], cancel_on=c) for c in (CLOSED, PUSHED))
    changes = build_serialized_dag_diff(base_data=base, target_data=target)["changes"]
    assert {change["impact"] for change in changes} == {"execution"}


def test_a_shared_condition_is_stored_once():
    data = serialized(lambda: [Work(task_id=f"t{n}") for n in range(50)], cancel_on=PUSHED, default_args=SKIP)
    assert str(data).count("synchronize") == 1


@pytest.mark.parametrize(
    ("build", "arguments", "advice"),
    [
        (lambda: Work(task_id="t", cancel_on=PUSHED).as_teardown(), {}, "teardowns always run"),
        (lambda: teardown(t.override(cancel_on=PUSHED))(), {}, "teardowns always run"),
        (
            lambda: Work.partial(task_id="t", **SKIP).expand(item=[1]).as_teardown(),
            {},
            "teardowns always run",
        ),
        (lambda: Work(task_id="t").as_teardown(), {"default_args": SKIP}, "pass cancel_on=None"),
        (
            lambda: Work.partial(task_id="t").expand(item=[1]) and t.expand(cancel_on=[[PUSHED]]),
            {},
            "cannot be mapped",
        ),
        (lambda: t.expand(cancel_state=["failed"]), {"default_args": SKIP}, "cannot be mapped"),
        (lambda: Work(task_id="t", cancel_state="skipped"), {}, "Add cancel_on"),
        (lambda: Work.partial(task_id="t", cancel_state="skipped").expand(item=[1]), {}, "Add cancel_on"),
        (lambda: Work(task_id="t", cancel_on=PUSHED, cancel_state="success"), {}, "'failed' or 'skipped'"),
        (lambda: Work(task_id="t", cancel_on={"action": "closed"}), {}, "Give a WebhookMatch"),
        (lambda: Work.partial(task_id="t", cancel_on="closed").expand(item=[1]), {}, "Give a WebhookMatch"),
        (lambda: None, {"cancel_on": ["github"]}, "Give a WebhookMatch"),
        (lambda: None, SKIP, "A Dag takes no cancel_state"),
        (lambda: WebhookMatch("GitHub"), {}, "not a webhook name"),
        (lambda: WebhookMatch("github", correlation_key_conf="x" * 251), {}, "1 to 250"),
        (lambda: WebhookMatch("github", correlation_key_conf=""), {}, "1 to 250"),
    ],
)
def test_a_mistake_is_refused_at_parse_time(build, arguments, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        serialized(build, **arguments)


def test_an_operator_refuses_to_map_them():
    with DAG("d"):
        partial = Work.partial(task_id="t")
        with pytest.raises(ValueError, match="cancel_on cannot be mapped"):
            partial.expand(cancel_on=[[PUSHED]])
        partial.expand(item=[1])


def test_through_expand_kwargs_they_fail_the_task_as_it_is_unmapped():
    given = {"cancel_state": "skipped"}
    with DAG("d"):
        classic = Work.partial(task_id="classic", cancel_on=PUSHED).expand_kwargs([given])
        decorated = t.override(cancel_on=PUSHED).expand_kwargs([given]).operator
    for mapped, resolved in ((classic, given), (decorated, {"op_kwargs": given})):
        with pytest.raises(ValueError, match="cancel_state cannot be mapped"):
            mapped.unmap(resolved)
    assert classic.unmap({"item": 1}).cancel_on == (PUSHED,)


def test_a_functions_own_parameter_of_that_name_is_its_own():
    @task
    def own(cancel_on, cancel_state): ...

    assert "cancel_on" not in serialized(lambda: own.partial(cancel_on=1).expand(cancel_state=[2]))["dag"]


def test_a_condition_is_an_immutable_value():
    same = WebhookMatch("github", events=("pull_request",) * 2, match={"action": ["synchronize"]})
    assert {same, pickle.loads(pickle.dumps(PUSHED)), copy.deepcopy(PUSHED)} == {PUSHED}
    with pytest.raises(AttributeError):
        same.webhook = "gitlab"

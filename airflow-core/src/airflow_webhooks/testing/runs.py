"""Running a Dag's tasks with ``dag.test()``, as if a delivery had started it."""

from __future__ import annotations

import functools
import importlib
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any
from unittest import mock

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.sdk.serde import deserialize
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import select, update

from airflow_webhooks.core.compat import find_xcom
from airflow_webhooks.core.db.tables import WaitState, inbound_wait
from airflow_webhooks.core.waits.callbacks import take_call
from airflow_webhooks.core.waits.rows import read_waits
from airflow_webhooks.core.waits.sweep import sweep_run
from airflow_webhooks.shared.naming import CALLBACKS
from airflow_webhooks.testing.deliveries import SampleCall, SampleDelivery
from airflow_webhooks.testing.sandbox import (
    Deliveries,
    Sandbox,
    argument_of,
    as_list,
    name_of,
    sandbox,
    task_instances,
)
from airflow_webhooks.testing.statuses import ShownStatus, status_of_run
from airflow_webhooks.testing.verdicts import require_start

if TYPE_CHECKING:
    from airflow.sdk import DAG
    from sqlalchemy.orm import Session

Later = SampleDelivery | SampleCall

_wait = inbound_wait.c


@dataclass(frozen=True)
class RunResult:
    """How a run ended. Tasks are named by their ids, and a mapped task has its index too: ``load[2]``."""

    state: str
    errors: dict[str, BaseException]
    """What the tasks raised."""
    task_states: dict[str, str | None]
    returned: dict[str, Any]
    """What the tasks returned, if anything."""
    unsent: list[Later]
    """The deliveries and calls in ``then`` that had not been sent when the run ended."""
    status: ShownStatus | None = None
    """What ``webhook_status`` then shows on the run's commit."""


def run_dag(
    dag: DAG,
    started_by: Deliveries = None,
    *,
    then: Later | Sequence[Later] | None = None,
    conf: Mapping[str, Any] | None = None,
    logical_date: datetime | None = None,
    parent: DAG | None = None,
    others: Sequence[DAG] = (),
    **test_arguments: Any,
) -> RunResult:
    """
    Run the Dag's tasks in this process.

    :param started_by: The delivery or deliveries that start the run. Raises ``ValueError`` if they would not
        start it. Leave it out for a run that is triggered by hand.
    :param then: Deliveries and calls that come later. The next is sent whenever the run can do nothing but
        wait. After the last, waits time out at once.
    :param conf: The run's conf.
    :param logical_date: For a run that no delivery starts, so that templates such as ``ds`` have values.
    :param parent: A Dag whose task has triggered this run. ``started_by`` then starts the parent's run.
    :param others: Dags that this Dag's tasks trigger. Their runs are created, and stay queued.
    :param test_arguments: For ``dag.test()``, such as ``mark_success_pattern``.
    """
    if refused := sorted(test_arguments.keys() & {"run_conf", "run_after", "use_executor"}):
        raise TypeError(
            f"run_dag() takes no {refused[0]}. It makes the run itself, from started_by and conf."
        )
    starts = as_list(started_by)
    if starts and logical_date:
        raise TypeError("A run that a delivery starts has no logical_date. Leave out one of the two.")
    later: list[Any] = [] if then is None else list(then) if isinstance(then, list | tuple) else [then]
    deliveries = starts + as_list([one for one in later if not isinstance(one, SampleCall)])
    with sandbox(dag, deliveries, parent, others) as airflow:
        _refuse_endless_waits(dag, test_arguments.get("mark_success_pattern"))
        require_start(airflow, starts)
        driver = _Driver(airflow, conf, logical_date, later)
        module: Any = importlib.import_module("airflow.sdk.definitions.dag")
        with (
            mock.patch("airflow.models.dagrun.get_or_create_dagrun", driver.create_run),
            mock.patch.object(module, "_run_task", functools.partial(driver.run_task, module._run_task)),
        ):
            run = dag.test(logical_date=None, **test_arguments)
        with create_session(scoped=False) as session:
            tasks = task_instances(run, session=session)
            returned = {name: _returned(ti, session) for name, ti in tasks.items()}
        return RunResult(
            state=DagRunState(run.state).value,
            errors=driver.errors,
            task_states={name: ti.state for name, ti in tasks.items()},
            returned={name: value for name, value in returned.items() if value is not None},
            unsent=list(driver.later),
            status=status_of_run(dag.dag_id, run.run_id),
        )


def _refuse_endless_waits(dag: DAG, left_out: re.Pattern[str] | str | None) -> None:
    for task in dag.tasks:
        waits = argument_of(task, "trigger_dag_id") and argument_of(task, "wait_for_completion")
        if waits and not (left_out and re.fullmatch(left_out, task.task_id)):
            raise ValueError(
                f"{task.task_id} would wait for ever for the run that it triggers. Leave it out with "
                "mark_success_pattern, and test that run with parent=."
            )


def _returned(ti: TaskInstance, session: Session) -> Any:
    xcom = find_xcom(ti, "return_value", session=session)
    return xcom and deserialize(xcom.value)


def _call(call: SampleCall, run: DagRun) -> None:
    with create_session(scoped=False) as session:
        names = {ti.id: name for name, ti in task_instances(run, session=session).items()}
        waits = read_waits(_wait.webhook == CALLBACKS, _wait.state == WaitState.REGISTERED, session=session)
    waiting = {names[wait.task_instance_id]: wait for wait in waits if wait.task_instance_id in names}
    if not (wait := waiting.get(call.task or next(iter(waiting), ""))):
        raise ValueError(
            f"The next item in then= is a call to {call.task or 'a callback'}, but the tasks that wait for "
            f"a call are: {', '.join(waiting) or 'none'}."
        )
    take_call(wait, call.payload, timezone.utcnow())


class _Driver:
    """Does for ``dag.test()`` what senders and a scheduler would."""

    def __init__(
        self,
        airflow: Sandbox,
        conf: Mapping[str, Any] | None,
        logical_date: datetime | None,
        later: list[Later],
    ) -> None:
        self._airflow, self._conf, self._logical_date = airflow, conf, logical_date
        self.later = deque(later)
        self.errors: dict[str, BaseException] = {}

    def create_run(self, *, dag: Any, session: Session, **_: Any) -> DagRun:
        run: Any = self._airflow.start_run(
            self._conf, dag=dag, logical_date=self._logical_date, session=session
        )
        run.update_state = functools.partial(self._update_state, run)
        return run

    def run_task(self, original: Callable[..., Any], *, ti: TaskInstance, **arguments: Any) -> Any:
        with create_session(scoped=False) as session:
            name = name_of(ti, session=session)
        self.errors.pop(name, None)
        result = original(ti=ti, **arguments)
        if result and result.error:
            self.errors[name] = result.error
        return result

    def _update_state(self, run: DagRun, *, session: Session) -> tuple[list[TaskInstance], Any]:
        while True:
            session.commit()
            # Reload the run: each task closes this session, and a cancel ends the run in another session.
            session.expunge_all()
            session.add(run)
            session.refresh(run)
            if run.state != DagRunState.RUNNING:
                return [], None
            hooks = self._airflow.new_hooks()
            with create_session(scoped=False) as own:
                hooks.before_scheduling(session=own)
            with hooks.attached():
                schedulable, callback = DagRun.update_state(run, session=session)
            session.commit()
            with create_session(scoped=False) as own:
                hooks.after_scheduling(session=own)
            if schedulable or not self._go_on(run):
                return schedulable, callback

    def _go_on(self, run: DagRun) -> bool:
        """If the run can only wait, send the next delivery or time the next wait out. Tell whether it did."""
        with create_session(scoped=False) as session:
            tasks = task_instances(run, session=session)
            parked = [name for name, ti in tasks.items() if ti.state == TaskInstanceState.AWAITING_INPUT]
            if not parked or any(ti.state == TaskInstanceState.SCHEDULED for ti in tasks.values()):
                return False
            if not self.later:
                first = select(_wait.id).where(_wait.state == WaitState.REGISTERED).order_by(_wait.deadline)
                if (wait_id := session.scalar(first.limit(1))) is None:
                    raise RuntimeError(
                        f"{', '.join(parked)} waits for a person, and none will answer. Leave it out with "
                        "mark_success_pattern."
                    )
                session.execute(update(inbound_wait).filter_by(id=wait_id).values(deadline=timezone.utcnow()))
        if self.later:
            if isinstance(sent := self.later.popleft(), SampleCall):
                _call(sent, run)
            else:
                self._airflow.send(sent)
            self._airflow.schedule()
        sweep_run(run.dag_id, run.run_id)
        return True

"""Whether a delivery starts a Dag, or cancels a run of it, and why."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.utils.session import create_session

from airflow_webhooks.core.db.tables import WHOLE_RUN
from airflow_webhooks.core.diagnostics.findings import TODAY
from airflow_webhooks.core.runs.in_force import cancels_in_force
from airflow_webhooks.testing.sandbox import Deliveries, Sandbox, as_list, sandbox, task_instances

if TYPE_CHECKING:
    from airflow.sdk import DAG

    from airflow_webhooks.core.diagnostics.findings import Finding
    from airflow_webhooks.testing.deliveries import SampleDelivery


@dataclass(frozen=True, repr=False)
class Verdict:
    """An answer that is truthy if the start or cancel happens. Its ``repr`` makes a failed assert say why."""

    happens: bool
    reasons: list[str]
    """The codes that ``airflow webhooks explain`` gives."""
    why: str

    def __bool__(self) -> bool:
        return self.happens

    def __repr__(self) -> str:
        return f"<{'Yes' if self else 'No'}: {self.why}>"


@dataclass(frozen=True, repr=False)
class CancelVerdict(Verdict):
    """True if the run or any of its tasks is cancelled."""

    whole_run: bool
    task_states: dict[str, str]
    """The state that the cancel gives each task, if that task has not started yet."""


def would_start(dag: DAG, delivery: SampleDelivery, *, after: Deliveries = None) -> Verdict:
    """
    Tell whether a delivery gets a run of the Dag, at once or when its turn comes.

    :param after: Deliveries that came earlier, such as the other half of ``a & b``. Any runs that they
        started count as still active.
    """
    deliveries = [*as_list(after), *as_list([delivery])]
    with sandbox(dag, deliveries) as airflow:
        return _send(airflow, deliveries)


def would_cancel(
    dag: DAG,
    delivery: SampleDelivery,
    *,
    started_by: Deliveries = None,
    conf: Mapping[str, Any] | None = None,
    parent: DAG | None = None,
) -> CancelVerdict:
    """
    Tell what a delivery does to a run that has just started.

    :param started_by: The run's delivery, or deliveries. Raises ``ValueError`` if they would not start it.
    :param conf: The run's conf. Without ``started_by``, the run was triggered by hand.
    :param parent: A Dag whose task has triggered this run. ``started_by`` then starts the parent's run.
    """
    starts = as_list(started_by)
    if not starts and conf is None:
        raise TypeError("Say which run to cancel: give started_by=, or conf= for one triggered by hand.")
    with sandbox(dag, [*starts, *as_list([delivery])], parent) as airflow:
        require_start(airflow, starts)
        with create_session(scoped=False) as session:
            run = airflow.start_run(conf, session=session)
        findings = airflow.predict(delivery)
        if sent := airflow.send(delivery):
            airflow.schedule()
            findings = [finding for finding in airflow.explain(sent) if finding.kind == "cancel"]
        with create_session(scoped=False) as session:
            states = {name: ti.state for name, ti in task_instances(run, session=session).items() if ti.state}
            whole_run = any(cancel.effect in WHOLE_RUN for cancel in cancels_in_force(run, session=session))
    reasons, why = _say(findings)
    if parent and whole_run and not any(finding.happened for finding in findings):
        reasons, why = (
            ["run_cancelled"],
            f"It cancelled the task of {parent.dag_id!r} that waits for the run.",
        )
    return CancelVerdict(whole_run or bool(states), reasons, why, whole_run, states)


def require_start(airflow: Sandbox, deliveries: Sequence[SampleDelivery]) -> None:
    if deliveries and not (verdict := _send(airflow, deliveries)):
        raise ValueError(f"The delivery would not start {airflow.root_dag_id!r}. {verdict.why}")


def _send(airflow: Sandbox, deliveries: Sequence[SampleDelivery]) -> Verdict:
    """Send them all, and say whether the last starts a run."""
    *earlier, last = deliveries
    for delivery in earlier:
        airflow.send(delivery)
        airflow.schedule()
    findings = [finding for finding in airflow.predict(last) if finding.kind in ("start", "route")]
    record_id = airflow.send(last)
    return Verdict(record_id is not None and airflow.gets_run(record_id), *_say(findings))


def _say(findings: Iterable[Finding]) -> tuple[list[str], str]:
    reasons, messages = [], []
    for finding in findings:
        reasons.append(finding.reason)
        message = finding.message.replace(TODAY, "")
        messages.append(f"{finding.task_id}: {message}" if finding.task_id else message)
    return reasons, "\n".join(messages)

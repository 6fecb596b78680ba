"""Deciding whether a wait takes a delivery. Nothing here reads or writes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

from airflow.utils.state import TaskInstanceState

from airflow_webhooks.core.db.tables import WaitState
from airflow_webhooks.core.deliveries.outcomes import Outcome

if TYPE_CHECKING:
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.core.waits.rows import Wait


class WaitDecision(enum.StrEnum):
    RESUME = "resume"
    MARK = "mark"  # The task still runs, and resumes as it parks.
    COUNTS = "counts"  # A gate hears it. The result depends on the delivery's place in the order.
    TASK_STOPPED = "task_stopped"  # This also ends the wait.
    MISMATCH = "mismatch"  # The wait's pattern names the attributes that differ.
    WAIT_CLOSED = "wait_closed"  # It has a delivery, has timed out or has ended.
    TOO_EARLY = "too_early"  # Past early_delivery_ttl, or before a wait that was registered first.
    TOO_LATE = "too_late"
    # The rest are only for a delivery that came before the wait.
    NO_CORRELATION_KEY = "no_correlation_key"
    EXPIRED = "expired"
    USED_IN_DAG = "used_in_dag"

    @property
    def takes(self) -> bool:
        return self in (WaitDecision.RESUME, WaitDecision.MARK)


def judge_task(wait: Wait, task_state: str | None) -> WaitDecision:
    """``task_state`` is that of the wait's own try, and None if the try is gone."""
    if wait.parked_at:
        return (
            WaitDecision.RESUME
            if task_state == TaskInstanceState.AWAITING_INPUT
            else WaitDecision.TASK_STOPPED
        )
    return WaitDecision.MARK if task_state == TaskInstanceState.RUNNING else WaitDecision.TASK_STOPPED


def judge_gate(wait: Wait, webhook: str, about: Description, task_state: str | None) -> WaitDecision:
    if not wait.gate or not wait.gate.may_count(webhook, about):
        return WaitDecision.MISMATCH
    if wait.state is not WaitState.REGISTERED:
        return WaitDecision.WAIT_CLOSED
    return WaitDecision.COUNTS if judge_task(wait, task_state).takes else WaitDecision.TASK_STOPPED


def judge(wait: Wait, about: Description, received_at: datetime, task_state: str | None) -> WaitDecision:
    """Judge a delivery to the wait's webhook that is being processed now."""
    if not wait.pattern.matches(about.facts):
        return WaitDecision.MISMATCH
    if received_at < wait.takes_since:
        return WaitDecision.TOO_EARLY
    if received_at > wait.deadline:
        return WaitDecision.TOO_LATE
    if wait.state is not WaitState.REGISTERED:
        return WaitDecision.WAIT_CLOSED
    return judge_task(wait, task_state)


def judge_call(wait: Wait, about: Description, received_at: datetime, task_state: str | None) -> WaitDecision:
    """Judge a call to the wait's own URL. A closed wait is reported even to a call that misses ``match``."""
    if wait.state is not WaitState.REGISTERED:
        return WaitDecision.WAIT_CLOSED
    if received_at > wait.deadline:
        return WaitDecision.TOO_LATE
    verdict = judge_task(wait, task_state)
    return WaitDecision.MISMATCH if verdict.takes and not wait.pattern.matches(about.facts) else verdict


def judge_early(wait: Wait, about: Description, record: Record, task_state: str | None) -> WaitDecision:
    """Judge a delivery that was processed before the wait was there."""
    return judge_all_early([(wait, task_state)], about, record)[0]


def judge_all_early(
    waits: Iterable[tuple[Wait, str | None]], about: Description, record: Record
) -> list[WaitDecision]:
    """Do what ``judge_early`` does for many waits, each given with its task's state."""
    served = record.actions.dags_served
    return [_judge_early(wait, about, record, task_state, served) for wait, task_state in waits]


def _judge_early(
    wait: Wait, about: Description, record: Record, task_state: str | None, served: set[str]
) -> WaitDecision:
    verdict = judge(wait, about, record.received_at, task_state)
    if verdict in (WaitDecision.MISMATCH, WaitDecision.TOO_EARLY, WaitDecision.TOO_LATE):
        return verdict
    if about.correlation_key is None:
        return WaitDecision.NO_CORRELATION_KEY
    if record.outcome is Outcome.EXPIRED:
        return WaitDecision.EXPIRED
    return WaitDecision.USED_IN_DAG if wait.dag_id in served else verdict

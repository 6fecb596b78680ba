"""Registering a running task's wait."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from airflow._shared.timezones import timezone
from airflow.utils.state import TaskInstanceState
from sqlalchemy import insert

from airflow_webhooks.core.cancels.doubts import never_given, not_served
from airflow_webhooks.core.deliveries.transactions import in_transaction
from airflow_webhooks.core.models.waits import WaitState, inbound_wait, inbound_wait_key
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.shapes import add_shapes
from airflow_webhooks.core.teams import dags_with_team
from airflow_webhooks.core.waits.early import commit_pairing, pair_early
from airflow_webhooks.core.waits.retries import end_last_wait, take_back
from airflow_webhooks.core.waits.rows import Wait, describe_task, lock_task_instance, read_waits
from airflow_webhooks.core.webhooks.errors import BackendError, NotListedError, WebhookError
from airflow_webhooks.core.webhooks.loading import load_webhook
from airflow_webhooks.shared import seams
from airflow_webhooks.shared.match_index import file_pattern
from airflow_webhooks.shared.matching import Pattern, validate_match
from airflow_webhooks.shared.waits import FEATURE, NOT_RUNNING, check_timeout

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

RECHECK_AFTER = timedelta(seconds=30)
"""By then, any delivery that was under way during the registration has committed."""

_wait = inbound_wait.c


class WaitRefusedError(Exception):
    """Trying again would not help. The message names the cause, for the task's log."""


@dataclass(frozen=True)
class WaitRequest:
    token: UUID
    webhook: str
    events: Any
    match: Any
    timeout: float | None
    """In seconds."""
    takes_early: bool


def register_wait(task_instance_id: UUID, request: WaitRequest) -> Wait:
    """Commit a wait, or raise ``WaitRefusedError``. After any other error it is safe to call again."""
    pattern, timeout = _check(request)
    wait = in_transaction(lambda session: _register(task_instance_id, request, pattern, timeout, session))
    if wait.state is WaitState.REGISTERED:
        commit_pairing(wait)
    return wait


def _check(request: WaitRequest) -> tuple[Pattern, timedelta]:
    try:
        seams.require(FEATURE)
        pattern = validate_match(request.events, request.match)
        seconds = check_timeout(request.timeout) or check_timeout(get_settings().default_wait_timeout)
        webhook = load_webhook(request.webhook)
    except BackendError:
        raise
    except NotListedError:
        raise WaitRefusedError(not_served(request.webhook)) from None
    except (ValueError, WebhookError, seams.SeamError) as error:
        raise WaitRefusedError(str(error)) from None
    if seconds is None:
        raise WaitRefusedError("it has no timeout. Pass timeout=, or set [webhooks] default_wait_timeout.")
    if causes := list(never_given(pattern, webhook)):
        raise WaitRefusedError(" ".join(causes))
    return pattern, timedelta(seconds=seconds)


def _register(
    task_instance_id: UUID, request: WaitRequest, pattern: Pattern, timeout: timedelta, session: Session
) -> Wait:
    ti = lock_task_instance(task_instance_id, session=session)
    this_wait = (_wait.task_instance_id == task_instance_id, _wait.token == request.token)
    if sent_before := read_waits(*this_wait, session=session):
        return sent_before[0]
    if ti is None or ti.state != TaskInstanceState.RUNNING:
        raise WaitRefusedError(NOT_RUNNING)
    if dags_with_team([ti.dag_id], session=session):
        raise WaitRefusedError(f"the Dag {ti.dag_id!r} belongs to a team, and webhooks belong to none.")

    task = describe_task(ti, session=session)
    holder = end_last_wait(task["task_digest"], session=session)
    now = timezone.utcnow()
    reach_back = timedelta(seconds=get_settings().early_delivery_ttl if request.takes_early else 0)
    values = {
        "token": request.token,
        "webhook": request.webhook,
        "state": WaitState.REGISTERED,
        "created_at": now,
        "takes_since": now - reach_back,
        "deadline": now + timeout,
        "recheck_at": now + RECHECK_AFTER,
    }
    session.execute(insert(inbound_wait), task | pattern.to_json() | values)
    (wait,) = read_waits(*this_wait, session=session)
    inherited = holder and take_back(holder, wait if request.takes_early else None, ti, session=session)
    if inherited or pair_early(wait, session=session):
        return read_waits(*this_wait, session=session)[0]
    _file(wait, session)
    return wait


def _file(wait: Wait, session: Session) -> None:
    shape, keys = file_pattern(wait.webhook, wait.pattern)
    rows = [{"lookup_key": key, "wait_id": wait.id, "dag_id": wait.dag_id} for key in keys]
    session.execute(insert(inbound_wait_key), rows)
    add_shapes([(wait.webhook, shape)], session=session)

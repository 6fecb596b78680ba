"""Registering a running task's wait, which ends the task's earlier wait and may inherit its delivery."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from airflow._shared.timezones import timezone
from airflow.utils.state import TaskInstanceState
from sqlalchemy import func, insert, select
from sqlalchemy.orm import object_session

from airflow_webhooks.core.connections.loading import BackendError, NotListedError, WebhookError, load_webhook
from airflow_webhooks.core.connections.validation import (
    gate_refusals,
    never_given,
    not_served,
    on_audience,
    payload_not_stored,
)
from airflow_webhooks.core.db.tables import OPEN_STATES, EntryKind, WaitState, inbound_wait
from airflow_webhooks.core.db.teams import has_teams, team_of
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.index import Entry, file_patterns
from airflow_webhooks.core.deliveries.records import lock_record, update_actions
from airflow_webhooks.core.runs.own_pipeline import OWN_PIPELINE, waits_for_own_pipeline
from airflow_webhooks.core.settings import get_settings, public_url
from airflow_webhooks.core.waits.anchors import anchor_gate
from airflow_webhooks.core.waits.early import commit_pairing, pair_early
from airflow_webhooks.core.waits.gates import announce_gates, catch_up, file_gate
from airflow_webhooks.core.waits.resuming import Claim, settle_claims
from airflow_webhooks.core.waits.rows import (
    Wait,
    describe_task,
    has_run,
    lock_task_instance,
    lock_waits,
    move,
    note,
    read_waits,
)
from airflow_webhooks.core.waits.verdicts import judge
from airflow_webhooks.shared import seams
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.matching import Pattern
from airflow_webhooks.shared.naming import CALLBACKS
from airflow_webhooks.shared.waits import FEATURE, NOT_RUNNING, check_callback_match, check_timeout

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook

RECHECK_AFTER = timedelta(seconds=30)
"""By then, any delivery that was under way during the registration has committed."""

_wait = inbound_wait.c


class WaitRefusedError(Exception):
    """Trying again would not help. The message names the cause, for the task's log."""


@dataclass(frozen=True)
class WaitRegistration:
    token: UUID
    webhook: str
    events: Any
    match: Any
    timeout: float | None
    """In seconds."""
    takes_early: bool


@dataclass(frozen=True)
class GateRegistration:
    token: UUID
    gate: Any
    timeout: float | None


@dataclass(frozen=True)
class CallbackRegistration:
    token: UUID
    callback_digest: str
    match: Any
    timeout: float | None


Registration = WaitRegistration | GateRegistration | CallbackRegistration


def register_wait(task_instance_id: UUID, registration: Registration) -> Wait:
    """Commit a wait, or raise ``WaitRefusedError`` or ``NoKeyError``. After any other error, call again."""
    # Check the scheduler's seams too, which a wait also needs. The first wait pays for importing their
    # targets.
    if misfits := seams.problems(FEATURE):
        raise WaitRefusedError(" ".join(misfits))
    match registration:
        case GateRegistration():
            wanted = _check_gate(registration)
        case CallbackRegistration():
            wanted = _check_callback(registration)
        case _:
            wanted = _check_pattern(registration)
    timeout = _check_timeout(registration.timeout)
    wait = in_transaction(
        lambda session: _register(task_instance_id, registration.token, wanted, timeout, session)
    )
    if wait.state is WaitState.REGISTERED and not wait.is_callback:
        commit_pairing(wait)
    return wait


@dataclass(frozen=True)
class _Wanted:
    webhook: str
    pattern: Pattern
    takes_early: bool = False
    gate: Gate | None = None
    callback_digest: str | None = None
    webhooks: tuple[Webhook, ...] = ()
    """The webhooks that the wait listens to. A callback has none, as its URL belongs to its task."""


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except (ValueError, WebhookError) as error:
        raise WaitRefusedError(str(error)) from None


def _check_timeout(timeout: float | None) -> timedelta:
    with _refusing():
        seconds = check_timeout(timeout) or check_timeout(get_settings().default_wait_timeout)
    if seconds is None:
        raise WaitRefusedError("it has no timeout. Pass timeout=, or set [webhooks] default_wait_timeout.")
    return timedelta(seconds=seconds)


def _check_pattern(registration: WaitRegistration) -> _Wanted:
    with _refusing():
        pattern = Pattern.from_json(registration.events, registration.match)
        try:
            webhook = load_webhook(registration.webhook)
        except NotListedError:
            raise WaitRefusedError(not_served(registration.webhook)) from None
    if causes := list(never_given(pattern, webhook)):
        raise WaitRefusedError(" ".join(causes))
    if pattern.paths and webhook.store_payload != "full":
        raise WaitRefusedError(payload_not_stored(pattern.paths[0], webhook))
    return _Wanted(registration.webhook, pattern, registration.takes_early, webhooks=(webhook,))


def _check_gate(registration: GateRegistration) -> _Wanted:
    load = functools.cache(load_webhook)
    with _refusing():
        gate = Gate.from_json(registration.gate)
        causes = gate_refusals(gate, load)
    if causes:
        raise WaitRefusedError(" ".join(causes))
    first = gate.of(Role.UNTIL)[0]
    webhooks = tuple(load(condition.webhook) for _, condition in gate.conditions)
    return _Wanted(first.webhook, first.pattern, gate=gate, webhooks=webhooks)


def _check_callback(registration: CallbackRegistration) -> _Wanted:
    if not public_url():
        raise WaitRefusedError(
            "the API server does not know at which address jobs reach it. Set [webhooks] public_url, "
            "such as https://hooks.example.com, or [api] base_url."
        )
    with _refusing():
        pattern = check_callback_match(Pattern.from_json(None, registration.match))
    return _Wanted(CALLBACKS, pattern, callback_digest=registration.callback_digest)


def _check_audiences(dag_id: str, webhooks: tuple[Webhook, ...], session: Session) -> None:
    """Refuse a wait that could only time out, or a gate whose ``fail_on`` could never be heard."""
    if not has_teams():
        return
    team = team_of(dag_id, session=session)
    for mistake in (mistake for webhook in webhooks for mistake in on_audience(webhook, team)):
        raise WaitRefusedError(f"the Dag {dag_id!r} is outside the audience. {mistake.message}")


def _register(
    task_instance_id: UUID, token: UUID, wanted: _Wanted, timeout: timedelta, session: Session
) -> Wait:
    ti = lock_task_instance(task_instance_id, session=session)
    this_wait = (_wait.task_instance_id == task_instance_id, _wait.token == token)
    if sent_before := read_waits(*this_wait, session=session):
        return sent_before[0]
    if ti is None or ti.state != TaskInstanceState.RUNNING:
        raise WaitRefusedError(NOT_RUNNING)
    _check_audiences(ti.dag_id, wanted.webhooks, session)
    if wanted.gate and waits_for_own_pipeline(wanted.gate, ti.dag_id, ti.run_id, session=session):
        raise WaitRefusedError(OWN_PIPELINE)

    task = describe_task(ti, session=session)
    holder = end_last_wait(task["task_digest"], session=session)
    now = timezone.utcnow()
    reach_back = timedelta(seconds=get_settings().early_delivery_ttl if wanted.takes_early else 0)
    values = {
        "token": token,
        "webhook": wanted.webhook,
        "state": WaitState.REGISTERED,
        "created_at": now,
        "takes_since": now - reach_back,
        "deadline": now + timeout,
        "recheck_at": None if wanted.callback_digest else now + RECHECK_AFTER,
        "callback_digest": wanted.callback_digest,
        "gate": wanted.gate and anchor_gate(wanted.gate, ti, session=session).to_json(),
    }
    session.execute(insert(inbound_wait), task | wanted.pattern.to_json() | values)
    (wait,) = read_waits(*this_wait, session=session)
    may_inherit = holder and wanted.takes_early and holder.webhook == wait.webhook
    inherited = holder and take_back(holder, wait if may_inherit else None, ti, session=session)
    if wanted.gate:
        is_over = catch_up(wait, is_first=True, session=session)
        announce_gates([wanted.gate], session=session)
    else:
        is_over = inherited or pair_early(wait, session=session)
    if is_over:
        return read_waits(*this_wait, session=session)[0]
    _file(wait, session)
    return wait


def _file(wait: Wait, session: Session) -> None:
    if wait.gate:
        file_gate(wait, wait.gate, session=session)
    elif not wait.is_callback:  # A call finds its wait by the digest of its token.
        entry = Entry(EntryKind.WAIT, wait.dag_id, target_id=wait.id)
        file_patterns([(entry, wait.webhook, wait.pattern)], session=session)


def undo_resume(ti: TaskInstance) -> None:
    """
    Keep a resumed wait's delivery for the next try, as Airflow drops the event of a try that died silently.

    The sender will not repeat the delivery, so the next try would wait in vain.
    """
    if not (session := object_session(ti)) or not (wait_id := (ti.next_kwargs or {}).get("wait_id")):
        return
    column = inbound_wait.c
    of_task = (column.dag_id == ti.dag_id, column.run_id == ti.run_id, column.task_id == ti.task_id)
    resumed = read_waits(column.id == wait_id, column.state == WaitState.RESUMED, *of_task, session=session)
    move(resumed, WaitState.ENDED, session=session)


def end_last_wait(task_digest: str, *, session: Session) -> Wait | None:
    """End a task's last wait. Return it, locked, if it holds a delivery that it never resumed with."""
    column = inbound_wait.c
    last_id = session.scalar(select(func.max(column.id)).where(column.task_digest == task_digest))
    for last in lock_waits([last_id], session=session) if last_id else ():
        if last.state in OPEN_STATES:
            move([last], WaitState.ENDED, session=session)
        if last.inbound_delivery_id and last.state is not WaitState.RESUMED and not last.gate:
            # If the wait's run was deleted, a new run with the same id must not inherit the delivery.
            return last if session.scalar(select(column.id).where(column.id == last.id, has_run)) else None
    return None


def take_back(holder: Wait, heir: Wait | None, ti: TaskInstance, *, session: Session) -> bool:
    """
    Remove the ended wait ``holder`` from its delivery's record. Return whether ``heir`` took the delivery.

    ``heir`` is the task's new wait. The delivery was this task's already, so the rules for early deliveries
    do not keep it from the new wait.
    """
    if not holder.inbound_delivery_id or not (
        found := lock_record(holder.inbound_delivery_id, session=session)
    ):
        return False
    record, about = found
    claims = [Claim(heir, judge(heir, about, heir.created_at, ti.state))] if heir else []
    gained = [claim.wait.to_entry() for claim in claims if claim.verdict.takes]
    others = [entry for entry in record.actions.waits if entry["wait_id"] != holder.id]
    actions, has_key = replace(record.actions, waits=others + gained), about.correlation_key is not None
    # If no later wait could take the delivery anyway, its record goes on listing the ended wait.
    if actions.outcome(has_key=has_key).can_go_to_later_wait:
        update_actions(record, actions, has_key=has_key, session=session)
        note(holder, inbound_delivery_id=None, session=session)
    settle_claims(claims, record.id, session=session)
    return bool(gained)

"""Explaining what a delivery did, or would do if it came now. Nothing here writes."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from sqlalchemy import select

from airflow_webhooks.core.cancels.matching import may_have_candidates
from airflow_webhooks.core.cancels.requests import Request, requests_for
from airflow_webhooks.core.db.tables import (
    RequestKind,
    RequestState,
    inbound_start_outcome,
    webhook_cancel_request,
    webhook_cancelled_run,
)
from airflow_webhooks.core.deliveries.alerts import tell_alerts_apart
from airflow_webhooks.core.deliveries.outcomes import IGNORED, Outcome
from airflow_webhooks.core.deliveries.records import (
    RECORD_COLUMNS,
    Record,
    is_copy_of,
    new_record,
    with_payload,
)
from airflow_webhooks.core.deliveries.subjects import recall
from airflow_webhooks.core.diagnostics.audience import with_outsiders
from airflow_webhooks.core.diagnostics.callbacks import explain_call
from airflow_webhooks.core.diagnostics.cancels import explain_request
from airflow_webhooks.core.diagnostics.children import (
    inheriting_children,
    predicted_children,
    recorded_children,
)
from airflow_webhooks.core.diagnostics.conditions import Requested, explain_conditions
from airflow_webhooks.core.diagnostics.declared import Declared
from airflow_webhooks.core.diagnostics.feed import ListedDelivery, get_deliveries
from airflow_webhooks.core.diagnostics.findings import MANY, ExplainContext, Finding, Reader, first_few
from airflow_webhooks.core.diagnostics.per_key import dropped_by
from airflow_webhooks.core.diagnostics.starts import DryRun, explain_missed_topics, explain_starts
from airflow_webhooks.core.diagnostics.statuses import explain_statuses
from airflow_webhooks.core.diagnostics.waits import predicted_waits, recorded_waits
from airflow_webhooks.core.dispatch import plan_delivery
from airflow_webhooks.core.waits.gates import plan_steps
from airflow_webhooks.core.waits.verdicts import WaitDecision
from airflow_webhooks.shared.keys import KeyNames
from airflow_webhooks.shared.naming import CALLBACKS

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.sources.description import Description

NEXT_ID = 2**63 - 1  # Comes after every record, as a new one would.


def explain_stored(
    inbound_delivery_id: int, *, dag_id: str | None = None, reader: Reader | None = None, session: Session
) -> list[Finding]:
    """Return what a delivery did and nearly did, to every Dag or to one. Without a record, nothing."""
    if not (found := get_deliveries([inbound_delivery_id], session=session)):
        return []
    (listed,) = found
    context = _stored_context(listed, Declared(listed.webhook, session), dag_id, reader, session)
    if listed.outcome is Outcome.MANUAL_CANCEL:
        who, key = (context.about.attributes[name] for name in ("person", "key"))
        message = f"No sender sent this. {who!r} cancelled the runs about {key!r} by hand."
        by_hand = Finding("cancel", True, "cancelled_by_hand", message)
        return [by_hand, *_recorded_cancels(context, by_hand=True), *recorded_children(context)]
    if listed.webhook == CALLBACKS:
        return explain_call(context, listed)
    if push := listed.actions.stands_for:
        message = (
            f"No sender sent this. The push record:{push} arrived before older pushes, and turned out to "
            "be the newest. This record has it act from that place, in the Dags that go by the order."
        )
        starts = [one for one in explain_starts(context) if one.dag_id in listed.actions.dags_started]
        return [Finding("start", False, "duplicate", message), *starts, *_recorded_cancels(context)]
    findings = [
        *explain_starts(context),
        *inheriting_children(context),
        *_duplicates(listed),
        *recorded_waits(context, _record_of(listed)),
        *_recorded_cancels(context),
        *recorded_children(context),
        *explain_statuses(context, listed.source_type),
    ]
    return with_outsiders(context, findings)


def near_misses(
    deliveries: Sequence[ListedDelivery], *, reader: Reader | None = None, session: Session
) -> dict[int, list[Finding]]:
    """Return, by record, the findings of ``explain_stored`` that look like typos, for a whole page."""
    declared = functools.cache(lambda webhook: Declared(webhook, session))
    found: dict[int, list[Finding]] = defaultdict(list)
    for listed in deliveries:
        if (
            listed.outcome is Outcome.MANUAL_CANCEL
            or listed.webhook == CALLBACKS
            or listed.actions.stands_for
        ):
            continue
        suspects = declared(listed.webhook).suspects(listed.description)
        entries = listed.actions.cancel_requests
        requested = dict.fromkeys((entry["dag_id"], tuple(entry.get("key", ()))) for entry in entries)
        for dag_id in sorted(one for one in suspects if not reader or reader.may(one))[:MANY]:
            context = _stored_context(listed, declared(listed.webhook), dag_id, reader, session)
            missed = [*explain_missed_topics(context), *explain_conditions(context, requested)]
            found[listed.id] += [finding for finding in missed if finding.near_miss]
    return found


def _record_of(listed: ListedDelivery) -> Record:
    return Record(listed.id, listed.received_at, listed.retain_until, listed.outcome, listed.actions)


def _stored_context(
    listed: ListedDelivery, declared: Declared, dag_id: str | None, reader: Reader | None, session: Session
) -> ExplainContext:
    about = with_payload(listed.description, listed.id, session=session)
    return ExplainContext(
        webhook=listed.webhook,
        about=replace(about, attribute_names=declared.attribute_names),
        position=_record_of(listed).position(listed.description),
        actions=listed.actions,
        dry=False,
        hearers=None if listed.outcome is Outcome.MANUAL_CANCEL else listed.hearers,
        declared=declared,
        only_dag=dag_id,
        session=session,
        reader=reader,
    )


def _duplicates(delivery: ListedDelivery) -> list[Finding]:
    if delivery.copies == 1 or not delivery.outcome.is_final:
        return []
    message = (
        f"It came {delivery.copies:,} times, replays included. Any copy after the one that acted was a "
        "duplicate, and did nothing."
    )
    return [Finding("start", False, "duplicate", message)]


def _recorded_cancels(context: ExplainContext, *, by_hand: bool = False) -> list[Finding]:
    column = webhook_cancel_request.c
    of_delivery = column.inbound_delivery_id == context.position.inbound_delivery_id
    query = select(webhook_cancel_request).where(of_delivery, column.kind != RequestKind.PARENT)
    made, replacing = defaultdict(list), []
    rows = sorted(context.session.execute(query), key=lambda row: row.id)
    for row in rows:
        request = Request.from_row(row)
        if request.kind is not RequestKind.REPLACED:
            made[row.dag_id, request.key.names].append((request, row.finished_at, row.error))
        elif context.asks_about(row.dag_id):
            replacing += explain_request(context, request, row.finished_at, row.error)

    def explain(dag_id: str, names: KeyNames) -> list[Finding]:
        if found := made.get((dag_id, names)):
            return [finding for one in found for finding in explain_request(context, *one)]
        message = "It made a cancel request, which was cleaned up or deleted with the Dag."
        return [Finding("cancel", False, "request_gone", message, dag_id)]

    targets = {which: found[0][0].targets for which, found in made.items()}
    drops = select(inbound_start_outcome.c.dag_id).filter_by(by_delivery=context.position.inbound_delivery_id)
    dag_ids = sorted(filter(context.asks_about, context.session.scalars(drops.distinct())))[:MANY]
    dropped = [finding for dag_id in dag_ids for finding in dropped_by(context, dag_id)]
    reached = select(column.dag_id).where(of_delivery, column.id == webhook_cancelled_run.c.request_id)
    first = {
        *context.session.scalars(reached),
        *(row.dag_id for row in rows if row.state != RequestState.APPLIED),
    }
    return [
        *replacing,
        *dropped,
        *_cancels(context, explain, None if by_hand else targets, "Dags that got a cancel request", first),
    ]


def _cancels(
    context: ExplainContext,
    explain: Callable[[str, KeyNames], list[Finding]],
    targets: Requested | None,
    what: str,
    first: Collection[str],
) -> list[Finding]:
    """
    Explain a delivery's requests, and then the conditions that made none.

    The Dags in ``first`` come first, so a long list does not cut them off. A cancel by hand has no
    ``targets``.
    """
    entries = [entry for entry in context.actions.cancel_requests if context.asks_about(entry["dag_id"])]
    requests = sorted({(entry["dag_id"], tuple(entry.get("key", ()))) for entry in entries})
    requests.sort(key=lambda which: which[0] not in first)
    findings = first_few(requests, lambda which: explain(*which), "cancel", what, limit=MANY, happened=True)
    if targets is None:
        return findings
    return [*findings, *explain_conditions(context, {which: targets.get(which) for which in requests})]


@dataclass(frozen=True)
class Prediction:
    outcome: Outcome | Literal["ignored"]
    findings: list[Finding]
    about: Description
    """The description as it would be recorded, which can depend on earlier deliveries."""


def explain_dry_run(delivery: Delivery, *, dag_id: str | None = None, session: Session) -> Prediction:
    if reason := delivery.description.ignored_because:
        return Prediction(IGNORED, [Finding("start", False, IGNORED, reason)], delivery.description)
    [delivery] = tell_alerts_apart([delivery], session=session)
    recalled = recall(delivery, is_copy_of(delivery), session=session)
    delivery = recalled.delivery
    earlier = _record_of_copy(delivery, session)
    if earlier and earlier.outcome.is_final:
        message = (
            "It repeats a delivery that has already acted, so it would do nothing. See what that one did "
            f"with `airflow webhooks explain record:{earlier.id}`. To act again, it needs another id and "
            "another body."
        )
        return Prediction(
            Outcome.DUPLICATE, [Finding("start", False, "duplicate", message)], delivery.description
        )
    record = earlier or new_record(delivery, NEXT_ID, session=session)
    plan = plan_delivery(recalled, record.actions, session=session)
    context = ExplainContext(
        webhook=delivery.webhook,
        about=delivery.description,
        position=record.position(delivery.description),
        actions=plan.actions,
        dry=True,
        declared=Declared(delivery.webhook, session),
        only_dag=dag_id,
        session=session,
        hearers=delivery.hearers,
    )
    requests = requests_for(
        plan.new_cancels, context.webhook, context.about, context.position, session=session
    )
    cancels = _predicted_cancels(context, requests)
    freed = Counter(str(finding.dag_id) for finding in cancels if finding.reason == "run_cancelled")
    waits = predicted_waits(context, plan.claims, delivery.received_at)
    gates = [claim.wait for claim in plan.claims if claim.verdict is WaitDecision.COUNTS]
    steps = plan_steps(gates, delivery.webhook, delivery.description, context.position, session=session)
    outcome = Outcome.RESUMED_WAIT if any(step.tally.end for step in steps) else plan.outcome
    starts = explain_starts(context, DryRun(record, plan.subscribers, requests, freed))
    statuses = explain_statuses(context, delivery.source_type)
    findings = with_outsiders(context, [*starts, *waits, *cancels, *statuses])
    return Prediction(outcome, findings, delivery.description)


def _record_of_copy(delivery: Delivery, session: Session) -> Record | None:
    same = is_copy_of(delivery)
    row: Any = None if same is None else session.execute(select(*RECORD_COLUMNS).where(same)).first()
    return Record.from_row(row) if row else None


def _predicted_cancels(context: ExplainContext, requests: list[Request]) -> list[Finding]:
    made = defaultdict(list)
    for request in requests:
        made[request.dag_id, request.key.names].append(request)

    def explain(dag_id: str, names: KeyNames) -> list[Finding]:
        if not (found := made.get((dag_id, names))):
            message = "An earlier copy of this delivery made its cancel request, and nothing happens twice."
            return [Finding("cancel", False, "duplicate", message, dag_id)]
        return [finding for request in found for finding in explain_request(context, request)]

    targets = {which: found[0].targets for which, found in made.items()}
    wanted = [(request.dag_id, request.key.digests) for request in requests]
    reaching = list(itertools.compress(requests, may_have_candidates(wanted, session=context.session)))
    first = {request.dag_id for request in reaching}
    children = predicted_children(context, reaching)
    return [*_cancels(context, explain, targets, "Dags that would get a request", first), *children]

"""What a delivery said to gates, and which gates the Dags have."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from airflow.models.dag import DagModel
from airflow.models.serialized_dag import SerializedDagModel
from sqlalchemy import ColumnElement, Text, cast, select

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import inbound_wait, inbound_wait_count
from airflow_webhooks.core.deliveries.index import look_up
from airflow_webhooks.core.diagnostics.findings import (
    MANY,
    ExplainContext,
    Finding,
    distance,
    first_few,
    with_refused_person,
)
from airflow_webhooks.core.waits.counting import AnchoredGate, Uncounted
from airflow_webhooks.core.waits.gates import is_in_time, read_counts
from airflow_webhooks.core.waits.rows import Wait, dags_with_waits, read_waits, task_states, waits_filed_under
from airflow_webhooks.core.waits.standing import Count, Lapse
from airflow_webhooks.core.waits.tallies import Part, Tally, describe_progress, tally
from airflow_webhooks.core.waits.verdicts import WaitDecision, judge_gate
from airflow_webhooks.shared.gates import SERIALIZED_KEY, Gate, Role, declared_in
from airflow_webhooks.shared.paths import is_path

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.matching import Miss

_wait, _count = inbound_wait.c, inbound_wait_count.c
_NEWEST = 500
"""How many gates are looked at besides those that counted the delivery, or are open and about its key."""
_NEAREST_FIRST = [Uncounted.TOO_OLD, Uncounted.NO_VALUE, Uncounted.MISMATCH, Uncounted.ANOTHER_KEY]
_ENDS = {
    Role.UNTIL: ("gate_opened", "It would open the gate.", "It opened the gate."),
    Role.FAIL_ON: ("gate_failed", "It would fail the gate, by fail_on.", "It failed the gate, by fail_on."),
    Role.SKIP_ON: ("gate_skipped", "It would skip the gate, by skip_on.", "It skipped the gate, by skip_on."),
}
_PARTS: dict[Part | Lapse, tuple[bool, str, str, str | None]] = {
    Part.DECIDES: (True, "gate_counted", "It would count toward the gate.", "It counted toward the gate."),
    Part.HOLDS: (True, "gate_held", "Its check is under way, so the gate waits for the result.", None),
    Part.WITHDRAWS: (
        True,
        "gate_withdrawn",
        "It meets no condition, and would take back what older deliveries said of the same thing.",
        "It meets no condition, and took back what older deliveries said of the same thing.",
    ),
    Part.UNLISTED: (
        False,
        "gate_value_unlisted",
        "It meets until, but for_each does not list its value.",
        None,
    ),
    Lapse.SUPERSEDED: (False, "gate_superseded", "A later attempt or a newer delivery decides.", None),
    Lapse.OTHER_COMMIT: (
        False,
        "gate_other_commit",
        "It approves another commit than the run's. To count it, give the gate keep_approvals=True.",
        None,
    ),
    Lapse.LABEL_REMOVED: (False, "gate_label_removed", "The label that it needs has been removed.", None),
    Lapse.NAMESAKE_OPEN: (
        False,
        "gate_awaits_namesake",
        "It meets until, but another check of the same name has not.",
        None,
    ),
}

_Said = tuple[bool, str, str]


def explain_gates(context: ExplainContext) -> list[Finding]:
    session, record_id = context.session, context.position.inbound_delivery_id
    gates = {wait: wait.gate for wait in _gates_around(context) if wait.gate}
    said = {
        wait: gate.count(context.webhook, context.about, context.position) for wait, gate in gates.items()
    }
    counts = read_counts([wait.id for wait in gates], session=session)
    states = task_states(list(gates), session=session)

    def takes(wait: Wait) -> bool:
        decision = judge_gate(wait, context.webhook, context.about, states.get(wait.task_instance_id))
        return decision is WaitDecision.COUNTS and is_in_time(wait, context.position)

    def counted(wait: Wait) -> list[Finding]:
        known = counts[wait.id]
        if (is_new := record_id not in known) and isinstance(new := said[wait], Count):
            known = known | {record_id: new}
        stand = tally(gates[wait].gate, known.values())
        is_last = is_new or wait.inbound_delivery_id == record_id
        return [
            _finding(wait, *_how_counted(context, wait, gates[wait].gate, known[record_id], stand, is_last))
        ]

    def passed_over(wait: Wait) -> list[Finding]:
        if isinstance(why := said[wait], Uncounted):
            finding = _finding(wait, False, *_why_not(context, wait, gates[wait], why))
            return [with_refused_person(finding, _nearest_misses(context, gates[wait]))]
        if takes(wait):
            crossed = "The delivery came just as the gate began. The scheduler counts it within a minute."
            return [_finding(wait, False, "pairing_due", crossed)]
        over = "The gate had ended, timed out or been stopped. It would count in a new try: clear the task."
        return [_finding(wait, False, "gate_over", over)]

    def how_far(wait: Wait) -> tuple[int, int]:
        why = said[wait]
        return _NEAREST_FIRST.index(why) if isinstance(why, Uncounted) else -1, -wait.id

    takers = {
        wait: None
        for wait in gates
        if record_id in counts[wait.id] or (context.dry and isinstance(said[wait], Count) and takes(wait))
    }
    others = sorted((wait for wait in gates if wait not in takers), key=how_far)
    return [
        *first_few(list(takers), counted, "wait", "Gates that count it", limit=MANY, happened=True),
        *first_few(others, passed_over, "wait", "Gates further off"),
    ]


def _gates_around(context: ExplainContext) -> list[Wait]:
    session = context.session
    scope: list[ColumnElement[bool]] = [_wait.gate.is_not(None)]
    if context.only_dag or context.reader:
        dag_ids = [context.only_dag] if context.only_dag else dags_with_waits(session=session)
        scope.append(_wait.dag_id.in_(list(filter(context.asks_about_tasks, dag_ids))))
    ids = select(_count.wait_id).where(_count.inbound_delivery_id == context.position.inbound_delivery_id)
    keys = look_up(context.webhook, context.about, connection=session.connection()).wait_keys
    newest = select(inbound_wait).where(*scope).order_by(_wait.id.desc()).limit(_NEWEST)
    found = {
        wait.id: wait
        for wait in (
            *read_waits(_wait.id.in_(ids), session=session),
            *waits_filed_under(keys, session=session),
            *map(Wait.from_row, execute_sorted(newest, _wait.id, session=session)),
        )
        if wait.gate and any(condition.webhook == context.webhook for _, condition, _ in wait.gate)
    }
    return [wait for wait in found.values() if context.asks_about_tasks(wait.dag_id)]


def _how_counted(
    context: ExplainContext, wait: Wait, gate: Gate, own: Count, stand: Tally, is_last: bool
) -> _Said:
    if stand.end and is_last:
        reason, would, did = _ENDS[stand.end]
        return True, reason, context.tense(would, did)
    is_hidden = bool(gate.for_each and is_path(gate.for_each.name) and not context.shows_payload(wait.dag_id))
    is_hidden |= not all(_may_read(context, condition.webhook) for _, condition in gate.conditions)
    progress = describe_progress(gate, stand, with_values=not is_hidden)
    if own.bearing.is_too_old and stand.parts[own.id] is not Part.HOLDS:
        return False, *_too_old(gate)
    happened, reason, words, past_words = _PARTS[stand.parts[own.id]]
    return happened, reason, f"{context.tense(words, past_words or words)} {progress}"


def _too_old(gate: Gate) -> tuple[str, str]:
    beyond = ", nor within the gate's lookback" if gate.lookback else ""
    return "gate_too_old", (
        f"The delivery is no newer than the run's own, or than its queueing{beyond}. "
        "To count it, give the gate a longer lookback."
    )


def _why_not(context: ExplainContext, wait: Wait, gate: AnchoredGate, why: Uncounted) -> tuple[str, str]:
    if why is Uncounted.TOO_OLD:
        return _too_old(gate.gate)
    if why is Uncounted.NO_VALUE and gate.gate.for_each:
        return "gate_no_value", f"It meets until, but has no {gate.gate.for_each.name} for for_each."
    if gate.about(context.webhook, context.about):
        nearest = context.describe_misses(_nearest_misses(context, gate), wait.dag_id)
        return "wait_differs", f"No condition of the gate matches. {nearest}"
    shown = context.shows_payload(wait.dag_id)
    anchors = [a for _, c, a in gate if c.webhook == context.webhook and _may_read(context, a.webhook)]
    if not (keys := {anchor.key.show(with_payload=shown): None for anchor in anchors}):
        return "gate_another_key", "The delivery is not about the gate's key."
    return "gate_another_key", f"The gate is about {' or '.join(keys)}, and the delivery is not."


def _nearest_misses(context: ExplainContext, gate: AnchoredGate) -> list[Miss]:
    misses = [
        context.misses(condition.pattern) for _, condition, _ in gate.about(context.webhook, context.about)
    ]
    return min(reversed(misses), key=distance, default=[])


def _may_read(context: ExplainContext, webhook: str | None) -> bool:
    """Tell whether the reader may see a webhook. A gate can hold deliveries to several, not only this one."""
    return not context.reader or webhook in (None, context.webhook) or webhook in context.reader.webhooks


def _finding(wait: Wait, happened: bool, reason: str, message: str) -> Finding:
    map_index = wait.map_index if wait.map_index >= 0 else None
    return Finding("wait", happened, reason, message, wait.dag_id, wait.run_id, wait.task_id, map_index)


def gates_in_use(*, session: Session) -> Iterator[tuple[str, str, Gate]]:
    """Yield each gate that a Dag's file gives, with the ids of its Dag and its task."""
    stored = SerializedDagModel.__table__.c
    may_have = stored.data_compressed.is_not(None) | cast(stored.data, Text).contains(SERIALIZED_KEY)
    is_present = stored.dag_id.in_(select(DagModel.dag_id).where(~DagModel.is_stale))
    for dag_id in sorted(session.scalars(select(stored.dag_id).where(is_present, may_have).distinct())):
        if (latest := SerializedDagModel.get(dag_id, session=session)) and latest.data:
            for task_id, gate in declared_in(latest.data["dag"]):
                yield dag_id, task_id, gate

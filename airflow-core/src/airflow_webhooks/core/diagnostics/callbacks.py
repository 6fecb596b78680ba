"""What a call to a callback's URL did."""

from __future__ import annotations

from airflow_webhooks.core.db.tables import WaitState, inbound_wait
from airflow_webhooks.core.diagnostics.feed import ListedDelivery
from airflow_webhooks.core.diagnostics.findings import ExplainContext, Finding
from airflow_webhooks.core.diagnostics.waits import finding_on, how_taken
from airflow_webhooks.core.waits.callbacks import WAIT_ID
from airflow_webhooks.core.waits.rows import Wait, read_waits
from airflow_webhooks.shared.matching import Gap, values_of


def explain_call(context: ExplainContext, record: ListedDelivery) -> list[Finding]:
    [wait_id] = values_of(context.about.attributes, WAIT_ID)
    wait = next(iter(read_waits(inbound_wait.c.id == int(wait_id), session=context.session)), None)
    if record.actions.waits:
        [entry] = record.actions.waits
        if context.asks_about_tasks(entry["dag_id"]):
            return [finding_on(entry, *how_taken(context, wait.state if wait else None))]
    elif wait and context.asks_about_tasks(wait.dag_id):
        return [finding_on(wait.to_entry(), False, "call_differs", _why_missed(context, record, wait))]
    nobody = f"{context.no('task of the Dag' if context.only_dag else 'task')} has the wait that was called."
    return [Finding("wait", False, "no_waits", nobody, context.only_dag)]


def _why_missed(context: ExplainContext, record: ListedDelivery, wait: Wait) -> str:
    which = "The call" if record.copies == 1 else f"Of {record.copies:,} calls, each"
    last = "" if record.copies == 1 else " The last is stored."
    misses = context.misses(wait.pattern)
    if record.payload_form != "full":
        why = "Its body is not stored whole."
    elif not misses or misses[0].gap is Gap.PAYLOAD_NOT_STORED:
        why = "Its body was empty."
    else:
        why = context.describe_misses(misses, wait.dag_id)
    goes_on = " The task goes on waiting." if wait.state is WaitState.REGISTERED else ""
    return f"{which} missed the wait's match.{last} {why}{goes_on}"

"""Questions that are answered inside a window, after it, at its edge, or never."""

import os
import uuid
from datetime import timedelta
from pprint import pformat
from unittest import mock

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator, HITLBranchOperator, HITLEntryOperator
from airflow.sdk import DAG, Param, WebhookMatch
from airflow.sdk.execution_time import hitl, task_runner

from webhooks_devel import marks

LONG = timedelta(minutes=15)
SHORT = timedelta(seconds=2)


def mark(context, what):
    return f"{context['ti'].dag_id} {context['ti'].task_id} {what}"


class Traced:
    """Leaves the id of each process that the task runs in, and the event that it goes on with."""

    def pre_execute(self, context):
        marks.leave(mark(context, "processes"), os.getpid())

    def execute_complete(self, context, event):
        if "responded_at" in event:
            at = event["responded_at"]
            marks.leave(mark(context, "event"), pformat(event | {"responded_at": (type(at), at.tzinfo)}))
        return super().execute_complete(context, event)


class Approval(Traced, ApprovalOperator): ...


class Branch(Traced, HITLBranchOperator): ...


class Entry(Traced, HITLEntryOperator): ...


def hold_before_parking(context):
    park = task_runner._await_input_task

    def held(*args):
        marks.hold(mark(context, "parking"))
        return park(*args)

    mock.patch.object(task_runner, "_await_input_task", held).start()


def read_another_tasks_response(_):
    """The API server refuses that."""
    target = "airflow_webhooks.sdk.poll_window.get_hitl_detail_content_detail"
    mock.patch(target, side_effect=lambda _: hitl.get_hitl_detail_content_detail(uuid.uuid4())).start()


for dag_id, window in {"answers_in_window": LONG, "answers_parked": None}.items():
    with DAG(dag_id, default_args={"subject": "Go on?", "response_poll_window": window}):
        Approval(task_id="approve") >> EmptyOperator(task_id="after_approve")
        Approval(task_id="reject") >> EmptyOperator(task_id="after_reject")
        Branch(task_id="branch", options=["a", "b"]) >> [EmptyOperator(task_id=name) for name in "ab"]
        Entry(task_id="entry", params={"replicas": Param(1, type="integer")})
        Approval(task_id="assigned", assigned_users={"id": "someone", "name": "Someone"})

with DAG("poll_window_ends", default_args={"subject": "Go on?", "response_poll_window": SHORT}):
    Approval(task_id="late", response_timeout=timedelta(hours=1))
    Approval(task_id="edge", pre_execute=hold_before_parking)
    Approval(task_id="defaults", response_poll_window=LONG, response_timeout=SHORT, defaults="Approve")
    Approval(task_id="no_defaults", response_poll_window=LONG, response_timeout=SHORT)
    Approval(task_id="failed_read", response_poll_window=LONG, pre_execute=read_another_tasks_response)
    Approval.partial(task_id="mapped").expand(response_poll_window=[LONG])

closed = WebhookMatch("github", match={"repository": "poll/window"}, correlation_key_conf="pr")

with DAG("poll_window_cancelled", cancel_on=[closed]):
    Approval(
        task_id="ask",
        subject="Go on?",
        response_poll_window=LONG,
        on_failure_callback=lambda context: marks.leave(mark(context, "failed")),
    )

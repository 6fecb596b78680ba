"""Large deliveries in a task with ``run_as_user``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.run_as_user import FEATURE, KEY
from airflow_webhooks.shared.seams import wrap


@wrap(
    "airflow.sdk.execution_time.task_runner:parse",
    feature=FEATURE,
    reason="Keeps a run's deliveries out of the environment variable that is passed to sudo.",
)
def parse(original: Callable[..., Any], what: Any, log: Any) -> Any:
    events = what.ti_context.dag_run.consumed_asset_events
    if not any(event.extra.get("from_webhook") or KEY in event.extra for event in events):
        return original(what, log)
    from airflow_webhooks.sdk.run_as_user import parse_across_sudo

    return parse_across_sudo(what, lambda: original(what, log))


@wrap(
    "airflow.sdk.execution_time.supervisor:ActivitySubprocess._handle_request",
    feature=FEATURE,
    reason="Keeps a run's deliveries while its task starts again under sudo.",
)
def request(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    if getattr(msg, "key", None) != KEY:
        original(self, msg, log, req_id)
        return
    from airflow_webhooks.sdk.run_as_user import answer

    self.send_msg(answer(self, msg), request_id=req_id)

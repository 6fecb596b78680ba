"""Webhook waits on every operator, in the supervisor and in ``dag.test()``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import extend, wrap
from airflow_webhooks.shared.waits import FEATURE, RESUME_METHOD

_SUPERVISOR = "airflow.sdk.execution_time.supervisor"
_MESSAGES = ("RegisterWebhookWait", "GetWebhookWaitEvent")


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        from airflow_webhooks.sdk.waits import registering

        return getattr(registering, name)(self, *args, **kwargs)

    return method


@extend("airflow.sdk.bases.operator:BaseOperator", feature=FEATURE, reason="Lets any operator wait.")
def operator_methods(operator_class: Any) -> None:
    operator_class.wait_for_webhook = _method("wait_for_webhook")
    operator_class.register_webhook_wait = _method("register_webhook_wait")
    setattr(operator_class, RESUME_METHOD, _method("resume"))


class _Decoder:
    """The supervisor's decoder of requests, which knows ours too."""

    def __init__(self, airflows: Any) -> None:
        self._airflows = airflows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._airflows, name)

    def validate_python(self, body: Any, **options: Any) -> Any:
        if not isinstance(body, dict) or body.get("type") not in _MESSAGES:
            return self._airflows.validate_python(body, **options)
        from airflow_webhooks.sdk.waits import messages

        return getattr(messages, body["type"]).model_validate(body)


@extend(f"{_SUPERVISOR}:ActivitySubprocess", feature=FEATURE, reason="Decodes a task's request to register.")
def decoder(supervisor_class: Any) -> None:
    supervisor_class.decoder = _Decoder(supervisor_class.decoder)


@wrap(
    f"{_SUPERVISOR}:ActivitySubprocess._handle_request",
    feature=FEATURE,
    reason="Registers a task's wait with the API server.",
)
def request(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    if getattr(msg, "type", None) not in _MESSAGES:
        original(self, msg, log, req_id)
        return
    from airflow_webhooks.sdk.waits.messages import answer

    self.send_msg(answer(self, msg), request_id=req_id)


@wrap(
    f"{_SUPERVISOR}:run_task_in_process",
    feature=FEATURE,
    reason="Keeps dag.test() from parking a task again that has already been resumed.",
)
def in_process(original: Callable[..., Any], ti: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(ti, task, *args, **kwargs)
    if getattr(result.msg, "next_method", None) == RESUME_METHOD:
        from airflow.sdk import TaskInstanceState

        # dag.test() writes this state over the server's, unless it is the one that it last wrote itself.
        result.ti.state = TaskInstanceState.QUEUED
    return result

"""Our arguments and methods on operators, mapped operators and ``@task``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, POLL_WINDOW, WAITS
from airflow_webhooks.shared.seams import extend, wrap
from airflow_webhooks.shared.waits import RESUME_METHOD


def _wait_method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        from airflow_webhooks.sdk.waits import registering

        return getattr(registering, name)(self, *args, **kwargs)

    return method


@extend(
    "airflow.sdk.bases.operator:BaseOperator",
    feature=(CANCEL_ON, WAITS, POLL_WINDOW),
    reason="Lets any operator wait and take cancel_on and cancel_state, and checks a mapped task's window.",
)
def base_operator(operator_class: Any) -> None:
    from airflow_webhooks.sdk.adding_arguments import add_cancel_arguments

    operator_class.wait_for_webhook = _wait_method("wait_for_webhook")
    operator_class.register_webhook_wait = _wait_method("register_webhook_wait")
    operator_class.register_webhook_callback = _wait_method("register_webhook_callback")
    setattr(operator_class, RESUME_METHOD, _wait_method("resume"))
    add_cancel_arguments(operator_class)


@extend(
    "airflow.sdk.definitions.mappedoperator:MappedOperator",
    feature=CANCEL_ON,
    reason="Shows a mapped operator's cancel_on and cancel_state, which it keeps in partial_kwargs.",
)
def mapped_attributes(mapped_class: Any) -> None:
    from airflow_webhooks.sdk.adding_arguments import add_mapped_cancel_arguments

    add_mapped_cancel_arguments(mapped_class)


@wrap(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial.expand",
    feature=CANCEL_ON,
    reason="Refuses to map our arguments.",
)
def operator_expand(original: Callable[..., Any], self: Any, **mapped: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_mapped_arguments

    refuse_mapped_arguments(self.operator_class, mapped)
    return original(self, **mapped)


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator.expand",
    feature=CANCEL_ON,
    reason="Refuses to map our arguments, which a function with **kwargs would swallow.",
)
def task_expand(original: Callable[..., Any], self: Any, **mapped: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import for_operator, refuse_mapped

    refuse_mapped(for_operator(self, mapped))
    return original(self, **mapped)


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator._expand",
    feature=CANCEL_ON,
    reason="Gives a mapped @task our arguments from default_args.",
)
def task_defaults(original: Callable[..., Any], self: Any, expand_input: Any, *, strict: bool) -> Any:
    from airflow_webhooks.sdk.cancel_on import inherit_in_mapped_task

    result = original(self, expand_input, strict=strict)
    inherit_in_mapped_task(self, result.operator)
    return result


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator.partial",
    feature=CANCEL_ON,
    reason="Hands our arguments to the operator, not to the function.",
)
def task_partial(original: Callable[..., Any], self: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import for_operator

    ours = {name: kwargs.pop(name) for name in for_operator(self, kwargs)}
    return original(self.override(**ours) if ours else self, **kwargs)


@wrap(
    "airflow.sdk.definitions.mappedoperator:MappedOperator._get_unmap_kwargs",
    feature=CANCEL_ON,
    reason="Fails a task that gets our arguments through expand_kwargs().",
)
def unmap(original: Callable[..., Any], self: Any, mapped_kwargs: Mapping[str, Any], *, strict: bool) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_as_unmapped

    refuse_as_unmapped(self, mapped_kwargs)
    return original(self, mapped_kwargs, strict=strict)


@extend(
    "airflow.providers.standard.operators.hitl:HITLOperator",
    feature=POLL_WINDOW,
    reason="Takes response_poll_window wherever the operator's arguments can be given.",
)
def hitl_operator(operator_class: Any) -> None:
    from airflow_webhooks.sdk.adding_arguments import add_poll_window_argument

    add_poll_window_argument(operator_class)

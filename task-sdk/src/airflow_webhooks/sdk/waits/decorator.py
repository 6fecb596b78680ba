"""``@task.webhook_wait``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_webhooks.sdk.waits.errors import WebhookWaitError
from airflow_webhooks.sdk.waits.gates import ARGUMENTS
from airflow_webhooks.sdk.waits.operator import WaitForWebhookOperator

if TYPE_CHECKING:
    from airflow.sdk import Context
    from airflow.sdk.bases.decorator import TaskDecorator


class DecoratedWaitOperator(DecoratedOperator, WaitForWebhookOperator):
    custom_operator_name = "@task.webhook_wait"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, "match", "for_each", "about")

    def _check_gate(self, **others: object) -> None:
        if self.until is not None or any(value is not None for value in others.values()):
            super()._check_gate(**others)

    def execute(self, context: Context) -> Any:
        match = self.python_callable(*self.op_args, **self.determine_kwargs({**context, **self.op_kwargs}))
        if self.webhook is None:
            self._take_gate_arguments(match)
            self._wait(self.match)
        # A function that forgets to return must not make the task take any delivery at all.
        if not isinstance(match, Mapping):
            raise WebhookWaitError(
                f"The wait was refused: the function returned {match!r}. "
                "Return the match, a dict such as {'action': 'closed'}."
            )
        self._wait({**(self.match or {}), **match})

    def _take_gate_arguments(self, given: object) -> None:
        if given is None and self.until is not None:
            return
        if not isinstance(given, Mapping) or not given.keys() <= set(ARGUMENTS):
            raise WebhookWaitError(
                f"The wait was refused: the function returned {given!r}. For a gate, return a dict with "
                f"any of {', '.join(ARGUMENTS)}. To return a match, give the decorator a webhook."
            )
        self._given = [*self._given, *given]
        for name, value in given.items():
            setattr(self, name, value)


def webhook_wait_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """Make a ``WaitForWebhookOperator`` of a function that returns its ``match``, or a gate's arguments."""
    # The function's return annotation describes the match, not the task's output.
    kwargs.setdefault("multiple_outputs", False)
    return task_decorator_factory(python_callable, decorated_operator_class=DecoratedWaitOperator, **kwargs)

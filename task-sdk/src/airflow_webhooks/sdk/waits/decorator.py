"""``@task.webhook_wait``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_webhooks.sdk.waits.errors import WebhookWaitError
from airflow_webhooks.sdk.waits.operator import WaitForWebhookOperator

if TYPE_CHECKING:
    from airflow.sdk import Context
    from airflow.sdk.bases.decorator import TaskDecorator


class DecoratedWaitOperator(DecoratedOperator, WaitForWebhookOperator):
    custom_operator_name = "@task.webhook_wait"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, "match")

    def execute(self, context: Context) -> Any:
        match = self.python_callable(*self.op_args, **self.determine_kwargs({**context, **self.op_kwargs}))
        # A forgotten return must not come to mean any delivery at all.
        if not isinstance(match, Mapping):
            raise WebhookWaitError(
                f"The wait was refused: the function returned {match!r}. "
                "Return the match, a dict such as {'action': 'closed'}."
            )
        self._wait({**(self.match or {}), **match})


def webhook_wait_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """Make a ``WaitForWebhookOperator`` of a function that returns its ``match``. Takes its arguments."""
    # The function's return annotation describes the match, not the task's output.
    kwargs.setdefault("multiple_outputs", False)
    return task_decorator_factory(python_callable, decorated_operator_class=DecoratedWaitOperator, **kwargs)

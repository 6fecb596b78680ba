"""``@task.webhook_callback``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_webhooks.sdk.stopping.on_cancel import uninterrupted
from airflow_webhooks.sdk.waits.operator import WaitingOperator
from airflow_webhooks.sdk.waits.registering import register_webhook_callback

if TYPE_CHECKING:
    from airflow.sdk import Context
    from airflow.sdk.bases.decorator import TaskDecorator

URL = "callback_url"


class DecoratedCallbackOperator(DecoratedOperator, WaitingOperator):
    """The function starts an outside job. The task returns the job's call, plus that result as ``job``."""

    custom_operator_name = "@task.webhook_callback"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, "match")
    is_callback = True

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_kwargs: Mapping[str, Any] | None = None,
        on_cancel: Callable[[Any], object] | None = None,
        **kwargs: Any,
    ) -> None:
        if URL not in inspect.signature(python_callable).parameters or URL in (op_kwargs or {}):
            raise TypeError(
                f"A @task.webhook_callback function needs the parameter {URL}, which the task fills in. "
                "Leave it out where you call the function."
            )
        _check_on_cancel(on_cancel)
        # Airflow checks now that each of the function's parameters has an argument.
        super().__init__(python_callable=python_callable, op_kwargs={**(op_kwargs or {}), URL: ""}, **kwargs)
        self.op_kwargs = op_kwargs or {}
        self.on_cancel = on_cancel
        self._has_stopped_job = False

    def execute(self, context: Context) -> Any:
        self._check_rendered_match()
        wait = register_webhook_callback(self, match=self.match, timeout=self.timeout)
        arguments = self.determine_kwargs({**context, **self.op_kwargs, URL: wait.url})
        job = self.python_callable(*self.op_args, **arguments)
        with uninterrupted():
            try:
                wait.park(
                    method_name="finish", kwargs={"job": job}, on_cancel="stop" if self.on_cancel else None
                )
            except Exception:  # Such as for a result that cannot be stored.
                self.stop(job)
                raise

    def finish(self, context: Context, event: dict[str, Any], job: Any) -> Any:
        if "error" in event:
            with uninterrupted():  # The API server has given ``on_cancel`` up to this process.
                self.stop(job)
        return self.execute_complete(context, event) | {"job": job}

    def stop(self, job: Any) -> None:
        # ``park`` can fail after it has stopped the job itself.
        if self.on_cancel and not self._has_stopped_job:
            self._has_stopped_job = True
            self.on_cancel(job)


def _check_on_cancel(on_cancel: Any) -> None:
    try:
        if on_cancel is not None:
            inspect.signature(on_cancel).bind(None)
    except TypeError:
        raise TypeError(
            f"on_cancel must be a function that takes what the task's function returns, not {on_cancel!r}."
        ) from None


def webhook_callback_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """Make a task of a function that gives ``callback_url`` to a job. The task waits for the job's call."""
    # The function's return annotation describes the job, not the task's output.
    kwargs.setdefault("multiple_outputs", False)
    return task_decorator_factory(
        python_callable, decorated_operator_class=DecoratedCallbackOperator, **kwargs
    )

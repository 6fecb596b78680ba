"""
Airflow's own ``DAG``, ``dag`` and ``BaseOperator``, as type checkers should see them with our seams attached.

Python's types cannot add a keyword to an existing signature. So only our arguments and ``schedule`` are
spelled out, and Airflow's other arguments pass unchecked. That also keeps these types true on 3.3 and 3.4.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if not TYPE_CHECKING:
    from airflow.sdk import DAG, BaseOperator, dag
else:
    from collections.abc import Callable, Collection
    from typing import Any, Literal, overload

    import airflow.sdk
    from airflow.sdk.definitions.dag import ScheduleArg

    from airflow_webhooks.sdk.conditions import WebhookMatch
    from airflow_webhooks.sdk.waits import registering
    from airflow_webhooks.shared.commit_status import CommitStatus
    from airflow_webhooks.shared.per_key import PerKey

    CancelOn = WebhookMatch | Collection[WebhookMatch] | None

    class DAG(airflow.sdk.DAG):
        cancel_on: CancelOn
        webhook_runs: PerKey | None
        webhook_status: CommitStatus | None

        def __init__(
            self,
            dag_id: str,
            *,
            schedule: ScheduleArg = None,
            cancel_on: CancelOn = None,
            webhook_runs: PerKey | None = None,
            webhook_status: CommitStatus | None = None,
            **kwargs: Any,
        ) -> None: ...

    @overload
    def dag(
        dag_id: str = "",
        *,
        schedule: ScheduleArg = None,
        cancel_on: CancelOn = None,
        webhook_runs: PerKey | None = None,
        webhook_status: CommitStatus | None = None,
        **kwargs: Any,
    ) -> Callable[[Callable[..., Any]], Callable[..., DAG]]: ...
    @overload
    def dag(function: Callable[..., Any], /) -> Callable[..., DAG]: ...
    def dag(*args: Any, **kwargs: Any) -> Any: ...

    class BaseOperator(airflow.sdk.BaseOperator):
        cancel_on: CancelOn
        cancel_state: Literal["failed", "skipped"] | None

        register_webhook_callback = registering.register_webhook_callback
        register_webhook_wait = registering.register_webhook_wait
        wait_for_webhook = registering.wait_for_webhook


__all__ = ["DAG", "BaseOperator", "dag"]

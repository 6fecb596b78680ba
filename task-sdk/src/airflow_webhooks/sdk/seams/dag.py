"""Seams that a Dag file passes through: importing our names, our arguments on a Dag, and serializing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, TOPICS
from airflow_webhooks.shared.seams import extend, wrap, wrapped


@wrap(
    "airflow.sdk:__getattr__",
    feature="importing from airflow.sdk",
    reason="Gives airflow.sdk our public names, on first use.",
    stays_on=True,  # Importing one of our names then fails with an error that names the off switch.
)
def lazy_names(original: Callable[[str], Any], name: str) -> Any:
    from airflow_webhooks import sdk

    return getattr(sdk, name) if name in sdk.__all__ and "webhook" in name.lower() else original(name)


@extend(
    "airflow.sdk.definitions.dag:DAG",
    feature=CANCEL_ON,
    reason="Takes a Dag's cancel_on, webhook_runs and webhook_status.",
)
def dag(dag_class: Any) -> None:
    dag_class.__init__ = wrapped(dag_class.__init__, _init)
    dag_class.cancel_on = ()
    dag_class.webhook_runs = dag_class.webhook_status = None


def _init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("cancel_state", None) is not None:
        raise TypeError(
            "A Dag takes no cancel_state: its cancel_on always fails the run. Set cancel_state on a task, "
            "or in default_args."
        )
    cancel_on = kwargs.pop("cancel_on", None)
    webhook_runs = kwargs.pop("webhook_runs", None)
    webhook_status = kwargs.pop("webhook_status", None)
    original(self, *args, **kwargs)
    # Airflow sets ``fileloc`` to its caller's file, which is now this module. The Dag's file is two frames
    # up, past the seam's wrapper.
    if self.fileloc == _init.__code__.co_filename:
        self.fileloc = sys._getframe(2).f_code.co_filename
    if cancel_on is not None:
        from airflow_webhooks.sdk.cancel_on import as_conditions

        self.cancel_on = as_conditions(cancel_on, f"Dag {self.dag_id!r}")
    if webhook_runs is not None:
        from airflow_webhooks.sdk.webhook_runs import as_per_key

        self.webhook_runs = as_per_key(webhook_runs, self.dag_id)
    if webhook_status is not None:
        from airflow_webhooks.shared.commit_status import as_commit_status

        self.webhook_status = as_commit_status(webhook_status, self.dag_id)


@wrap(
    "airflow.serialization.serialized_objects:DagSerialization.to_dict",
    feature=(CANCEL_ON, TOPICS),
    reason="Adds conditions, filters and gates to the serialized Dag, after Airflow has checked it.",
)
def serialize(original: Callable[..., dict[str, Any]], cls: type, var: Any) -> dict[str, Any]:
    from airflow_webhooks.sdk.parsing import add_to_serialized

    data = original(cls, var)
    add_to_serialized(var, data["dag"])
    return data

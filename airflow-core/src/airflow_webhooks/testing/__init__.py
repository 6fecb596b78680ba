"""
Testing Dags without a server or a secret. Experimental.

Each call plays its deliveries through the code that the endpoint and the scheduler run, in an empty database.
"""

import airflow  # noqa: F401  Declares the seams.

from airflow_webhooks.testing.deliveries import (
    SampleCall,
    SampleDelivery,
    make_call,
    make_deliveries,
    make_delivery,
)
from airflow_webhooks.testing.runs import RunResult, run_dag
from airflow_webhooks.testing.statuses import ShownStatus, would_show
from airflow_webhooks.testing.verdicts import CancelVerdict, Verdict, would_cancel, would_start

__all__ = [
    "CancelVerdict",
    "RunResult",
    "SampleCall",
    "SampleDelivery",
    "ShownStatus",
    "Verdict",
    "make_call",
    "make_deliveries",
    "make_delivery",
    "run_dag",
    "would_cancel",
    "would_show",
    "would_start",
]

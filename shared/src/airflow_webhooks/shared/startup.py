"""
Declares every seam, and holds our cluster policy. Airflow imports this as an ``airflow.policy`` entry point.

That is the one extension point that loads in every process before any Dag or task; plugins load too late.
"""

from __future__ import annotations

import importlib
import pkgutil

for _package in ("airflow_webhooks.sdk.seams", "airflow_webhooks.core.seams"):
    for _module in pkgutil.iter_modules(importlib.import_module(_package).__path__):
        importlib.import_module(f"{_package}.{_module.name}")

dag_policy = importlib.import_module("airflow_webhooks.sdk.policy").dag_policy

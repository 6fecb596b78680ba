"""
Declares every seam. Airflow imports this as an ``airflow.policy`` entry point.

That is the one extension point that loads in every process before any Dag or task; plugins load too late.
"""

from __future__ import annotations

import importlib
import os

for _package in ("airflow_webhooks.sdk.seams", "airflow_webhooks.core.seams"):
    for _file in sorted(os.listdir(importlib.import_module(_package).__path__[0])):
        if _file.endswith(".py") and not _file.startswith("_"):
            importlib.import_module(f"{_package}.{_file.removesuffix('.py')}")

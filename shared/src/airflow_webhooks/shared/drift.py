"""Noticing that the Airflow code behind a seam has changed, even though the seam still attaches."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import sys
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from airflow_webhooks.shared import seams
from airflow_webhooks.shared.digests import digest

RECORD = Path(__file__).with_name("seam_digests.json")


def recorded() -> dict[str, dict[str, str]]:
    """Return the digests of the tested Airflow releases, by release and target."""
    return json.loads(RECORD.read_text())


def installed() -> dict[str, str]:
    """Digest the source of each target that is a function or a class. Imports them all."""
    digests: dict[str, str] = {}
    for seam in seams.declared():
        path = seam.target.partition(":")[2].split(".")
        target: Any = functools.reduce(getattr, path, importlib.import_module(seam.module))
        if isinstance(inspect.unwrap(target), FunctionType | MethodType | type):
            digests[seam.target] = digest(inspect.getsource(target))  # It looks through our wrapper.
    return digests


def why_untested() -> str | None:
    release, tested = sys.modules["airflow"].__version__, recorded()
    if release in tested:
        return None
    return (
        f"This airflow-webhooks was tested on Airflow {' and '.join(tested)}, not on {release}. What it "
        "patches may have changed. Try a start, a wait and a cancel, or install versions that go together."
    )

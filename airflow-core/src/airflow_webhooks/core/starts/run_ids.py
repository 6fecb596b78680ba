"""A run's id, which says what the run is about, since Airflow's lists show and search little else."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from datetime import datetime
from typing import TYPE_CHECKING

from airflow.configuration import conf
from airflow.models.dagrun import DagRun
from airflow.utils.types import DagRunType

if TYPE_CHECKING:
    from airflow_webhooks.core.runs.about import DeliveryKeys

LABEL_LENGTH = 24  # The list of runs shows two lines of about this many characters, and the type takes one.

_OWNER = re.compile(r"^[^#@!:]*/(?=[^#@!:/]+[#@!:])")
_WHOLE_HASH = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28}(?:[0-9a-f]{24})?\b")
_WORD = re.compile(r"\w+(?:\.\w+)*", re.ASCII)  # Airflow refuses two dots in a row.


def label_of(key: str) -> str:
    """Return a key's short form, such as ``web-41``. It keeps the end, where keys differ. It can be empty."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", key) if not unicodedata.combining(c))
    words = _WORD.findall(_WHOLE_HASH.sub(r"\1", _OWNER.sub("", plain)))
    label = "-".join(words)
    if len(label) <= LABEL_LENGTH:
        return label
    whole_words = label[-LABEL_LENGTH - 1 :].partition("-")[2]
    return whole_words if len(whole_words) >= LABEL_LENGTH // 2 else label[-LABEL_LENGTH:].lstrip(".-")


def _label_of_run(deliveries: Collection[DeliveryKeys]) -> str:
    mains = [delivery.main() for delivery in deliveries]
    if len({main and main.key.digest for main in mains}) != 1:
        return ""
    # ``text`` leaves out what was read from the payload, which not everybody who sees the run may see.
    if mains[0] and mains[0].is_of_topic and (label := label_of(mains[0].key.text)):
        return label
    keys = {delivery.correlation.key.text if delivery.correlation else "" for delivery in deliveries}
    return label_of(keys.pop()) if len(keys) == 1 else ""


def new_run_id(deliveries: Collection[DeliveryKeys], run_after: datetime) -> str:
    """Put the label in the id that Airflow would give, whose time and random end keep it unique."""
    label = _label_of_run(deliveries)
    airflows = DagRun.generate_run_id(run_type=DagRunType.ASSET_TRIGGERED, run_after=run_after)
    labelled = airflows.replace("__", f"__{label}:", 1)
    is_allowed = re.match(conf.get("scheduler", "allowed_run_id_pattern").strip(), labelled)
    return labelled if label and is_allowed else airflows

"""A run's id, which says what the run is about, since Airflow's lists show and search little else."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Collection
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.configuration import conf
from airflow.models.dagrun import DagRun
from airflow.utils.types import DagRunType
from sqlalchemy import bindparam, select

from airflow_webhooks.core.db.statements import is_among
from airflow_webhooks.core.db.tables import inbound_event, inbound_event_key
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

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


@functools.cache
def _keys_of_events(dialect: str) -> Any:
    event, own = inbound_event.c, inbound_event_key.c
    of_topic = (
        (own.asset_event_id == event.asset_event_id) & (own.dag_id == bindparam("dag")) & own.is_of_topic
    )
    return (
        select(event.correlation_key, own.names_digest, own.custom_key, own.key_digest)
        .outerjoin_from(inbound_event, inbound_event_key, of_topic)
        .where(is_among(event.asset_event_id, "events", dialect))
    )


def _label_of_events(dag_id: str, event_ids: Collection[int], session: Session) -> str:
    query = _keys_of_events(session.get_bind().dialect.name)
    rows = session.connection().execute(query, {"dag": dag_id, "events": list(event_ids)}).all()
    if len({row.key_digest if row.names_digest else row.correlation_key for row in rows}) != 1:
        return ""
    # ``text`` leaves out what was read from the payload, which not everybody who sees the run may see.
    if rows[0].custom_key and (label := label_of(Key.from_json(rows[0].custom_key).text)):
        return label
    keys = {row.correlation_key for row in rows}
    return label_of(keys.pop() or "") if len(keys) == 1 else ""


def new_run_id(dag_id: str, event_ids: Collection[int], run_after: datetime, *, session: Session) -> str:
    """Put the label in the id that Airflow would give, whose time and random end keep it unique."""
    label = _label_of_events(dag_id, event_ids, session)
    airflows = DagRun.generate_run_id(run_type=DagRunType.ASSET_TRIGGERED, run_after=run_after)
    labelled = airflows.replace("__", f"__{label}:", 1)
    is_allowed = re.match(conf.get("scheduler", "allowed_run_id_pattern").strip(), labelled)
    return labelled if label and is_allowed else airflows

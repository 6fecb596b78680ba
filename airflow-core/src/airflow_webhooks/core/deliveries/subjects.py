"""
Reading a delivery in the light of earlier ones about the same subject. Nothing here writes.

Two cases need this. A check names its pull request only while the pull request is open, so an earlier
delivery may have the better key. And Gitea lists all labels when one is added, so only an earlier delivery
shows which label is new. The result is recorded as the delivery's description, so a repeat is read as its
first copy was.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_webhooks.core.deliveries.comments import with_pull_request
from airflow_webhooks.core.deliveries.records import Record, read_records, read_records_of_subject
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes
from airflow_webhooks.shared.matching import values_of

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.shared.keys import Key

REMEMBERED = 20
"""How many of a subject's last deliveries are read."""

_GO_WITH_KEY = ("number", "base_branch", "fork")

_History = list[tuple[Record, Description]]


@dataclass(frozen=True)
class Recalled:
    delivery: Delivery
    started_under: dict[str, set[Key]] = field(default_factory=dict)
    """By Dag id, the keys of the runs that the subject has started."""

    def former_keys(self, dag_id: str) -> list[Key]:
        """
        Return the other keys under which the subject has started runs of this Dag.

        A check can gain a pull request, and so a new key, after it has started a run. It must still be able
        to cancel that run.
        """
        own = self.delivery.description.correlation_key
        former = {
            key.digest: key for key in self.started_under.get(dag_id, ()) if own and not own.is_same(key)
        }
        return [former[name] for name in sorted(former)]


def recall(delivery: Delivery, is_earlier: ColumnElement[bool] | None, *, session: Session) -> Recalled:
    """Read a delivery with its subject's history. ``is_earlier`` selects the record that it may repeat."""
    about = delivery.description
    if not about.subject or not about.correlation_key:
        return Recalled(with_pull_request(delivery, session=session))
    subject, history = about.subject, read_records_of_subject(delivery, REMEMBERED, session=session)
    if is_earlier is not None and (copies := list(read_records(is_earlier, session=session))):
        [(_, first)] = copies
        about = replace(
            about,
            correlation_key=first.correlation_key,
            attributes=first.attributes,
            partial_attributes=first.partial_attributes,
            kinds=first.kinds,
        )
    elif subject.lists_labels:
        about = _with_new_labels(about, [earlier for _, earlier in history])
    elif history and (subject.key_is_fallback or _was_overtaken_by_cancel(about, history)):
        about = _with_key_of(about, history[-1][1])
    started_under: dict[str, set[Key]] = {}
    for record, earlier in () if subject.lists_labels else history:
        for dag_id in record.actions.dags_started:
            started_under.setdefault(dag_id, set()).update(filter(None, [earlier.correlation_key]))
    return Recalled(replace(delivery, description=about), started_under)


def _was_overtaken_by_cancel(about: Description, history: _History) -> bool:
    """
    Tell whether a newer delivery has already requested a cancel. If so, this one must take the same key.
    """
    record, last = history[-1]
    return bool(record.actions.cancel_requests) and _is_newer(last, about)


def _is_newer(one: Description, other: Description) -> bool:
    return bool(one.occurred_at and other.occurred_at and one.occurred_at > other.occurred_at)


def _with_key_of(about: Description, earlier: Description) -> Description:
    kept = {name: value for name, value in earlier.attributes.items() if name in _GO_WITH_KEY}
    key = earlier.correlation_key or about.correlation_key
    return replace(about, correlation_key=key, attributes={**kept, **about.attributes})


def _with_new_labels(about: Description, history: list[Description]) -> Description:
    if all(earlier.occurred_at for earlier in history):
        history = sorted(history, key=lambda earlier: earlier.occurred_at or 0)
    before = [earlier for earlier in history if not _is_newer(earlier, about)]
    # A newer delivery that arrived before this one has already offered its labels as added.
    after = [earlier for earlier in history if _is_newer(earlier, about)]
    known = {label for other in before[-1:] + after[:1] for label in values_of(other.attributes, "labels")}
    added = [label for label in values_of(about.attributes, "label") if label not in known]
    others = {name: value for name, value in about.attributes.items() if name != "label"}
    kinds = tuple(kind for kind in about.kinds if known.isdisjoint(kind[2:]))
    return replace(about, attributes=others | attributes(label=added), kinds=kinds)

"""What the Dags declare about one webhook today, and which names in a delivery look like typos of theirs."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote

from airflow.models.asset import AssetModel
from sqlalchemy import select

from airflow_webhooks.core.cancels.conditions import condition_of, still_applies
from airflow_webhooks.core.connections.validation import readable_webhook
from airflow_webhooks.core.db.tables import dag_cancel_condition, dag_topic
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.subscribers import subscriptions

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch
    from airflow_webhooks.shared.matching import Pattern
    from airflow_webhooks.shared.topics import TopicFilter

VALUES_COMPARED = 10
"""How many values are checked for typos, of an attribute that has many, such as ``files``."""

_LONGEST_NAME = 100
_IN_TOPIC = ""


@dataclass(frozen=True)
class Use:
    """One condition in one Dag."""

    dag_id: str
    condition: SerializedWebhookMatch
    task_ids: list[str]
    """With ``WHOLE_DAG`` first, if the Dag itself has it."""


def conditions_in_use(webhook: str | None = None, *, session: Session) -> list[Use]:
    query = select(dag_cancel_condition).where(still_applies)
    if webhook:
        query = query.where(dag_cancel_condition.c.webhook == webhook)
    conditions, task_ids = {}, defaultdict(list)
    for row in session.execute(query):
        task_ids[row.dag_id, row.digest].append(row.task_id)
        if row.digest not in conditions:
            conditions[row.digest] = condition_of(row)
    return [
        Use(dag_id, conditions[digest], sorted(ids)) for (dag_id, digest), ids in sorted(task_ids.items())
    ]


class Declared:
    """Reads each kind of declaration once, so that a page of deliveries can share it."""

    def __init__(self, webhook: str, session: Session) -> None:
        self._webhook, self._session = webhook, session
        self._suspects: dict[tuple[str, str], set[str]] = {}

    @cached_property
    def topics(self) -> dict[str, list[str]]:
        """
        The topics with their Dags.

        Other webhooks' topics are included, as a webhook's name can be misspelled.
        """
        return subscriptions([self._webhook], session=self._session)

    @cached_property
    def filters(self) -> dict[tuple[str, str], list[TopicFilter]]:
        """By Dag and topic."""
        own = select(AssetModel.id).where(AssetModel.name.startswith(f"{self._webhook}/", autoescape=True))
        return read_filters(dag_topic.c.asset_id.in_(own), session=self._session)

    @cached_property
    def conditions(self) -> list[Use]:
        return conditions_in_use(self._webhook, session=self._session)

    @cached_property
    def attribute_names(self) -> frozenset[str] | None:
        """All that the webhook's source can give, if its connection can be read."""
        webhook = readable_webhook(self._webhook)
        return webhook.attribute_names if webhook else None

    def is_used(self, name: str) -> bool:
        """Tell whether some Dag has the name in a topic, a filter or a condition. Then it is no typo."""
        return name in self._used or self._used.issuperset(name.split("/"))

    def suspects(self, about: Description) -> set[str]:
        """
        Return the Dags that may miss a delivery by a typo.

        Finding them is quicker than judging every Dag.
        """
        segments = {segment for topic in about.topics(self._webhook) for segment in topic.split("/")}
        found = {(_IN_TOPIC, unquote(segment)) for segment in segments}
        for attribute in self._dags_by_name.keys() - {_IN_TOPIC}:
            found.update(
                (attribute, value) for value in list(about.facts[attribute].values)[:VALUES_COMPARED]
            )
        for place, name in found - self._suspects.keys():
            others = {} if self.is_used(name) else self._dags_by_name.get(place, {})
            plain = roughly(name)
            alike = (other for other in others if looks_misspelled(name, other) or roughly(other) == plain)
            self._suspects[place, name] = {dag_id for other in alike for dag_id in others[other]}
        return {dag_id for which in found for dag_id in self._suspects[which]}

    @cached_property
    def _dags_by_name(self) -> dict[str, dict[str, set[str]]]:
        """By attribute, or ``_IN_TOPIC``, and then by the name that the Dags want there."""
        found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for topic, dag_ids in self.topics.items():
            for segment in topic.split("/"):
                found[_IN_TOPIC][unquote(segment)].update(dag_ids)
        for dag_id, pattern in self._patterns():
            for attribute, names in [("event", pattern.events or ()), *pattern.plain_values.items()]:
                for name in names:
                    found[attribute][name].add(dag_id)
        return found

    def _patterns(self) -> Iterator[tuple[str, Pattern]]:
        yield from ((dag_id, way.pattern) for (dag_id, _), ways in self.filters.items() for way in ways)
        yield from ((use.dag_id, use.condition.pattern) for use in self.conditions)

    @cached_property
    def _used(self) -> set[str]:
        names = {name for of_place in self._dags_by_name.values() for name in of_place}
        return names | {part for name in names for part in name.split("/")}


def roughly(name: str) -> str:
    """Drop letter case, accents and whatever else is outside ASCII."""
    plain = name if name.isascii() else unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return plain.lower().strip()


def looks_misspelled(one: str, other: str) -> bool:
    """Tell whether two names differ in letter case alone, or in a letter or two."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    if short == long or not 3 < len(short) <= len(long) <= min(len(short) + 2, _LONGEST_NAME):
        return short == long
    if len(set(short) ^ set(long)) > 4 or _differ_on_purpose(short, long):
        return False
    same = sum(block.size for block in difflib.SequenceMatcher(None, short, long).get_matching_blocks())
    return len(long) - same <= (1 if len(long) < 8 else 2)


def _differ_on_purpose(short: str, long: str) -> bool:
    """Such as labeled and unlabeled, opened and reopened, v1.2 and v1.3, or deploy-eu and deploy-us."""
    if long in (f"un{short}", f"re{short}") or re.findall(r"\d", short) != re.findall(r"\d", long):
        return True
    words, others = (re.split(r"[\W_]", name) for name in (short, long))
    pairs = zip(words, others, strict=True) if len(words) == len(others) else ()
    return any(a != b and max(len(a), len(b)) <= 3 for a, b in pairs)

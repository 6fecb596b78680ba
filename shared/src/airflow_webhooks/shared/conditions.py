"""
Cancel conditions, and their form in a serialized Dag. That form is stored, so changing it takes a migration.

Under the Dag's ``cancel_on`` key::

    {"conditions": [{"webhook", "events", "match", "correlation_key_conf"}, ...],
     "dag": [index, ...],
     "tasks": [{"task_ids": [...], "conditions": [index, ...], "cancel_state"}, ...]}

A condition with a ``key`` has that field too. Each distinct condition stands once,
and tasks that are cancelled alike share an entry.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import KeyNames, check_key
from airflow_webhooks.shared.limits import CONF_KEY_LENGTH
from airflow_webhooks.shared.matching import Pattern
from airflow_webhooks.shared.naming import check_webhook_name
from airflow_webhooks.shared.predicates import MatchError, check_text

SERIALIZED_KEY = "cancel_on"
CANCEL_STATES = ("failed", "skipped")


@dataclass(frozen=True)
class SerializedWebhookMatch:
    """A condition in canonical form. Make one with ``checked``."""

    webhook: str
    pattern: Pattern
    correlation_key_conf: str | None
    key: KeyNames | None = None

    @classmethod
    def checked(
        cls, webhook: object, pattern: Pattern, correlation_key_conf: object, key: object
    ) -> SerializedWebhookMatch:
        return cls(
            check_webhook_name(webhook), pattern, _check_conf_key(correlation_key_conf), check_key(key)
        )

    @classmethod
    def from_json(cls, data: Any) -> SerializedWebhookMatch:
        webhook, events, match, conf_key, key = read_fields(
            {"key": None, **data}, "webhook", "events", "match", "correlation_key_conf", "key"
        )
        return cls.checked(webhook, Pattern.from_json(events, match), conf_key, key)

    def to_json(self) -> dict[str, Any]:
        return {
            "webhook": self.webhook,
            **self.pattern.to_json(),
            "correlation_key_conf": self.correlation_key_conf,
            **({"key": list(self.key)} if self.key else {}),
        }

    @cached_property
    def digest(self) -> str:
        return digest(self.to_json())


def _check_conf_key(key: object) -> str | None:
    if key is None:
        return None
    if not isinstance(key, str) or not 1 <= len(key) <= CONF_KEY_LENGTH:
        raise MatchError(
            f"correlation_key_conf must name a top-level key of the run's conf, in 1 to {CONF_KEY_LENGTH} "
            f"characters, such as 'pr'. It is {key!r:.200}."
        )
    return check_text(key, "correlation_key_conf")


Conditions = frozenset[SerializedWebhookMatch]


@dataclass(frozen=True)
class CancelOn:
    """All of one Dag's conditions: its own, and by task id each task's with its ``cancel_state``."""

    dag: Conditions
    tasks: Mapping[str, tuple[Conditions, str]]

    @property
    def conditions(self) -> Conditions:
        return self.dag.union(*{conditions for conditions, _ in self.tasks.values()})

    def to_json(self) -> dict[str, Any]:
        ordered = sorted(self.conditions, key=lambda condition: json.dumps(condition.to_json()))
        index = {condition: position for position, condition in enumerate(ordered)}
        alike = defaultdict(list)
        for task_id in sorted(self.tasks):
            alike[self.tasks[task_id]].append(task_id)
        return {
            "conditions": [condition.to_json() for condition in ordered],
            "dag": sorted(index[condition] for condition in self.dag),
            "tasks": [
                {"task_ids": ids, "conditions": sorted(index[c] for c in conditions), "cancel_state": state}
                for (conditions, state), ids in alike.items()
            ],
        }

    @classmethod
    def from_json(cls, data: object) -> CancelOn:
        """Decode what any version of the SDK wrote, or raise ``ValueError``."""
        encoded, of_dag, of_tasks = read_fields(data, "conditions", "dag", "tasks")
        try:
            by_index = dict(enumerate(map(SerializedWebhookMatch.from_json, encoded)))
            tasks: dict[str, tuple[Conditions, str]] = {}
            for entry in of_tasks:
                task_ids, indexes, state = read_fields(entry, "task_ids", "conditions", "cancel_state")
                if state not in CANCEL_STATES or not all(isinstance(id_, str) and id_ for id_ in task_ids):
                    raise MatchError(f"The serialized cancel_on has the malformed entry {entry!r}.")
                tasks |= dict.fromkeys(task_ids, (frozenset(by_index[i] for i in indexes), state))
            return cls(frozenset(by_index[i] for i in of_dag), tasks)
        except (KeyError, TypeError) as error:
            raise MatchError(f"The serialized cancel_on is malformed: {error!r}.") from error


def read_fields(data: object, *names: str) -> list[Any]:
    # A field that we do not know may narrow the condition, and without it we would cancel the wrong runs.
    if not isinstance(data, Mapping) or set(data) != set(names):
        raise MatchError(
            f"The serialized Dag has {data!r} where the fields {', '.join(names)} belong. Install "
            "the same version of airflow-webhooks on every Airflow component."
        )
    return [data[name] for name in names]

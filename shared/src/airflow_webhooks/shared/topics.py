"""
Topics' filters and keys, and their stored form, which takes a migration to change.

Under the Dag's ``webhook_topics`` key::

    [{"topic", "match", "key"}, ...]

A topic is listed only if the Dag gives it a filter or a key somewhere. It then has one entry for each
different combination of filter and key in the Dag's schedule.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Any

from airflow_webhooks.shared.conditions import read_fields
from airflow_webhooks.shared.keys import KeyNames, check_key
from airflow_webhooks.shared.matching import NO_MATCH, Pattern
from airflow_webhooks.shared.predicates import MatchError

SERIALIZED_KEY = "webhook_topics"


@dataclass(frozen=True)
class TopicFilter:
    topic: str
    pattern: Pattern
    key: KeyNames | None

    @classmethod
    def plain(cls, topic: str) -> TopicFilter:
        return cls(topic, NO_MATCH, None)

    @property
    def webhook(self) -> str:
        return self.topic.partition("/")[0]

    @property
    def is_plain(self) -> bool:
        return not self.pattern.match and self.key is None

    def to_json(self) -> dict[str, Any]:
        return {
            "topic": self.topic,
            "match": self.pattern.to_json()["match"],
            "key": self.key and list(self.key),
        }

    @classmethod
    def from_json(cls, data: object) -> TopicFilter:
        """Raises ``ValueError``."""
        topic, match, key = read_fields(data, "topic", "match", "key")
        if not isinstance(topic, str):
            raise MatchError(f"The serialized Dag has {topic!r} where a topic belongs.")
        return cls(topic, Pattern.from_json(None, match), check_key(key))

    def to_text(self) -> str:
        return json.dumps(self.to_json())

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def from_text(text: str) -> TopicFilter:
        return TopicFilter.from_json(json.loads(text))

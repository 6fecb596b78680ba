"""The condition that ``cancel_on`` takes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from airflow_webhooks.shared.conditions import SerializedWebhookMatch
from airflow_webhooks.shared.features import CANCEL_ON
from airflow_webhooks.shared.keys import KeyArgument
from airflow_webhooks.shared.matching import Match, validate_match
from airflow_webhooks.shared.predicates import Wanted
from airflow_webhooks.shared.seams import require


@dataclass(frozen=True, init=False, repr=False)
class WebhookMatch:
    """
    Which deliveries cancel a run, or a task of it. Experimental.

    A matching delivery reaches only the runs that are about the same thing, such as one pull request.

    :param webhook: The webhook's name, as in its URL.
    :param events: The events to take, or None for any.
    :param match: Attributes or payload paths, each with what it must be: a value, a ``Glob``, ``Range``,
        ``Present`` or ``Not``, or a list of them.
    :param key: Ties deliveries to runs by this attribute or payload path, such as ``"head_sha"``, in place of
        the correlation key. Give a list for a key of several parts.
    :param correlation_key_conf: For runs that no delivery started: the field of the run's conf that holds its
        key. With ``"pr"``, a run with the conf ``{"pr": "my-org/web#7"}`` is about that pull request.
    """

    serialized: SerializedWebhookMatch

    def __init__(
        self,
        webhook: str,
        *,
        events: Collection[str] | None = None,
        match: Match | None = None,
        key: KeyArgument = None,
        correlation_key_conf: str | None = None,
    ) -> None:
        import airflow  # noqa: F401  Declares the seams.

        require(CANCEL_ON)
        checked = SerializedWebhookMatch.checked(
            webhook, validate_match(events, match), correlation_key_conf, key
        )
        object.__setattr__(self, "serialized", checked)

    @property
    def webhook(self) -> str:
        return self.serialized.webhook

    @property
    def events(self) -> tuple[str, ...] | None:
        return self.serialized.pattern.events

    @property
    def match(self) -> dict[str, tuple[Wanted, ...]]:
        return dict(self.serialized.pattern.match)

    @property
    def key(self) -> tuple[str, ...] | None:
        return self.serialized.key

    @property
    def correlation_key_conf(self) -> str | None:
        return self.serialized.correlation_key_conf

    def __deepcopy__(self, memo: object) -> WebhookMatch:
        return self

    def __repr__(self) -> str:
        given = self.serialized.to_json() | {"match": {name: list(v) for name, v in self.match.items()}}
        arguments = [repr(given.pop("webhook")), *(f"{k}={v!r}" for k, v in given.items() if v)]
        return f"WebhookMatch({', '.join(arguments)})"

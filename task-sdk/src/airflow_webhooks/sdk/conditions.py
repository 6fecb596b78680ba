"""The condition that ``cancel_on`` takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from airflow_webhooks.shared.conditions import SerializedWebhookMatch
from airflow_webhooks.shared.features import CANCEL_ON
from airflow_webhooks.shared.matching import MatchValue
from airflow_webhooks.shared.seams import require


@dataclass(frozen=True, init=False, repr=False)
class WebhookMatch:
    """
    Which deliveries cancel a run, or a task of it. Experimental.

    A matching delivery reaches only the runs that are about the same thing, such as one pull request.

    :param webhook: A name listed in ``[webhooks] names``.
    :param events: The events to take, or None for any.
    :param match: Attributes that the delivery must have, each with a value or a list of values.
    :param correlation_key_conf: For runs that no delivery started: the conf key that holds their subject.
    """

    serialized: SerializedWebhookMatch

    def __init__(
        self,
        webhook: str,
        *,
        events: Collection[str] | None = None,
        match: Mapping[str, MatchValue | Collection[MatchValue]] | None = None,
        correlation_key_conf: str | None = None,
    ) -> None:
        import airflow  # noqa: F401  Declares the seams.

        require(CANCEL_ON)
        checked = SerializedWebhookMatch.checked(webhook, events, match, correlation_key_conf)
        object.__setattr__(self, "serialized", checked)

    @property
    def webhook(self) -> str:
        return self.serialized.webhook

    @property
    def events(self) -> tuple[str, ...] | None:
        return self.serialized.pattern.events

    @property
    def match(self) -> dict[str, tuple[str, ...]]:
        return dict(self.serialized.pattern.match)

    @property
    def correlation_key_conf(self) -> str | None:
        return self.serialized.correlation_key_conf

    def __deepcopy__(self, memo: object) -> WebhookMatch:
        return self

    def __repr__(self) -> str:
        given = self.serialized.to_json()
        arguments = [repr(given.pop("webhook")), *(f"{k}={v!r}" for k, v in given.items() if v)]
        return f"WebhookMatch({', '.join(arguments)})"

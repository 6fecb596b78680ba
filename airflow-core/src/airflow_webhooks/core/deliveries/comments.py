"""
A comment on a pull request names no commit, so we add the pull request's head at the time of the comment.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_webhooks.core.db.pull_requests import COMMENT_EVENTS, INHERITED, head_before
from airflow_webhooks.core.sources.fields import value_at

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery


def with_pull_request(delivery: Delivery, *, session: Session) -> Delivery:
    """Add the pull request's commit and branches to a comment. Other deliveries pass without a query."""
    about = delivery.description
    if about.event not in COMMENT_EVENTS or "head_sha" in about.attributes or not about.correlation_key:
        return delivery
    if value_at(about.read_payload(), "issue.pull_request") is None:
        return delivery
    written_at = about.occurred_at or delivery.received_at
    if not (head := head_before(written_at, delivery.webhook, about.correlation_key, session=session)):
        return delivery
    inherited = {name: value for name, value in head.attributes.items() if name in INHERITED}
    return replace(delivery, description=replace(about, attributes={**about.attributes, **inherited}))

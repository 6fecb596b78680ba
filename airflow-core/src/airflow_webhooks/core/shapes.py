"""Filing conditions and waits so that a delivery reads only those that it can match."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import bindparam, select

from airflow_webhooks.core.models.inserts import insert_missing
from airflow_webhooks.core.models.matches import inbound_match_shape
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.match_index import Shape, lookup_keys

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

_SHAPES = select(inbound_match_shape.c.names).where(inbound_match_shape.c.webhook == bindparam("webhook"))


def add_shapes(shapes: Collection[tuple[str, Shape]], *, session: Session) -> None:
    """Note the shapes in use, by webhook. They are few and never removed, so no removal can race a use."""
    rows = [
        {"webhook": webhook, "digest": digest(names), "names": names} for webhook, names in sorted(shapes)
    ]
    insert_missing(inbound_match_shape, rows, session=session)


class Lookup(NamedTuple):
    keys: list[str]
    """Whatever matches the delivery is filed under one of these."""
    shapes: int
    """The keys hold for as long as the webhook has this many shapes."""


def look_up(webhook: str, about: Description, *, session: Session) -> Lookup:
    shapes = list(map(tuple, session.scalars(_SHAPES, {"webhook": webhook})))
    return Lookup(list(lookup_keys(webhook, shapes, about.event, about.attributes)), len(shapes))

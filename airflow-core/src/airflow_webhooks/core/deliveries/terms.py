"""
A delivery's attributes as one line of short hashes, so that the database can search records for a pattern.

An index of its own would cost each delivery a row per attribute. Terms ignore letter case and can collide:
they find candidates, and the pattern decides.
"""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, or_

from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.shared.matching import Pattern, spellings, values_of

if TYPE_CHECKING:
    from airflow_webhooks.core.sources.description import Description

_MAX_ALTERNATIVES = 32


def _term(name: str, value: str) -> str:
    """Terms are stored, so changing this takes a migration."""
    return format(zlib.crc32(f"{name}={value.lower()}".encode()), "08x")


def terms_of(about: Description) -> str:
    held = {name: spellings(name, values_of(about.attributes, name)) for name in about.attributes}
    terms = (_term(name, value) for name, values in held.items() for value in values)
    return " ".join([_term("event", about.event), *terms])


def may_match(pattern: Pattern) -> list[ColumnElement[bool]]:
    """Return filters that every record with a correlation key meets if it matches."""
    tested = [*pattern.match, ("event", pattern.events or ())]
    return [
        or_(*(inbound_delivery.c.terms.like(f"%{_term(name, value)}%") for value in spellings(name, values)))
        for name, values in tested
        if 0 < len(values) <= _MAX_ALTERNATIVES
    ]

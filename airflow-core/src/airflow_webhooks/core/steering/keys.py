"""From a key as a person types it to the keys that are on record."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, func, select, true

from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event
from airflow_webhooks.core.db.teams import Hearers, is_heard_by
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.core.sources.payloads import safe_text
from airflow_webhooks.core.steering.person import SteeringError
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import CorrelationKey, Key, KeyNames, key_digest
from airflow_webhooks.shared.predicates import Glob, MatchError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_record, _event = inbound_delivery.c, inbound_event.c


@dataclass(frozen=True)
class TypedKey:
    """A correlation key, its stable form, or the values of a ``key=`` with commas between them."""

    text: str

    @classmethod
    def of(cls, typed: str) -> TypedKey:
        if not (text := safe_text(typed.strip())):
            raise SteeringError("The key is empty. Give one such as my-org/web#42.")
        return cls(text)

    @property
    def _readings(self) -> set[tuple[str, ...]]:
        return {(self.text,), tuple(part.strip() for part in self.text.split(","))}

    @property
    def custom_digests(self) -> list[str]:
        return [Key(("",) * len(parts), parts, ()).digest for parts in self._readings]

    def under(self, names: KeyNames) -> Iterator[Key]:
        """
        Read the text as the values of a ``key=`` with these names, or without names as a correlation key.
        """
        return filter(
            None, (Key.written(value, names) for value in (self._readings if names else [self.text]))
        )

    def spells(self, key: Key, *, in_any_case: bool = False) -> bool:
        key = key.in_any_case() if in_any_case else key
        return key.stable == self.text or any(map(key.is_same, self.under(key.names)))

    @property
    def is_glob(self) -> bool:
        return "*" in self.text or "?" in self.text

    def fits(self, key: Key) -> bool:
        """
        Match a key, reading each typed part as a ``Glob``.

        Only replays allow that: a cancel must name its key.
        """
        readings = (parts for parts in self._readings if len(parts) == len(key.parts) and all(parts))
        try:
            return self.is_glob and any(
                all(
                    Glob(pattern).fits_any([part], caseless=False)
                    for pattern, part in zip(patterns, key.parts, strict=True)
                )
                for patterns in readings
            )
        except MatchError as error:
            raise SteeringError(str(error)) from None

    def choose(self, known: Collection[Key]) -> list[Key]:
        """Return the keys that are meant. Letter case counts only where it tells two of them apart."""
        near = [key for key in dict.fromkeys(known) if self.spells(key, in_any_case=True)]
        if exact := [key for key in near if self.spells(key)]:
            return exact
        if near and not any(all(map(TypedKey(_in_full(key)).spells, near)) for key in near):
            keys = listed(sorted({key.show(with_payload=False) for key in near}))
            raise SteeringError(f"The keys {keys} differ only in letter case. Give one as it is spelled.")
        return near

    def on_record(self, webhooks: Collection[str], teams: Hearers | None, *, session: Session) -> list[Key]:
        """Return the correlation keys on record that the text may mean. With teams, those that they heard."""

        def may_be(table: Any) -> ColumnElement[bool]:
            either = (table.key_digest == key_digest(self.text)) | (table.stable_digest == digest(self.text))
            is_heard = is_heard_by(table.heard_by, *teams) if teams else true()
            return either & table.webhook.in_(webhooks) & is_heard

        lasts = select(func.max(_record.id)).where(may_be(_record), _record.outcome != Outcome.MANUAL_CANCEL)
        ids = session.scalars(lasts.group_by(_record.correlation_key, _record.stable_digest)).all()
        keys = (about.correlation_key for _, about in read_records(_record.id.in_(ids), session=session))
        found: dict[tuple[str, str | None], Key] = {(key.text, key.stable): key for key in keys if key}
        # A run can outlive its delivery's record.
        of_events = select(_event.correlation_key, _event.stable_key).where(may_be(_event))
        for text, stable in session.execute(of_events.distinct()):
            found.setdefault((text, stable), CorrelationKey(text, stable=stable))
        return list(found.values())


def _in_full(key: Key) -> str:
    return ",".join(key.parts)

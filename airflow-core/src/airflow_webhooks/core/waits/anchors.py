"""Finding the key, time and commit that each condition of a gate goes by in a given run."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetEvent
from sqlalchemy import select

from airflow_webhooks.core.db.sealed import EXTRAS
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
)
from airflow_webhooks.core.deliveries.order import oldest_first, sender_time
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.runs.about import RUN_COLUMNS, About, DeliveryKeys, about_run
from airflow_webhooks.core.sources.fields import key_of_any_length
from airflow_webhooks.core.sources.questions import commit_of
from airflow_webhooks.core.waits.counting import Anchor, AnchoredGate
from airflow_webhooks.shared.gates import RENDERED_LATER, Gate, Role
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.matching import Facts

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch


class NoKeyError(Exception):
    """The run is about nothing that the gate could go by."""


@dataclass
class _OwnDelivery:
    """A delivery that started the run."""

    keys: DeliveryKeys
    session: Session

    @functools.cached_property
    def about(self) -> Description | None:
        found = read_records(inbound_delivery.c.id == self.keys.id, session=self.session)
        return next((about for _, about in found), None)

    @functools.cached_property
    def facts(self) -> Facts:
        if self.about:
            return self.about.facts
        # A run can outlive its delivery's record.
        event = self.session.execute(EXTRAS.where(AssetEvent.id == min(self.keys.of_topics))).first()
        extra = json.loads(event.extra) if event else {}
        return Facts(
            extra.get("event", ""), extra.get("attributes", {}), read_payload=lambda: extra.get("payload")
        )

    def key_for(self, condition: SerializedWebhookMatch) -> Key | None:
        """
        Return the delivery's key for a condition, which is the key that a cancel would go by.

        A ``key=`` that only gates name is not stored with the events, so it is read from the delivery.
        """
        names = condition.key or ()
        compared = [o.key for o in self.keys.origins if o.is_compared_with(condition.webhook, names)]
        of_topics = [origin for keys in self.keys.of_topics.values() for origin in keys.values()]
        if compared or not names or condition.webhook != self.keys.webhook or not all(of_topics):
            return next((key for key in compared if len(key.names) == len(names)), None)
        # Beside a topic's key of another kind, such as a repository, a commit counts within its repository.
        return Key.of(self.facts, names, within=bool(of_topics))

    def anchor(self, key: Key) -> Anchor:
        position = self.keys.position
        sent_at = sender_time(self.about, position.received_at) if self.about else None
        return Anchor(key, position, self.keys.webhook, sent_at, commit_of(self.facts))


def anchor_gate(gate: Gate, ti: TaskInstance, *, session: Session) -> AnchoredGate:
    """Anchor a gate in its task's run, or raise ``NoKeyError``."""
    run = session.execute(select(*RUN_COLUMNS).filter_by(dag_id=ti.dag_id, run_id=ti.run_id)).one()
    about = about_run(run, session=session)
    return anchor_in(about, gate, first_queued_at(run), session=session)


def first_queued_at(run: Any) -> datetime:
    """
    Return when a run was first queued.

    A clear queues it again, but its gates must still see what came before.
    """
    return min(filter(None, (run.created_at, run.queued_at)))


def anchor_in(about: About, gate: Gate, queued_at: datetime, *, session: Session) -> AnchoredGate:
    """Anchor a gate in any run, even one that has yet to be created, or raise ``NoKeyError``."""
    own = [_OwnDelivery(keys, session) for keys in _newest_first(about.deliveries)]
    if gate.about:
        return AnchoredGate(gate, tuple(_given(gate.about, c, own, queued_at) for _, c in gate.conditions))

    def anchor(condition: SerializedWebhookMatch) -> Anchor | None:
        in_conf = Anchor.in_conf(condition, about.conf, queued_at)
        for delivery in own:
            if (key := delivery.key_for(condition)) and (not in_conf or _is_same(key, in_conf.key, delivery)):
                return delivery.anchor(key)
            # The conf names another key, and wins: a child run can be given a different key from its
            # parent's.
            if key:
                break
        return in_conf

    anchored = AnchoredGate(gate, tuple(anchor(condition) for _, condition in gate.conditions))
    _refuse_without_key(anchored, bool(own))
    return anchored


def _given(
    parts: tuple[str, ...], condition: SerializedWebhookMatch, own: list[_OwnDelivery], queued_at: datetime
) -> Anchor:
    """Anchor a condition of a gate with ``about``."""
    key = Key.written(parts, condition.key) if condition.key else key_of_any_length(parts[0])
    if not key or parts == RENDERED_LATER:
        raise NoKeyError("about has not been rendered.")
    # Whichever pull request the gate is about, an approval has to be of the commit that the run deploys.
    senders = [delivery for delivery in own if delivery.keys.webhook == condition.webhook]
    about_key = (d for d in senders if (its := d.key_for(condition)) and _is_same(its, key, d))
    deploys = next(about_key, senders[0] if senders else None)
    return Anchor.from_queueing(key, queued_at, commit_of(deploys.facts) if deploys else None)


def _is_same(key: Key, other: Key, delivery: _OwnDelivery) -> bool:
    as_sent = delivery.about.correlation_key if delivery.about and not key.names else None
    return (as_sent or key).is_same(other)


def _newest_first(deliveries: Sequence[DeliveryKeys]) -> list[DeliveryKeys]:
    """
    Sort a run's deliveries, newest first.

    If pushes share a run, only the last commit may open its gates.
    """
    # The order holds among deliveries about one key. Receipt decides between keys.
    of_key = defaultdict(list)
    for delivery in reversed(oldest_first(deliveries)):
        of_key[delivery.subject or delivery.webhook].append(delivery)
    in_turn = sorted(of_key.values(), key=lambda alike: alike[0].position.received_at, reverse=True)
    return [delivery for alike in in_turn for delivery in alike]


def _refuse_without_key(anchored: AnchoredGate, has_delivery: bool) -> None:
    """
    Raise ``NoKeyError`` if a condition that the gate needs has no key in this run.

    A Dag that two webhooks start can have conditions for each. A run has a key for only one of them, so the
    other webhook's conditions may go without.
    """
    gate = anchored.gate
    in_use = {condition.webhook for role, condition, _ in anchored if role is Role.UNTIL}
    unused = {condition.webhook for condition in gate.of(Role.UNTIL)} - in_use
    lacking = [pair for pair, anchor in zip(gate.conditions, anchored.anchors, strict=True) if not anchor]
    for role, condition in reversed(lacking):
        if not in_use or (role is not Role.UNTIL and condition.webhook not in unused):
            raise NoKeyError(f"{role} has no key to go by. {_why_no_key(condition, has_delivery)}")


def _why_no_key(condition: SerializedWebhookMatch, has_delivery: bool) -> str:
    wanted = f"one value for {' and '.join(condition.key)}" if condition.key else "a correlation key"
    cause = "No delivery started this run"
    if has_delivery:
        cause = f"This run has no delivery to {condition.webhook!r} with {wanted}"
        cause += ", nor a topic's key with as many parts" if condition.key else ""
    if name := condition.correlation_key_conf:
        form = (
            f"a list of {len(condition.key)}"
            if condition.key and condition.key[1:]
            else "a string or an integer"
        )
        return f"{cause}, and its conf does not have {form} under {name!r}."
    return f"{cause}. Give the gate its key as about=, or the condition a correlation_key_conf."

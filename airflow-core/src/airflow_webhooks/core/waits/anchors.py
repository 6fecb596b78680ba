"""Finding what a run is about to each condition of a gate."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetEvent, association_table
from airflow.models.dagrun import DagRun
from sqlalchemy import select

from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    webhook_child_run,
)
from airflow_webhooks.core.deliveries.order import Position, sender_time
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.sources.questions import commit_of
from airflow_webhooks.core.waits.counting import Anchor, AnchoredGate
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.keys import CorrelationKey, Key
from airflow_webhooks.shared.matching import Facts

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch

_event, _custom, _consumed = inbound_event.c, inbound_event_key.c, association_table.c


class NoKeyError(Exception):
    """The run is about nothing that the gate could go by."""


@dataclass
class _OwnDelivery:
    """One that started the run."""

    event: Any
    session: Session
    topic_keys: list[Key | None] = field(default_factory=list)

    @functools.cached_property
    def position(self) -> Position:
        return Position.from_row(self.event)

    @functools.cached_property
    def about(self) -> Description | None:
        found = read_records(inbound_delivery.c.id == self.event.inbound_delivery_id, session=self.session)
        return next((about for _, about in found), None)

    @functools.cached_property
    def facts(self) -> Facts:
        if self.about:
            return self.about.facts
        # A run can outlive its delivery's record.
        extra = self.session.scalar(select(AssetEvent.extra).filter_by(id=self.event.asset_event_id)) or {}
        return Facts(
            extra.get("event", ""), extra.get("attributes", {}), read_payload=lambda: extra.get("payload")
        )

    def key_for(self, condition: SerializedWebhookMatch) -> Key | None:
        if condition.key and self.topic_keys:
            return next(
                (key for key in self.topic_keys if key and len(key.parts) == len(condition.key)), None
            )
        if condition.webhook != self.event.webhook:
            return None
        if condition.key:
            return Key.of(self.facts, condition.key)
        return self.event.correlation_key and CorrelationKey(
            self.event.correlation_key, 0, self.event.stable_key
        )

    def anchor(self, key: Key) -> Anchor:
        sent_at = sender_time(self.about, self.position.received_at) if self.about else None
        return Anchor(key, self.position, self.event.webhook, sent_at, commit_of(self.facts))


def anchor_gate(gate: Gate, ti: TaskInstance, *, session: Session) -> AnchoredGate:
    """Raises ``NoKeyError``."""
    columns = (DagRun.id, DagRun.conf, DagRun.created_at, DagRun.queued_at)
    run = session.execute(select(*columns).filter_by(dag_id=ti.dag_id, run_id=ti.run_id)).one()
    conf = run.conf if isinstance(run.conf, dict) else {}
    # Clearing a run queues it anew, and must not hide from it what it has seen.
    queued_at = min(filter(None, (run.created_at, run.queued_at)))
    root = select(webhook_child_run.c.root_dag_id).filter_by(dag_id=ti.dag_id, run_id=ti.run_id)
    own = _own_deliveries(session.scalar(root) or ti.dag_id, run.id, session)

    def anchor(condition: SerializedWebhookMatch) -> Anchor | None:
        in_conf = Anchor.in_conf(condition, conf, queued_at)
        for delivery in own:
            if (key := delivery.key_for(condition)) and (not in_conf or _is_same(key, in_conf.key, delivery)):
                return delivery.anchor(key)
            if key:  # A child run can be told to be about something else than its parent.
                break
        return in_conf

    anchored = AnchoredGate(gate, tuple(anchor(condition) for _, condition in gate.conditions))
    _refuse_without_key(anchored, bool(own))
    return anchored


def _is_same(key: Key, other: Key, delivery: _OwnDelivery) -> bool:
    as_sent = delivery.about.correlation_key if delivery.about and not key.names else None
    return (as_sent or key).is_same(other)


def _own_deliveries(dag_id: str, dag_run_id: int, session: Session) -> list[_OwnDelivery]:
    """
    Return a run's deliveries, with the keys that the topics of the Dag which they started give them.

    The newest is first: of pushes that share a run, only the last one's commit may open its gates.
    """
    of_topic = (
        (_custom.asset_event_id == _event.asset_event_id) & (_custom.dag_id == dag_id) & _custom.is_of_topic
    )
    query = (
        select(inbound_event, _custom.custom_key, _custom.is_of_topic)
        .join_from(association_table, inbound_event, _event.asset_event_id == _consumed.event_id)
        .outerjoin(inbound_event_key, of_topic)
        .where(_consumed.dag_run_id == dag_run_id)
    )
    by_id: dict[int, _OwnDelivery] = {}
    for row in session.execute(query):
        delivery = by_id.setdefault(row.inbound_delivery_id, _OwnDelivery(row, session))
        if row.is_of_topic:
            delivery.topic_keys.append(row.custom_key and Key.from_json(row.custom_key))
    # The order holds among deliveries about one key. Receipt decides between keys.
    of_key = defaultdict(list)
    for delivery in sorted(by_id.values(), key=lambda d: d.position, reverse=True):
        of_key[delivery.event.webhook, delivery.event.stable_digest or delivery.event.key_digest].append(
            delivery
        )
    in_turn = sorted(of_key.values(), key=lambda alike: alike[0].position.received_at, reverse=True)
    return [delivery for alike in in_turn for delivery in alike]


def _refuse_without_key(anchored: AnchoredGate, has_delivery: bool) -> None:
    """A Dag that two webhooks start can have conditions for each, and a run has a key for only one."""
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
    return f"{cause}. Give the condition a correlation_key_conf, and the run that key in its conf."

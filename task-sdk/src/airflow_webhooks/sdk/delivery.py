"""Reading the delivery that started a run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NoReturn

from airflow_webhooks.sdk.batch import Batch, batch_of
from airflow_webhooks.shared.batches import SEALED
from airflow_webhooks.shared.checks import with_checks_by_creation
from airflow_webhooks.shared.matching import Attributes, values_of
from airflow_webhooks.shared.predicates import as_number
from airflow_webhooks.shared.seams import require

_runs_in_callbacks: list[Any] = []
_READ_PAYLOAD = "_read_payload"


@dataclass(frozen=True)
class WebhookDelivery:
    """One delivery: the payload that the sender posted, and the event, attributes and key read from it."""

    webhook: str
    source_type: str
    event: str
    path: str | None
    attributes: Attributes
    delivery_id: str | None
    """The sender's id for the delivery."""
    inbound_delivery_id: int
    """The id of its record in Airflow."""
    correlation_key: str | None
    payload: Any
    """In a run with a batch of deliveries, the payload is fetched when your code first reads it."""
    payload_truncated: bool
    """Whether the payload was too large, and ``payload`` holds its summary."""

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name != "payload" or _READ_PAYLOAD not in vars(self):
                raise AttributeError(f"'WebhookDelivery' object has no attribute {name!r}")
            return vars(self)[_READ_PAYLOAD]()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def flag(self, name: str) -> bool:
        """Return a yes-or-no attribute, such as ``merged``, or False if the delivery lacks the attribute."""
        values = self.values(name)
        if values not in ([], ["true"], ["false"]):
            raise ValueError(f"The attribute {name!r} is {self.attributes[name]!r}, not true or false.")
        return values == ["true"]

    def number(self, name: str) -> int | float | None:
        """Return a numeric attribute, such as ``number``, or None if the delivery lacks it."""
        if not (values := self.values(name)):
            return None
        if values[1:] or (number := as_number(values[0])) is None:
            raise ValueError(f"The attribute {name!r} is {self.attributes[name]!r}, not a number.")
        return number

    def values(self, name: str) -> list[str]:
        """Return an attribute, such as ``labels``, as a list, whether it has no value, one or several."""
        return list(values_of(self.attributes, name))


_FIELDS = tuple(field.name for field in fields(WebhookDelivery))
_ALWAYS_THERE = frozenset(_FIELDS) - {"payload"}


def get_webhook_delivery() -> WebhookDelivery | None:
    """
    Return the delivery that started the current run, or None if none did. Experimental.

    Call it in a task or a callback. For a run that several deliveries share, it returns the newest.
    """
    run = _current_run()
    batch = batch_of(run)
    extras = _in_order(batch.newest_extras if batch else _sent_extras(run))
    return _delivery(extras[-1], batch) if extras else None


def get_webhook_deliveries() -> list[WebhookDelivery]:
    """Return the deliveries that share the current run, oldest first. Experimental."""
    run = _current_run()
    if batch := batch_of(run):
        return deliveries_of(batch)
    return [_delivery(extra, None) for extra in _in_order(_sent_extras(run))]


def deliveries_of(batch: Batch) -> list[WebhookDelivery]:
    return [_delivery(extra, batch) for extra in _in_order(batch.extras)]


def _current_run() -> Any:
    from airflow.sdk import get_current_context

    require("get_webhook_delivery")
    return _runs_in_callbacks[-1] if _runs_in_callbacks else get_current_context().get("dag_run")


def _sent_extras(run: Any) -> list[Any]:
    extras = [
        event.extra
        for event in getattr(run, "consumed_asset_events", ())
        # An event that a task recorded is not a delivery, even if the task copied a delivery's extra.
        if event.extra.get("from_webhook") and not event.source_task_id
    ]
    if any(extra.get(SEALED) for extra in extras):
        raise RuntimeError(
            "This run's webhook belongs to a team or is shared with teams, so only the run's own tasks and "
            "callbacks are sent its delivery. `airflow tasks render` cannot read it."
        )
    return [extra for extra in extras if extra.keys() >= _ALWAYS_THERE]


def _delivery(extra: dict[str, Any], batch: Batch | None) -> WebhookDelivery:
    return build_delivery(extra, functools.partial(batch.payload, extra["event_id"]) if batch else _not_sent)


def _not_sent() -> NoReturn:
    raise RuntimeError(
        "The payload is stored only in the delivery's record, and was not sent here. `airflow tasks render` "
        "cannot read it, and an API server or a scheduler with an older airflow-webhooks does not send it."
    )


def build_delivery(given: dict[str, Any], read_payload: Callable[[], Any]) -> WebhookDelivery:
    """If no ``payload`` is given, each use of that attribute calls ``read_payload``."""
    values: dict[str, Any] = {name: given.get(name) for name in _FIELDS}
    delivery = WebhookDelivery(**values)
    if "payload" not in given:
        del vars(delivery)["payload"]
        vars(delivery)[_READ_PAYLOAD] = read_payload
    return delivery


def _in_order(extras: list[Any]) -> list[Any]:
    """
    Sort deliveries oldest first, with one extra for each.

    The clocks of different senders are never compared. The time of receipt decides which positions in the
    list go to which webhook, and each webhook's deliveries then fill its positions in the sender's order.
    """
    by_id = {extra["inbound_delivery_id"]: extra for extra in extras}
    extras = [by_id[record_id] for record_id in sorted(by_id)]
    if not all("order" in extra for extra in extras):  # Recorded by the first release.
        return extras
    # ``order`` holds the sender's time, a tiebreak, the time of receipt and, for a check, its ``check_mark``.
    by_time: dict[str, list[Any]] = {}
    for extra in sorted(extras, key=lambda extra: extra["order"][:2]):
        by_time.setdefault(extra["webhook"], []).append(extra)
    in_turn = {
        webhook: iter(with_checks_by_creation(its, lambda extra: "".join(extra["order"][3:])))
        for webhook, its in by_time.items()
    }
    return [next(in_turn[e["webhook"]]) for e in sorted(extras, key=lambda extra: extra["order"][2])]


@contextlib.contextmanager
def in_callback_of(run: Any) -> Iterator[None]:
    """Airflow sets no current context around callbacks, so name their run here."""
    _runs_in_callbacks.append(run)
    try:
        yield
    finally:
        _runs_in_callbacks.pop()

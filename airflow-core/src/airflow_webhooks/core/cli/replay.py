"""``airflow webhooks replay``."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.utils.providers_configuration_loader import providers_configuration_loaded
from sqlalchemy import select

from airflow_webhooks.core.cli.arguments import webhook_named
from airflow_webhooks.core.cli.output import print_findings, say
from airflow_webhooks.core.cli.running import audited, database, deliveries_with_id
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.dispatch import process_delivery

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.diagnostics.feed import ListedDelivery


@audited
@providers_configuration_loaded
def replay(args: Namespace) -> None:
    with database() as session:
        found = deliveries_with_id(args.id, session=session)
        if found[1:]:
            records = ", ".join(f"record:{one.id} (to {one.webhook})" for one in found)
            raise SystemExit(f"Several deliveries have that id. Give one of {records}.")
        delivery = _copy_of(found[0], session)
        session.rollback()  # On SQLite, a reader would hold up the write.
        receipt = process_delivery(delivery, repeats=found[0].id)
        if receipt.outcome is Outcome.DUPLICATE:
            raise SystemExit(
                "The delivery has already started or resumed something, so a repeat is a duplicate and did "
                "nothing. To run a Dag again, clear its run."
            )
        say(f"Processed again. The outcome is {receipt.outcome}.")
        print_findings(explain_stored(receipt.inbound_delivery_id, session=session))


def _copy_of(stored: ListedDelivery, session: Session) -> Delivery:
    """Rebuild a delivery from its record. The signature was checked when it came."""
    if not stored.payload_form:
        raise SystemExit(
            "The payload of this delivery is not stored (see store_payload). Redeliver it at the sender."
        )
    webhook, row = webhook_named(stored.webhook), inbound_delivery.c
    payload = read_payload(stored.id, session=session)
    repeat_key = session.scalar(select(row.repeat_key).where(row.id == stored.id))
    is_summary = stored.payload_form == "summary"
    return Delivery(
        webhook=stored.webhook,
        source_type=stored.source_type,
        description=replace(
            stored.description,
            attribute_names=webhook.attribute_names,
            read_payload=lambda: None if is_summary else payload,
        ),
        received_at=timezone.utcnow(),
        repeat_key=repeat_key,
        payload=payload,
        payload_bytes=len(json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()),
        summarize=(lambda summary: summary) if is_summary else webhook.source.summarize,
        store_payload="summary" if is_summary and webhook.store_payload == "full" else webhook.store_payload,
        asset_routes=webhook.asset_routes,
    )

"""``airflow webhooks deliveries``."""

from __future__ import annotations

import sys
from argparse import Namespace

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.output import print_rows
from airflow_webhooks.core.cli.running import database
from airflow_webhooks.core.connections.switches import is_known
from airflow_webhooks.core.connections.validation import not_served
from airflow_webhooks.core.deliveries.search import STILL_INDEXING, has_unindexed_records
from airflow_webhooks.core.diagnostics.feed import list_deliveries
from airflow_webhooks.core.sources.payloads import safe_text


@providers_configuration_loaded
def deliveries(args: Namespace) -> None:
    with database() as session:
        page = list_deliveries(
            webhooks=[safe_text(args.name)] if args.name else None,
            outcome=args.outcome,
            correlation_key=args.correlation_key and args.correlation_key.strip(),
            search=args.search and safe_text(args.search).strip(),
            limit=args.limit,
            session=session,
        )
        if not page.deliveries and args.name and not is_known(args.name, session=session):
            raise SystemExit(f"There are no deliveries, and {not_served(args.name)}")
        is_partial = args.search and has_unindexed_records(session=session)
    rows = [
        {
            "delivery_id": delivery.delivery_id,
            "inbound_delivery_id": delivery.id,
            "webhook": delivery.webhook,
            "received_at": delivery.received_at.isoformat(timespec="seconds"),
            "event": delivery.event,
            "correlation_key": delivery.correlation_key,
            "outcome": str(delivery.outcome),
        }
        for delivery in page.deliveries
    ]
    print_rows(rows, args.output)
    if is_partial:
        print(STILL_INDEXING, file=sys.stderr)
    if page.next_cursor:
        print("There are older ones. Raise --limit to list them.", file=sys.stderr)

"""``airflow webhooks export``."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.output import say
from airflow_webhooks.core.cli.running import audited, database, deliveries_with_id
from airflow_webhooks.core.connections.exports import Export, export_of
from airflow_webhooks.core.connections.loading import WebhookError, read_webhook
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.diagnostics.feed import ListedDelivery
from airflow_webhooks.shared.naming import CALLBACKS


@audited
@providers_configuration_loaded
def export(args: Namespace) -> None:
    with database() as session:
        record = _the_one(deliveries_with_id(args.id, session=session))
        document = _export(record, read_payload(record.id, session=session)).to_json()
    if args.file == "-":
        sys.stdout.write(document.decode())
        return
    path = os.path.expanduser(args.file or f"delivery-{record.id}.json")
    try:
        # Only its owner can read it, as a payload can hold anything.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(document)
    except OSError as error:
        raise SystemExit(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote record:{record.id} to {path}. It holds the whole payload, so read it before you share it.")


def _the_one(found: list[ListedDelivery]) -> ListedDelivery:
    # A push's stand-in has the same delivery id as the push. Prefer the original record.
    [record, *others] = [one for one in found if not one.actions.stands_for] or found
    if others:
        records = ", ".join(f"record:{one.id}" for one in (record, *others))
        raise SystemExit(f"Several deliveries have this id. Name one of {records}.")
    if record.outcome is Outcome.MANUAL_CANCEL:
        raise SystemExit(f"record:{record.id} stands for a cancel by hand, which no sender sent.")
    if record.payload_form != "full":
        stored = "only a summary" if record.payload_form else "nothing"
        raise SystemExit(
            f"Of the payload of record:{record.id}, {stored} is stored. Set store_payload to 'full', and "
            "have the sender deliver it again."
        )
    return record


def _export(record: ListedDelivery, payload: object) -> Export:
    if record.webhook == CALLBACKS:
        return Export(1, CALLBACKS, record.received_at, {"source_type": record.source_type}, {}, payload)
    try:
        webhook = read_webhook(record.webhook)
    except WebhookError as error:
        raise SystemExit(f"An export needs the options of the delivery's webhook. {error}") from None
    if webhook.source_type != record.source_type:
        raise SystemExit(
            f"The delivery came from {record.source_type}, and the webhook {webhook.name!r} now takes those "
            f"from {webhook.source_type}."
        )
    return export_of(webhook, record.description, payload, record.received_at)

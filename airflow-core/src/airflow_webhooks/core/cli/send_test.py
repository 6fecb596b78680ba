"""``airflow webhooks send-test``."""

from __future__ import annotations

import contextlib
import os
import re
import time
from argparse import Namespace
from datetime import datetime

import httpx
from airflow._shared.timezones import timezone
from airflow.utils.providers_configuration_loader import providers_configuration_loaded
from airflow.utils.session import create_session
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from airflow_webhooks.core.cli.arguments import read_data, run_url, signed_request, webhook_named, webhook_url
from airflow_webhooks.core.cli.output import print_findings, say
from airflow_webhooks.core.cli.running import database
from airflow_webhooks.core.connections.exports import read_export
from airflow_webhooks.core.connections.switches import WebhookState, state_of, why_disabled
from airflow_webhooks.core.connections.webhook import Webhook, read_delivery
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.alerts import tell_alerts_apart
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.diagnostics.findings import MEANING_OF_EARLY, Finding
from airflow_webhooks.core.dispatch import process_deliveries
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.base import Handshake
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.steering.advice import with_replay_advice
from airflow_webhooks.shared.naming import connection_id

TIMEOUT_SECONDS = 30
PATIENCE_SECONDS = 10.0
"""For the scheduler to create a run or apply a cancel."""
_LOOK_SECONDS = 0.25
_ABOUT_TO_HAPPEN = ("run_due", "request_pending", "cancel_due")
_TOKEN_IN_URL = re.compile("(?<=[?&])(access_)?token=[^&]*&?")
_SHOWN_DELIVERIES = 10
_SHOWN_CHARACTERS = 1000  # A wrong address can answer with a whole page.


@providers_configuration_loaded
def send_test(args: Namespace) -> None:
    webhook = webhook_named(args.name)
    body = read_data(args.data)
    request = signed_request(webhook, args, body)
    if signer := webhook.source.signed_by:
        if args.url or not read_export(body):
            raise SystemExit(
                f"Only {signer} can sign a delivery to {webhook.name!r}. Publish a message there, or see "
                f"what one would do with `airflow webhooks explain {webhook.name} --data …`. A file from "
                "`airflow webhooks export` is taken without --url, straight into this Airflow's database."
            )
        _record_unsent(webhook, request)
        return
    # Drop any token from the URL. The request is signed without it, and it would be printed and logged.
    url = _TOKEN_IN_URL.sub("", webhook_url(webhook.name, args.url)).rstrip("?&")
    headers = [(os.fsencode(name), os.fsencode(value)) for name, value in request.headers.items()]
    sent_at = timezone.utcnow()
    try:
        response = httpx.post(url, content=request.body, headers=headers, timeout=TIMEOUT_SECONDS)
    except httpx.LocalProtocolError:  # Its text quotes the header, which may hold the secret.
        raise SystemExit("The event, the delivery id or a header holds a line break. Remove it.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SystemExit(
            f"Nothing answered at {url} ({error}). Start the API server, or give its address with --url."
        ) from None
    say(f"{response.status_code} {response.text[:_SHOWN_CHARACTERS]}")
    if not response.is_success:
        raise SystemExit(f"{url} did not take the delivery. {_advice(response.status_code, webhook.name)}")
    # With --url, the record can be in a database that this machine has no access to.
    with contextlib.suppress(SQLAlchemyError, MalformedError):
        read = read_delivery(webhook, request, sent_at)
        if not isinstance(read, Handshake):
            give_up_at = time.monotonic() + PATIENCE_SECONDS
            for delivery in read[:_SHOWN_DELIVERIES] if isinstance(read, list) else [read]:
                _explain(delivery, sent_at, give_up_at)


def _record_unsent(webhook: Webhook, request: Request) -> None:
    """Do what the endpoint would have done with a request that only its sender can sign."""
    with database() as session:
        if state_of(webhook.name, session=session) is WebhookState.DISABLED:
            raise SystemExit(why_disabled(webhook.name))
        session.rollback()  # On SQLite, a reader would hold up the write.
        sent_at = timezone.utcnow()
        try:
            read = read_delivery(webhook, request, sent_at)
        except MalformedError as error:
            raise SystemExit(str(error)) from None
        deliveries = [] if isinstance(read, Handshake) else read if isinstance(read, list) else [read]
        receipts = process_deliveries(deliveries)
    for delivery, receipt in zip(deliveries, receipts, strict=True):
        say(f"Only {webhook.source.signed_by} can sign it, so it was recorded directly: {receipt.outcome}")
        _explain(delivery, sent_at, time.monotonic() + PATIENCE_SECONDS)


def _advice(status: int, name: str) -> str:
    if status in (404, 405):  # Without this package, Airflow's UI has the path, and takes no POST.
        with contextlib.suppress(SQLAlchemyError):
            if state_of(name) is WebhookState.DISABLED:
                return why_disabled(name)
        return (
            f"That server does not serve {name!r}. Run `airflow webhooks enable {name}` in its environment, "
            "or give the right address with --url."
        )
    if status == 401:
        return (
            f"The server has another secret for {connection_id(name)} than this shell has, or a proxy "
            f"changed the request. Look for AIRFLOW_CONN_{connection_id(name).upper()} in both "
            f"environments. A changed secret can take {get_settings().connection_cache_ttl:g} s to reach "
            "the server."
        )
    if status == 503:
        with contextlib.suppress(SQLAlchemyError), create_session(scoped=False) as session:
            if not is_migrated(session=session):
                return NOT_MIGRATED
        return (
            f"The server cannot use its database, or the connection {connection_id(name)}. Its log names the "
            f"cause, as does `airflow webhooks check {name}` in its environment."
        )
    if 300 <= status < 400:
        return "Senders follow no redirect. Give the final address with --url, and at the sender."
    return {
        400: "Mend the body or the event, as the answer says.",
        413: "Send fewer events, or raise max_body_bytes or the proxy's limit.",
        429: "Wait a minute, or raise [webhooks] rate_limit_per_minute.",
    }.get(status, "See the logs of the API server, and of any proxy in front of it.")


def _explain(delivery: Delivery, sent_at: datetime, give_up_at: float) -> None:
    row = inbound_delivery.c
    with create_session(scoped=False) as session:
        [delivery] = tell_alerts_apart([delivery], session=session)
        is_alike = row.webhook == delivery.webhook, row.repeat_key == delivery.repeat_key
        query = select(row.id, row.outcome).where(*is_alike)
        if delivery.repeat_key is None:
            query = query.where(row.event == delivery.description.event, row.received_at >= sent_at)
        record = session.execute(query.order_by(row.id).limit(1)).first()
    if not record:
        return
    record_id, outcome = record
    if outcome == Outcome.EARLY:
        say(f'The outcome "early" is no error. {MEANING_OF_EARLY}')
    findings = _settled_findings(record_id, give_up_at)
    print_findings(findings)
    runs = dict.fromkeys(
        run_url(f.dag_id, f.run_id) for f in findings if f.happened and f.dag_id and f.run_id
    )
    for line in ("", "Runs", *(f"  {url}" for url in runs)) if runs else ():
        say(line)
    say()
    say(f"To see how it goes on, run `airflow webhooks explain record:{record_id}`.")


def _settled_findings(record_id: int, give_up_at: float) -> list[Finding]:
    while True:
        with create_session(scoped=False) as session:
            findings = with_replay_advice(
                explain_stored(record_id, session=session), record_id, session=session
            )
        if time.monotonic() >= give_up_at or not any(one.reason in _ABOUT_TO_HAPPEN for one in findings):
            return findings
        time.sleep(_LOOK_SECONDS)

"""From what was typed to a webhook and a signed request. A mistake ends the command with its cause."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from airflow import settings
from airflow.configuration import conf
from airflow.exceptions import AirflowConfigException

from airflow_webhooks.core.connections.exports import read_export, request_arguments
from airflow_webhooks.core.connections.loading import WebhookError, load_webhook
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.sources.base import Header
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.steering.times import parse_time
from airflow_webhooks.shared.naming import check_webhook_name

_HEADER = re.compile(r"\s*([\w-]+)\s*:(.*)", re.ASCII)


def webhook_name(typed: str) -> str:
    try:
        return check_webhook_name(typed)
    except ValueError as error:
        raise SystemExit(str(error)) from None


def webhook_named(name: str) -> Webhook:
    try:
        return load_webhook(name)
    except (WebhookError, AirflowConfigException) as error:
        raise SystemExit(str(error)) from None


def time_typed(option: str, typed: str) -> datetime:
    try:
        return parse_time(typed, settings.TIMEZONE)
    except ValueError as error:
        raise SystemExit(f"{option}: {error}") from None


def signed_request(webhook: Webhook, args: Namespace, body: bytes | None = None) -> Request:
    """Use ``--data`` and ``--event``, and ``--delivery-id`` and ``--header`` if the command has them."""
    body = read_data(args.data) if body is None else body
    given: dict[str, Any] = {
        "event": args.event,
        "delivery_id": getattr(args, "delivery_id", None),
        "headers": dict(map(_header, getattr(args, "header", None) or ())),
    }
    try:
        exported = read_export(body)
        given = request_arguments(exported, webhook, **given) if exported else given | {"body": body}
        request = webhook.signed_request(**given)
    except MalformedError as error:
        raise SystemExit(str(error)) from None
    place = webhook.source.event_at
    if isinstance(place, Header) and not request.header(*place.names):
        raise SystemExit(f"This sender names the event in the {place}. Give it with --event.")
    return request


def read_data(data: str) -> bytes:
    if not data.startswith("@"):
        return os.fsencode(data)
    try:
        return sys.stdin.buffer.read() if data == "@-" else Path(data[1:]).expanduser().read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read {data[1:]}: {error.strerror}.") from None


def _header(typed: str) -> tuple[str, str]:
    if not (match := _HEADER.fullmatch(typed)):
        raise SystemExit(f"--header {typed!r} is not of the form 'Name: value'.")
    return match[1], match[2]


def run_url(dag_id: str, run_id: str) -> str:
    return f"{_whole_address().rstrip('/')}/dags/{quote(dag_id, safe='')}/runs/{quote(run_id, safe='')}"


def _whole_address(address: str | None = None) -> str:
    address = address or conf.get("api", "base_url", fallback="") or "/"
    if address.startswith("/"):
        scheme = "https" if conf.get("api", "ssl_cert", fallback="") else "http"
        host = conf.get("api", "host", fallback="")
        host = "localhost" if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        address = f"{scheme}://{host}:{conf.get('api', 'port')}{address}"
    elif "://" not in address:
        address = f"http://{address}"
    return address


def webhook_url(name: str, address: str | None = None) -> str:
    """Return where a webhook is served, at this address or else at this Airflow's."""
    address = _whole_address(address)
    try:
        url = urlsplit(address)
    except ValueError as error:
        raise SystemExit(f"{address} is no URL: {error}.") from None
    if (path := url.path.rstrip("/")).endswith(f"/webhooks/{name}"):
        return address
    return url._replace(path=f"{path.removesuffix('/webhooks')}/webhooks/{name}").geturl()

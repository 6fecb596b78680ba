"""``airflow webhooks send-test``."""

from __future__ import annotations

import os
from argparse import Namespace

import httpx
from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import signed_request, webhook_named, webhook_url

TIMEOUT_SECONDS = 30


@providers_configuration_loaded
def send_test(args: Namespace) -> None:
    webhook = webhook_named(args.name)
    request = signed_request(webhook, args)
    url = webhook_url(webhook.name, args.url)
    headers = [(os.fsencode(name), os.fsencode(value)) for name, value in request.headers.items()]
    try:
        response = httpx.post(url, content=request.body, headers=headers, timeout=TIMEOUT_SECONDS)
    except httpx.LocalProtocolError:  # Its text quotes the header, which may hold the secret.
        raise SystemExit("The event, the delivery id or a header holds a line break. Remove it.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SystemExit(
            f"Nothing answered at {url} ({error}). Start the API server, or give its address with --url."
        ) from None
    print(response.status_code, response.text)
    if not response.is_success:
        raise SystemExit(f"{url} did not take the delivery. The API server's log names the cause.")

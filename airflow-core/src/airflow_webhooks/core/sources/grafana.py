"""Grafana's alerting, whose body is Alertmanager's and which can also sign it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from airflow_webhooks.core.sources.alertmanager import Alertmanager
from airflow_webhooks.core.sources.base import IS_TEST, Options
from airflow_webhooks.core.sources.configured import HeaderName
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import text_at
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import (
    Password,
    hmac_sha256,
    require_fresh,
    require_match,
    required_header,
    timestamp_now,
)


class GrafanaOptions(Options):
    signature_header: HeaderName = "X-Grafana-Alerting-Signature"
    timestamp_header: HeaderName | None = None


@dataclass(frozen=True)
class _Signature:
    header: str
    timestamp_header: str | None

    def _signature(self, request: Request, secret: str, timestamp: str | None) -> str:
        return hmac_sha256(secret, [f"{timestamp}:" if timestamp else "", request.body]).hex()

    def verify(self, request: Request, secret: str) -> None:
        if not self.timestamp_header and not request.header(self.header):
            Password().verify(request, secret)
            return
        offered = required_header(request, self.header).lower()
        timestamp = self.timestamp_header and required_header(request, self.timestamp_header)
        require_match(self._signature(request, secret, timestamp), [offered])
        if timestamp:
            require_fresh(timestamp)

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        if not self.timestamp_header:
            return {self.header: self._signature(request, secret, None)}
        now = timestamp_now()
        return {self.timestamp_header: now, self.header: self._signature(request, secret, now)}


class Grafana(Alertmanager):
    options_model = GrafanaOptions

    def __init__(self, options: GrafanaOptions) -> None:
        super().__init__(options)
        self.signature = _Signature(options.signature_header, options.timestamp_header)

    def describe(self, event: str, payload: Payload) -> Description:
        about = super().describe(event, payload)
        is_test = about.path == "TestAlert" and text_at(payload, "labels.instance") in ("Grafana", None)
        return replace(about, ignored_because=IS_TEST) if is_test else about

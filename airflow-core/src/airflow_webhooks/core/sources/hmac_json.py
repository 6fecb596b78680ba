"""Any sender that signs the body with HMAC-SHA256."""

from __future__ import annotations

from typing import Literal

from airflow_webhooks.core.sources.configured import ConfiguredSource, EventRequired, HeaderName
from airflow_webhooks.core.sources.signatures import BodySignature


class HmacOptions(EventRequired):
    signature_header: HeaderName
    signature_prefix: str = ""
    signature_encoding: Literal["hex", "base64"] = "hex"


class HmacJson(ConfiguredSource):
    options_model = HmacOptions

    def __init__(self, options: HmacOptions) -> None:
        super().__init__(options)
        self.signature = BodySignature(
            options.signature_header, options.signature_prefix, options.signature_encoding
        )

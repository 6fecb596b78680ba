"""Any sender that can only put the secret itself in a header."""

from __future__ import annotations

from airflow_webhooks.core.sources.configured import ConfiguredSource, EventRequired, HeaderName
from airflow_webhooks.core.sources.signatures import Token


class TokenOptions(EventRequired):
    token_header: HeaderName
    token_prefix: str = ""


class TokenHeader(ConfiguredSource):
    options_model = TokenOptions

    def __init__(self, options: TokenOptions) -> None:
        super().__init__(options)
        self.signature = Token(options.token_header, options.token_prefix)

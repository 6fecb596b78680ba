"""Any sender that can only put the secret itself in a header or the URL."""

from __future__ import annotations

from airflow_webhooks.core.sources.configured import ConfiguredSource, EventRequired, HeaderName
from airflow_webhooks.core.sources.signatures import Password, Token


class TokenOptions(EventRequired):
    token_header: HeaderName | None = None
    token_prefix: str = ""


class TokenHeader(ConfiguredSource):
    options_model = TokenOptions

    def __init__(self, options: TokenOptions) -> None:
        super().__init__(options)
        header = options.token_header
        self.signature = Token(header, options.token_prefix) if header else Password(in_url=("token",))

"""Correlation keys: what a delivery is about."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_webhooks.shared.digests import digest


def key_digest(text: str) -> str:
    """Digest a key for an index. It ignores letter case, so it finds candidates and decides nothing."""
    return digest(text.lower())


@dataclass(frozen=True)
class CorrelationKey:
    text: str
    caseless_prefix: int = 0
    """How many leading characters are a repository's path, in which code hosts ignore letter case."""
    stable: str | None = None
    """The whole key, spelled with the sender's id that survives a rename or a move, such as ``7#42``."""

    @property
    def digest(self) -> str:
        return key_digest(self.text)

    def matches(self, text: str) -> bool:
        cut = self.caseless_prefix
        return text[cut:] == self.text[cut:] and text[:cut].lower() == self.text[:cut].lower()

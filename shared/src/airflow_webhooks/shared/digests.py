"""Short fixed-width stand-ins for text, which index and compare alike on every database."""

from __future__ import annotations

import hashlib
import json

DIGEST_LENGTH = 32


def digest(*parts: object) -> str:
    """Digest JSON-ready values. Digests are stored, so changing this takes a migration."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:DIGEST_LENGTH]

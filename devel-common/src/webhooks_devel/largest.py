"""A webhook, its deliveries and a Dag's arguments, in which everything is as large as the limits allow."""

from __future__ import annotations

import random
import string
from typing import Any

from airflow_webhooks.shared.keys import MAX_PARTS, PART_LENGTH
from airflow_webhooks.shared.limits import (
    CONF_KEY_LENGTH,
    DELIVERY_ID_LENGTH,
    EVENT_LENGTH,
    PATH_SEGMENTS,
    TEXT_LENGTH,
    TOPIC_LENGTH,
    WEBHOOK_NAME_LENGTH,
)
from airflow_webhooks.shared.predicates import GLOB_LENGTH, Glob, Not, Present

_EMOJI = [chr(code) for code in range(0x1F300, 0x1F600)]


def text(length: int, seed: object, alphabet: Any = _EMOJI) -> str:
    """Text that no database can compress, by default of four bytes a character."""
    return "".join(random.Random(str(seed)).choices(alphabet, k=length))


def _word(length: int, seed: object) -> str:
    return text(length, seed, string.ascii_lowercase + string.digits)


WEBHOOK = _word(WEBHOOK_NAME_LENGTH, "webhook")
EVENT = _word(EVENT_LENGTH, "event")
KEY_NAMES = [f"part{n}" for n in range(MAX_PARTS)]
CORRELATION_KEY = text(TEXT_LENGTH, "key")
TAGS = [text(TEXT_LENGTH, n) for n in range(100)]
EXTRA = {
    "source_type": "hmac_json",
    "signature_header": "X-Signature",
    "event_field": "kind",
    "path_field": "path",
    "delivery_id_field": "id",
    "correlation_key_field": "key",
    "attribute_paths": {name: name for name in (*KEY_NAMES, "tags", "status")},
}

# Its first segments are as long as a topic can have them.
_FOLDER = "".join(f"{_word(29, n)}/" for n in range(PATH_SEGMENTS - 2))
_FOLDER += _word(TOPIC_LENGTH - len(f"{WEBHOOK}/{_FOLDER}/*/{EVENT}"), "folder")
PATH = f"{_FOLDER}/{_word(TEXT_LENGTH - len(_FOLDER) - 1, 'file')}"
TOPIC = f"{WEBHOOK}/{_FOLDER}/*/{EVENT}"


def payload(status: str) -> dict[str, Any]:
    nested: Any = "bottom"
    for _ in range(39):
        nested = {"a": nested}
    fields = {"kind": EVENT, "id": text(DELIVERY_ID_LENGTH, status), "path": PATH, "key": CORRELATION_KEY}
    parts = {name: text(PART_LENGTH, name) for name in KEY_NAMES}
    return fields | parts | {"status": status, "tags": TAGS, "a": nested}


def match(status: str) -> dict[str, Any]:
    return {
        "status": status,
        "tags": TAGS,
        "part0": Glob("?" * GLOB_LENGTH),
        "path": Not(Glob("*_" * (GLOB_LENGTH // 2))),
        "$" + ".a" * (TEXT_LENGTH // 2 - 1) + "a": Not(Present()),
    }


def dag_arguments() -> dict[str, Any]:
    """A delivery with the status ``started`` starts the Dag, and one with ``stopped`` cancels its run."""
    from airflow_webhooks.sdk import WebhookMatch, WebhookTopic

    conf_key = text(CONF_KEY_LENGTH, "conf")
    return {
        "schedule": WebhookTopic(TOPIC, match=match("started"), key=KEY_NAMES),
        "cancel_on": WebhookMatch(
            WEBHOOK, events=[EVENT], match=match("stopped"), key=KEY_NAMES, correlation_key_conf=conf_key
        ),
    }

"""The names of webhooks, and the topic names that a delivery offers and a Dag schedules on."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

from airflow_webhooks.shared.limits import TOPIC_LENGTH, WEBHOOK_NAME_LENGTH

TOPIC_GROUP = "webhook"
UNKNOWN_WEBHOOK = "other"
"""Stands in metrics for every name that is not served."""

_WEBHOOK_NAME = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{WEBHOOK_NAME_LENGTH - 1}}}")
_UNPRINTABLE = re.compile("[^ -~]")


def check_webhook_name(name: object) -> str:
    if not isinstance(name, str) or not _WEBHOOK_NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a webhook name. Use 1 to {WEBHOOK_NAME_LENGTH} lower-case letters, digits, "
            "'-' and '_', starting with a letter or digit, such as 'github'."
        )
    if name == UNKNOWN_WEBHOOK:
        raise ValueError(f"The webhook name {name!r} is reserved for metrics. Choose another.")
    return name


def connection_id(webhook: str) -> str:
    return f"webhook_{webhook}"


def fold(segment: str) -> str:
    """Spell a segment as topic names hold it: in printable ASCII, which is all that an asset's URI takes."""
    plain = _UNPRINTABLE.sub("", unicodedata.normalize("NFKD", segment))
    return "/".join(filter(str.strip, plain.split("/"))).strip()


def _path_segments(path: str | None) -> list[str]:
    return list(filter(None, map(fold, (path or "").split("/"))))


def offered_topics(
    webhook: str, path: str | None, kinds: Iterable[Sequence[str]], *, caseless_path: bool = False
) -> list[str]:
    """Return every topic name that a delivery offers. A caseless path is offered in lower case too."""
    segments = _path_segments(path)
    scopes = [segments, *([*segments[:depth], "*"] for depth in reversed(range(len(segments))))]
    if caseless_path:
        scopes += [[segment.lower() for segment in scope] for scope in scopes]
    names = []
    for kind in kinds:
        folded = list(map(fold, kind))
        depth = folded.index("") if "" in folded else len(folded)
        names += ["/".join([webhook, *scope, *folded[: n + 1]]) for n in range(depth) for scope in scopes]
    return [name for name in dict.fromkeys(names) if len(name) <= TOPIC_LENGTH]


def topic_from_parts(webhook: str, path: str | None, kind: Sequence[str]) -> str:
    """Return the name for a path and a kind, or raise if no delivery can offer it."""
    segments = _path_segments(path)
    if path and not segments:
        raise ValueError(f"The path {path!r} has no ASCII letters or digits. Use '*' for any path.")
    if any("*" in segment for segment in segments[:-1]) or "*" in "".join(segments[-1:]).removeprefix("*"):
        raise ValueError(f"In the path {path!r}, '*' must be the whole last segment, as in 'my-org/*'.")
    for segment in kind:
        if segment.strip() == "*":
            raise ValueError("'*' stands only for a path. To take any action or detail, leave it out.")
        if not fold(segment):
            raise ValueError(
                f"{segment!r} is empty once folded to ASCII, so no topic has it. Leave it out, and test "
                "for it in the Dag."
            )
    return _within_limit("/".join([check_webhook_name(webhook), *segments, *map(fold, kind)]))


def topic_from_name(name: str) -> str:
    """Return a whole name as deliveries spell it, or raise if no delivery can offer it."""
    webhook, _, rest = name.strip().strip("/").partition("/")
    check_webhook_name(webhook)
    segments = rest.split("/")
    if fold(rest) != rest:
        segments = list(map(fold, segments))
    if not all(segments):
        raise ValueError(
            f"No delivery offers {name!r}: it has a segment that is empty, or has nothing in ASCII. "
            "A topic reads like 'github/my-org/web/pull_request/labeled'."
        )
    if segments[-1] == "*" or segments.count("*") > 1:
        raise ValueError(
            f"No delivery offers {name!r}: one '*' can end the path, and the event follows it, as in "
            "'github/my-org/*/pull_request'. To take any action or detail, leave it out."
        )
    return _within_limit("/".join([webhook, *segments]))


def _within_limit(name: str) -> str:
    if len(name) > TOPIC_LENGTH:
        raise ValueError(f"A topic has at most {TOPIC_LENGTH} characters, and this one has {len(name)}.")
    return name

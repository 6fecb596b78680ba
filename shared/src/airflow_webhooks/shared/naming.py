"""The names of webhooks, and the topic names that a delivery offers and a Dag schedules on."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import unquote

from airflow_webhooks.shared.limits import OFFERED_TOPIC_LENGTH, TOPIC_LENGTH, WEBHOOK_NAME_LENGTH

TOPIC_GROUP = "webhook"
UNKNOWN_WEBHOOK = "other"
"""Stands in metrics and counts of refusals for every name that is not known."""
CALLBACKS = "_callback"
"""Stands for the webhook of every callback: in its URL, its wait and its record. No webhook has this name."""

_WEBHOOK_NAME = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{WEBHOOK_NAME_LENGTH - 1}}}")
_BLANKS = " \t\r\n"
# Matches what is not printable ASCII, and any slash that would leave an empty segment.
_NEEDS_ESCAPE = re.compile(r"[^ -~]|\A/|/(?=/|\Z)")
# Matches only the escapes that we write ourselves, so that a label such as "100%" stays as it is.
_READS_AS_ESCAPE = re.compile("%(?=[0189A-F][0-9A-F]|2[5F]|7F)")
_NORMALIZES_TO_ASCII = re.compile("[\u037e\u1fef\u212a]")


def check_webhook_name(name: object) -> str:
    if not isinstance(name, str) or not _WEBHOOK_NAME.fullmatch(name):
        raise ValueError(
            f"{name!r:.100} is not a webhook name. Use 1 to {WEBHOOK_NAME_LENGTH} lower-case letters, "
            "digits, '-' and '_', starting with a letter or digit, such as 'github'."
        )
    if name == UNKNOWN_WEBHOOK:
        raise ValueError(f"The webhook name {name!r} is reserved for metrics. Choose another.")
    return name


def is_webhook_name(name: str) -> bool:
    return bool(_WEBHOOK_NAME.fullmatch(name)) and name != UNKNOWN_WEBHOOK


def connection_id(webhook: str) -> str:
    return f"webhook_{webhook}"


def _escape(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass"))


def spell(segment: str) -> str:
    """Spell a sender's text as topic names hold it: in printable ASCII, as MySQL's table of assets needs."""
    return _spell_typed(_READS_AS_ESCAPE.sub("%25", segment))


def _spell_typed(segment: str) -> str:
    """Spell an author's text. Escapes are kept, as the author may have copied them from a topic's name."""
    text = unicodedata.normalize("NFC", _NORMALIZES_TO_ASCII.sub(_escape, segment.strip(_BLANKS)))
    return _NEEDS_ESCAPE.sub(_escape, text)


def readable(name: str) -> str:
    """Return a topic's name as people would type it."""
    plain = unquote(name, errors="replace")
    return plain if plain.isprintable() and "%2F" not in name and _spell_typed(plain) == name else name


def _path_segments(path: str | None, spelling: Callable[[str], str]) -> list[str]:
    return list(filter(None, map(spelling, (path or "").split("/"))))


def offered_topics(
    webhook: str,
    path: str | None,
    kinds: Iterable[Sequence[str]],
    *,
    caseless_path: bool = False,
    path_is_folder: bool = False,
) -> list[str]:
    """Return every topic name that a delivery offers. A caseless path is offered in lower case too."""
    scopes: list[list[str]] = []
    for spelling in (path, path.lower()) if path and caseless_path else (path,):
        segments = _path_segments(spelling, spell)
        # A folder's own contents count as under the folder, so 'bucket/*' takes the files at the bucket's
        # top.
        depths = len(segments) + (path_is_folder and segments[-1:] != ["*"])
        scopes += [segments, *([*segments[:depth], "*"] for depth in reversed(range(depths)))]
    names = []
    for kind in kinds:
        parts = list(map(spell, kind))
        depth = parts.index("") if "" in parts else len(parts)
        names += ["/".join([webhook, *scope, *parts[: n + 1]]) for n in range(depth) for scope in scopes]
    return [name for name in dict.fromkeys(names) if len(name) <= OFFERED_TOPIC_LENGTH]


def topic_from_parts(webhook: str, path: str | None, kind: Sequence[str]) -> str:
    """Return the name for a path and a kind, or raise if no delivery can offer it."""
    segments = _path_segments(path, _spell_typed)
    if path and not segments:
        raise ValueError(f"The path {path!r} is empty. Use '*' for any path.")
    if any("*" in segment for segment in segments[:-1]) or "*" in "".join(segments[-1:]).removeprefix("*"):
        raise ValueError(f"In the path {path!r}, '*' must be the whole last segment, as in 'my-org/*'.")
    for segment in kind:
        if segment.strip() == "*":
            raise ValueError("'*' stands only for a path. To take any action or detail, leave it out.")
        if not _spell_typed(segment):
            raise ValueError(f"{segment!r} is empty, so no topic has it. To take any, leave it out.")
    return _within_limit("/".join([check_webhook_name(webhook), *segments, *map(_spell_typed, kind)]))


def topic_from_name(name: str, limit: int = TOPIC_LENGTH) -> str:
    """Return a whole name as deliveries spell it, or raise if no delivery can offer it."""
    webhook, _, rest = name.strip(_BLANKS).strip("/").partition("/")
    check_webhook_name(webhook)
    segments = rest.split("/")
    if not all(segments):
        raise ValueError(
            f"No delivery offers {name!r}: it has a segment that is empty. "
            "A topic reads like 'github/my-org/web/pull_request/labeled'."
        )
    if segments[-1] == "*" or segments.count("*") > 1:
        raise ValueError(
            f"No delivery offers {name!r}: one '*' can end the path, and the event follows it, as in "
            "'github/my-org/*/pull_request'. To take any action or detail, leave it out."
        )
    return _within_limit(f"{webhook}/{_spell_typed(rest)}", limit)


def _within_limit(name: str, limit: int = TOPIC_LENGTH) -> str:
    if len(name) > limit:
        raise ValueError(f"A topic has at most {limit:,} characters, and {name[:60]}… has {len(name):,}.")
    return name

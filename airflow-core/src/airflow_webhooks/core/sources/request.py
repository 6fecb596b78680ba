"""A request as a sender made it, and the two ways in which one can be wrong."""

from __future__ import annotations

import binascii
from collections.abc import Mapping
from functools import cached_property

_FORM_FIELD = b"payload="


class NotVerifiedError(Exception):
    """The request does not prove who sent it. The message, for the log, quotes nothing that was sent."""


class MalformedError(ValueError):
    """The request cannot be read as a delivery. The message goes back to the sender."""


class Request:
    def __init__(self, headers: Mapping[str, str], body: bytes) -> None:
        self.headers = {name.lower(): value.strip() for name, value in headers.items()}
        self.body = body

    def header(self, *names: str) -> str | None:
        """Return the first of these headers that has a value."""
        for name in names:
            if value := self.headers.get(name.lower()):
                return value
        return None

    @cached_property
    def document(self) -> bytes:
        """
        The JSON text: the body, or the ``payload`` field if the body is such a form.

        No signature covers ``Content-Type`` and no JSON starts as that form does, so the body alone decides.
        """
        if not self.body.startswith(_FORM_FIELD):
            return self.body
        return _unquote(self.body[len(_FORM_FIELD) :].partition(b"&")[0])


def _unquote(field: bytes) -> bytes:
    # Quoted-printable is percent-encoding with another escape character, and its decoder is written in C.
    # urllib's makes an object per escape, which a form of JSON has every few bytes.
    plain = binascii.a2b_qp(field.replace(b"=", b"=3D").replace(b"%", b"=").replace(b"+", b" "))
    if len(plain) != len(field) - 2 * field.count(b"%"):
        raise MalformedError("The form's payload field has a '%' that starts no escape. URL-encode the JSON.")
    return plain

"""A request as a sender made it, and the errors for which a request is refused."""

from __future__ import annotations

import binascii
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from urllib.parse import unquote, unquote_plus

_FORM_FIELD = b"payload="
_SLICE_BYTES = 64 * 1024


class NotVerifiedError(Exception):
    """The request does not prove who sent it. The message, for the log, quotes nothing that was sent."""


class MalformedError(ValueError):
    """The request cannot be read as a delivery. The message goes back to the sender."""

    status = 400


class FetchError(Exception):
    """A request of ours to the sender failed. The message, for the log, quotes nothing that was sent."""


class Request:
    def __init__(self, headers: Mapping[str, str], body: bytes, query: bytes = b"") -> None:
        self.headers = {name.lower(): value.strip() for name, value in headers.items()}
        self.body = body
        self._query = query

    def parameters(self, *names: str) -> list[str]:
        """
        Return each named query parameter's last value twice: with ``+`` as itself, and as a space.

        People paste secrets into URLs without encoding them.
        """
        given = dict(pair.partition("=")[::2] for pair in self._query.decode(errors="replace").split("&"))
        return [read(given[name]) for name in names if name in given for read in (unquote, unquote_plus)]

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

        The body alone decides which it is, because no signature covers ``Content-Type``, and no JSON starts
        with ``payload=``.
        """
        return b"".join(self.document_pieces())

    def document_pieces(self) -> Iterable[bytes]:
        """Give ``document`` without copying all of it, for a signature that covers the JSON in a form."""
        return (
            map(_unquote, _slices_of_field(self.body)) if self.body.startswith(_FORM_FIELD) else [self.body]
        )


def _slices_of_field(form: bytes) -> Iterator[bytes]:
    start, end = len(_FORM_FIELD), form.find(b"&") if b"&" in form else len(form)
    while (stop := start + _SLICE_BYTES) < end:
        if (escape := form.rfind(b"%", stop - 2, stop)) >= 0:
            stop = escape
        yield form[start:stop]
        start = stop
    yield form[start:end]


def _unquote(field: bytes) -> bytes:
    # Quoted-printable is percent-encoding with another escape character, and its decoder is written in C.
    # urllib's makes an object per escape, which a form of JSON has every few bytes.
    plain = binascii.a2b_qp(field.replace(b"=", b"=3D").replace(b"%", b"=").replace(b"+", b" "))
    if len(plain) != len(field) - 2 * field.count(b"%"):
        raise MalformedError("The form's payload field has a '%' that starts no escape. URL-encode the JSON.")
    return plain

"""The base class of sources. Another package can subclass ``Source`` and name it in an entry point."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import fitted, is_json_path, pick, shorten, text_at
from airflow_webhooks.core.sources.known import Known
from airflow_webhooks.core.sources.payloads import Payload, parse_form, parse_json
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.shared.limits import DELIVERY_ID_LENGTH
from airflow_webhooks.shared.paths import compile_path


class Signature(Protocol):
    def verify(self, request: Request, secret: str) -> None:
        """Raise ``NotVerifiedError`` unless a holder of the secret made the request."""

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        """Return the headers that make the request verify."""


class Header:
    """The header from which to read an event or an id. Further names are tried in turn."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __str__(self) -> str:
        return f"{self.names[0]} header"

    def read(self, request: Request, payload: Payload) -> str | None:
        return request.header(*self.names)


class Field:
    """The payload field from which to read an event or an id. Further paths are tried in turn."""

    def __init__(self, *paths: str) -> None:
        self.paths = paths

    def __str__(self) -> str:
        return f"{self.paths[0]} field"

    def read(self, request: Request, payload: Payload) -> str | None:
        return text_at(payload, *self.paths)


class Fields:
    """An id that is joined from several fields. If any of ``paths`` is missing, the delivery has no id."""

    def __init__(self, *paths: str, optional: tuple[str, ...] = ()) -> None:
        self.paths = paths
        self.optional = optional

    def read(self, request: Request, payload: Payload) -> str | None:
        parts = [text_at(payload, path) or "" for path in (*self.paths, *self.optional)]
        if not all(parts[: len(self.paths)]):
            return None
        joined = ",".join(part.replace("\\", "\\\\").replace(",", "\\;") for part in parts)
        return fitted(joined.rstrip(","), DELIVERY_ID_LENGTH)


class Constant:
    """The event of a sender that names none."""

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, request: Request, payload: Payload) -> str:
        return self.name


@dataclass(frozen=True)
class Handshake:
    """A request that only tests the endpoint. It gets this answer, and nothing is recorded."""

    answer: dict[str, Any]
    confirm: Callable[[], None] | None = None
    """The endpoint calls it before it answers. It can raise ``FetchError``."""


IS_TEST = "It is the sender's test of the webhook."
SENDERS_TEST = Handshake({"detail": IS_TEST})


class Options(BaseModel):
    """Extras of a connection. A connection URI turns ``123`` into a number, so numbers count as text."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _check_field(path: str) -> str:
    if is_json_path(path):
        compile_path(path)
    return path


FieldPath = Annotated[Name, AfterValidator(_check_field)]
"""A dotted path or a JSONPath."""


def from_json_text(option: object) -> object:
    """Read an option that is a list or a mapping, which forms and some secrets backends hold as text."""
    return json.loads(option) if isinstance(option, str) else option


def from_list_text(option: object) -> object:
    """Read an option that is a list of words, given as JSON or separated by commas or spaces."""
    if isinstance(option, str) and not option.lstrip().startswith("["):
        return option.replace(",", " ").split()
    return from_json_text(option)


class Source(ABC):
    options_model: ClassVar[type[Options]] = Options

    signature: Signature
    signed_by: ClassVar[str | None] = None
    """
    The company that signs with its own private key, such as ``"Amazon"``, or None for a shared secret.

    If this is set, the connection has no secret, and ``verify`` may fetch public keys.
    """
    event_at: Header | Field | Constant
    delivery_id_at: Header | Field | Fields | None = None
    attribute_names: frozenset[str] = frozenset()
    """Every attribute that ``describe`` can give, besides ``event``."""
    known = Known()
    """The events and values that the sender is known to use. A Dag that names another gets a warning."""
    secret_fields: tuple[str, ...] = ()
    """Paths of the payload fields that are masked before the payload is described or stored."""
    summary_fields: tuple[str, ...] = ()
    """Paths of the fields in a payload's summary. By default, the top-level fields that hold plain values."""
    takes_flat_forms = False
    consents_to_origins = False
    """Whether to answer the ``OPTIONS`` request with which a CloudEvents sender asks permission to send."""
    success_status = 202
    rate_limit_status = 429
    events_answered_empty: frozenset[str] = frozenset()
    """Events that get an empty answer, because the sender would show the answer's body to a person."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def describe(self, event: str, payload: Payload) -> Description:
        """Say what a verified delivery is about. The caller adds the delivery id."""

    def check_secret(self, secret: str) -> None:  # noqa: B027
        """Raise ``ValueError`` if the sender cannot have issued this secret."""

    def is_unsigned_test(self, request: Request) -> bool:
        """Tell whether to answer 200, and do nothing, without verifying the request."""
        return False

    def as_sent_now(self, body: bytes) -> bytes:
        """For a test delivery, bring a time of sending that is in the body up to date."""
        return body

    def unpack(self, request: Request) -> Payload | list[Payload] | Handshake:
        """Return a verified request's payload, or a list of payloads if the request holds several events."""
        payload = self.parse(request)
        return self.handshake(payload) or payload

    def pack(self, payload: Payload) -> Payload | list[Payload]:
        """Undo ``unpack``: wrap one delivery's payload into a body. A whole body is returned unchanged."""
        return payload

    def unsigned_headers(self, about: Description) -> dict[str, str]:
        """Undo ``add_unsigned``: return the headers that a recorded delivery came with."""
        return {}

    def is_flat_form(self, request: Request) -> bool:
        # curl labels JSON as a form unless told otherwise, so the label alone does not make one.
        return (
            self.takes_flat_forms
            and "x-www-form-urlencoded" in (request.header("Content-Type") or "").lower()
            and request.document[:1].isalnum()
        )

    def parse(self, request: Request) -> Payload:
        return (parse_form if self.is_flat_form(request) else parse_json)(request.document)

    def handshake(self, payload: Payload) -> Handshake | None:
        return None

    def event(self, request: Request, payload: Payload) -> str:
        if event := self.event_at.read(request, payload):
            return event
        raise MalformedError(f"The {self.event_at}, which names the event, is missing or empty.")

    def delivery_id(self, request: Request, payload: Payload) -> str | None:
        return self.delivery_id_at.read(request, payload) if self.delivery_id_at else None

    def add_unsigned(self, about: Description, request: Request) -> Description:
        """Add what only the headers say. They may be unsigned, so this plays no part in detecting repeats."""
        return about

    def spell_event(self, event: str) -> str:
        """Return how deliveries spell the event that a Dag's author means by this name."""
        return event

    def signs_delivery_id(self, request: Request) -> bool:
        return isinstance(self.delivery_id_at, Field | Fields)

    def repeat_marks(self, request: Request) -> tuple[str, ...] | None:
        """
        Return the values, besides the body, that a repeat shares with the first copy of a delivery.

        They are used only if the delivery has no signed id and no event time. None means the delivery's id,
        and an empty tuple means that the body alone decides.
        """
        return None

    def as_resent(self, document: bytes) -> bytes:
        """
        Return the body as the sender would resend it, for senders that alter it. Repeats are found by this.
        """
        return document

    def can_have_key(self, event: str | None) -> bool:
        """Tell whether a delivery of this event can have a correlation key. ``None`` asks about any event."""
        return True

    def summarize(self, payload: Payload) -> Payload:
        if self.summary_fields:
            return pick(payload, self.summary_fields)
        return shorten({name: value for name, value in payload.items() if not isinstance(value, dict | list)})

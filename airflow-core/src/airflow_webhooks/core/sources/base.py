"""What every source is. Other packages subclass ``Source`` and name it in an entry point."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import is_json_path, pick, shorten, text_at
from airflow_webhooks.core.sources.known import Known
from airflow_webhooks.core.sources.payloads import Payload, parse_form, parse_json
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.shared.paths import compile_path


class Signature(Protocol):
    def verify(self, request: Request, secret: str) -> None:
        """Raise ``NotVerifiedError`` unless a holder of the secret made the request."""

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        """Return the headers that make the request verify."""


class Header:
    """A header in which a sender states something. Further names are other spellings of it."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __str__(self) -> str:
        return f"{self.names[0]} header"

    def read(self, request: Request, payload: Payload) -> str | None:
        return request.header(*self.names)


class Field:
    """A payload field in which a sender states something. Further paths are tried in turn."""

    def __init__(self, *paths: str) -> None:
        self.paths = paths

    def __str__(self) -> str:
        return f"{self.paths[0]} field"

    def read(self, request: Request, payload: Payload) -> str | None:
        return text_at(payload, *self.paths)


@dataclass(frozen=True)
class Handshake:
    """A request that only tests the endpoint. It gets this answer, and nothing is recorded."""

    answer: dict[str, Any]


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


class Source(ABC):
    options_model: ClassVar[type[Options]] = Options

    signature: Signature
    event_at: Header | Field
    delivery_id_at: Header | Field | None = None
    attribute_names: frozenset[str] = frozenset()
    """Every attribute that ``describe`` can give, besides ``event``."""
    known = Known()
    """The events and values that the sender is known to use. A Dag that names another gets a warning."""
    secret_fields: tuple[str, ...] = ()
    """Masked before the payload is described or stored."""
    summary_fields: tuple[str, ...] = ()
    """The short form of a payload. With none, it is the top level without objects and lists."""
    takes_flat_forms = False
    success_status = 202
    events_answered_empty: frozenset[str] = frozenset()
    """Events whose answer the sender would show to a person."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def describe(self, event: str, payload: Payload) -> Description:
        """Say what a verified delivery is about. The caller adds the delivery id."""

    def check_secret(self, secret: str) -> None:  # noqa: B027
        """Raise ``ValueError`` if the sender cannot have issued this secret."""

    def parse(self, request: Request) -> Payload:
        # curl labels JSON as a form unless told otherwise, so the label alone does not make one.
        if (
            self.takes_flat_forms
            and "x-www-form-urlencoded" in (request.header("Content-Type") or "").lower()
            and request.document[:1].isalnum()
        ):
            return parse_form(request.document)
        return parse_json(request.document)

    def handshake(self, payload: Payload) -> Handshake | None:
        return None

    def event(self, request: Request, payload: Payload) -> str:
        if event := self.event_at.read(request, payload):
            return event
        raise MalformedError(f"The {self.event_at}, which names the event, is missing or empty.")

    def spell_event(self, event: str) -> str:
        """Return how deliveries spell the event that a Dag's author means by this name."""
        return event

    def signs_delivery_id(self, request: Request) -> bool:
        return isinstance(self.delivery_id_at, Field)

    def repeat_marks(self, request: Request) -> tuple[str, ...] | None:
        """
        Return what copies of a delivery share besides its body, where it has no signed id and no event time.

        With None, that is its id.
        """
        return None

    def can_have_key(self, event: str | None) -> bool:
        """Tell whether a delivery of this event, or with None of any, can have a correlation key."""
        return True

    def summarize(self, payload: Payload) -> Payload:
        if self.summary_fields:
            return pick(payload, self.summary_fields)
        return shorten({name: value for name, value in payload.items() if not isinstance(value, dict | list)})

"""The base of sources whose connection says where a delivery has its event, id, key and attributes."""

from __future__ import annotations

from typing import Annotated, Self

import pydantic
from pydantic import BeforeValidator, StringConstraints, field_validator, model_validator

from airflow_webhooks.core.sources.base import (
    Constant,
    Field,
    FieldPath,
    Fields,
    Handshake,
    Header,
    Name,
    Options,
    Source,
    from_json_text,
    from_list_text,
)
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import (
    attributes,
    key_from,
    keys_of,
    pick,
    text_at,
    texts_at,
    time_at,
    value_at,
)
from airflow_webhooks.core.sources.payloads import Payload, events_from, parse_events
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.shared.limits import EVENT_LENGTH

HeaderName = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_.-]+$")]


class ConfiguredOptions(Options):
    event_field: FieldPath | None = None
    event_header: HeaderName | None = None
    event_name: Annotated[Name, StringConstraints(max_length=EVENT_LENGTH)] | None = None
    batch_field: FieldPath | None = None
    challenge_field: FieldPath | None = None
    success_status: int = pydantic.Field(202, ge=200, le=204)
    delivery_id_field: FieldPath | None = None
    delivery_id_fields: Annotated[tuple[FieldPath, ...], BeforeValidator(from_list_text)] = ()
    delivery_id_header: HeaderName | None = None
    path_field: FieldPath | None = None
    correlation_key_field: FieldPath | None = None
    occurred_at_field: FieldPath | None = None
    attribute_paths: Annotated[dict[Name, FieldPath], BeforeValidator(from_json_text)] = {}  # noqa: RUF012

    @field_validator("attribute_paths")
    @classmethod
    def _refuse_taken_names(cls, paths: dict[str, str]) -> dict[str, str]:
        if taken := sorted(paths.keys() & {"event", "path"}):
            raise ValueError(f"{taken[0]!r} comes from {taken[0]}_field. Choose another name")
        return paths

    @model_validator(mode="after")
    def _refuse_two_places(self) -> Self:
        for what, other in (("event", "name"), ("delivery_id", "fields")):
            given = [name for end in ("field", "header", other) if getattr(self, name := f"{what}_{end}")]
            if given[1:]:
                raise ValueError(f"set {given[0]} or {given[1]}, not both")
        return self


class EventRequired(ConfiguredOptions):
    @model_validator(mode="after")
    def _require_event(self) -> Self:
        if not (self.event_field or self.event_header or self.event_name):
            raise ValueError(
                "set event_field or event_header, to say where the event is named, or event_name"
            )
        return self


class ConfiguredSource(Source):
    options: ConfiguredOptions
    takes_flat_forms = True
    consents_to_origins = True
    default_occurred_at_field: str | None = None

    def __init__(self, options: ConfiguredOptions) -> None:
        super().__init__(options)
        constant = Constant(options.event_name) if options.event_name else None
        self.event_at = constant or _place(options.event_header, options.event_field) or self.event_at
        self.delivery_id_at = (
            _place(options.delivery_id_header, options.delivery_id_field) or self.delivery_id_at
        )
        if options.delivery_id_fields:
            self.delivery_id_at = Fields(*options.delivery_id_fields)
        self.success_status = options.success_status
        self.attribute_names = frozenset(options.attribute_paths) | (
            {"path"} if options.path_field else set()
        )

    def unpack(self, request: Request) -> Payload | list[Payload] | Handshake:
        body = self.parse(request) if self.is_flat_form(request) else parse_events(request.document)
        if isinstance(body, list):
            return body
        if (field := self.options.challenge_field) and (challenge := value_at(body, field)) is not None:
            return Handshake({keys_of(field)[-1]: challenge})
        if not (field := self.options.batch_field):
            return body
        if not isinstance(events := value_at(body, field), list):
            raise MalformedError(f"The {field} field, which holds the events, is missing or no list.")
        return events_from(events)

    def pack(self, payload: Payload) -> Payload | list[Payload]:
        field = self.options.batch_field
        # An array is a batch too, and needs nothing around it.
        return [payload] if field and not isinstance(value_at(payload, field), list) else payload

    def describe(self, event: str, payload: Payload) -> Description:
        options = self.options
        path = options.path_field and text_at(payload, options.path_field)
        time_field = options.occurred_at_field or self.default_occurred_at_field
        mapped = {name: texts_at(payload, place) for name, place in options.attribute_paths.items()}
        return Description(
            event=event,
            attributes=attributes(path=path, **mapped),
            path=path,
            kinds=((event,),),
            correlation_key=key_from(
                options.correlation_key_field and text_at(payload, options.correlation_key_field)
            ),
            occurred_at=time_at(payload, time_field) if time_field else None,
        )

    def can_have_key(self, event: str | None) -> bool:
        return bool(self.options.correlation_key_field)

    def summarize(self, payload: Payload) -> Payload:
        named = [value for name, value in self.options if value and name.endswith("_field")]
        return super().summarize(payload) | pick(payload, [*named, *self.options.attribute_paths.values()])


def _place(header: str | None, field: str | None) -> Header | Field | None:
    return Header(header) if header else Field(field) if field else None

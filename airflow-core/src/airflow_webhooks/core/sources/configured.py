"""The base of sources whose connection says where a delivery has its event, id, key and attributes."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import BeforeValidator, StringConstraints, field_validator, model_validator

from airflow_webhooks.core.sources.base import Field, FieldPath, Header, Name, Options, Source, from_json_text
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, pick, text_at, texts_at, time_at
from airflow_webhooks.core.sources.payloads import Payload

HeaderName = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_.-]+$")]


class ConfiguredOptions(Options):
    event_field: FieldPath | None = None
    event_header: HeaderName | None = None
    delivery_id_field: FieldPath | None = None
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
        for what in ("event", "delivery_id"):
            if getattr(self, f"{what}_field") and getattr(self, f"{what}_header"):
                raise ValueError(f"set {what}_field or {what}_header, not both")
        return self


class EventRequired(ConfiguredOptions):
    @model_validator(mode="after")
    def _require_event(self) -> Self:
        if not (self.event_field or self.event_header):
            raise ValueError("set event_field or event_header, to say where the event is named")
        return self


class ConfiguredSource(Source):
    options: ConfiguredOptions
    takes_flat_forms = True
    default_occurred_at_field: str | None = None

    def __init__(self, options: ConfiguredOptions) -> None:
        super().__init__(options)
        self.event_at = _place(options.event_header, options.event_field) or self.event_at
        self.delivery_id_at = (
            _place(options.delivery_id_header, options.delivery_id_field) or self.delivery_id_at
        )
        self.attribute_names = frozenset(options.attribute_paths) | (
            {"path"} if options.path_field else set()
        )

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

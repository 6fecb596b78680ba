"""The form for answering a Human-in-the-loop task inside its poll window. Airflow's REST API takes it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from airflow.api_fastapi.core_api.datamodels.hitl import BaseHITLDetail

if TYPE_CHECKING:
    from airflow.models.hitl import HITLDetail

Control = Literal["choice", "boolean", "integer", "number", "string", "json"]

_CONTROL_OF_VALUE: dict[type, Control] = {bool: "boolean", int: "number", float: "number", str: "string"}
_CONTROL_OF_TYPE: dict[str, Control] = {
    "boolean": "boolean",
    "integer": "integer",
    "number": "number",
    "string": "string",
}
_LIMITS = {"minimum": "min", "maximum": "max", "minLength": "minlength", "maxLength": "maxlength"}


@dataclass(frozen=True)
class ParamField:
    name: str
    label: str
    description: str | None
    control: Control
    text: str
    """The default. It is JSON in every control but ``string``."""
    nullable: bool
    limits: dict[str, object]
    """Attributes by which the browser checks the value. Airflow 3.3 leaves that to the task, which fails."""
    choices: list[tuple[str, str]]
    """JSON, and a label."""


def fields_of(request: HITLDetail) -> list[ParamField]:
    return [_field(name, param) for name, param in BaseHITLDetail.get_params(request.params).items()]


def _field(name: str, param: dict[str, Any]) -> ParamField:
    schema, value = param["schema"] or {}, param["value"]
    declared = schema.get("type", [])
    types = [declared] if isinstance(declared, str) else declared
    control = _control(schema, [kind for kind in types if kind != "null"], value)
    labels = schema.get("values_display", {})
    return ParamField(
        name=name,
        label=schema.get("title") or name,
        description=param["description"] or schema.get("description_md"),
        control=control,
        text="" if value is None else value if control == "string" else _json(value),
        nullable="null" in types or (not types and value is None),
        limits={name: schema[keyword] for keyword, name in _LIMITS.items() if keyword in schema},
        choices=[(_json(choice), labels.get(str(choice), str(choice))) for choice in schema.get("enum", ())],
    )


def _control(schema: dict[str, Any], types: list[str], value: object) -> Control:
    if "enum" in schema:
        return "choice"
    if not types:
        return "string" if value is None else _CONTROL_OF_VALUE.get(type(value), "json")
    return _CONTROL_OF_TYPE.get(types[0], "json") if len(types) == 1 else "json"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

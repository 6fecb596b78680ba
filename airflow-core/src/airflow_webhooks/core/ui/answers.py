"""The form for answering a Human-in-the-loop task that has a poll window. Airflow's REST API takes it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.datamodels.hitl import BaseHITLDetail
from airflow.models import TaskInstance
from airflow.models.hitl import HITLDetail
from airflow.utils.state import TaskInstanceState
from fastapi import APIRouter, HTTPException
from jsonschema import FormatChecker, ValidationError, validate
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import LoopPass, public_map_index
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.poll_window import ASKING_STATES, open_request
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.effects import passes_of
from airflow_webhooks.core.rest_api.router import PREFIX
from airflow_webhooks.shared.features import FORM_NOTE

router = APIRouter()

QUESTIONS_SHOWN = 50

Control = Literal["choice", "boolean", "integer", "number", "string", "json"]

_CONTROL_OF_VALUE: dict[type, Control] = {bool: "boolean", int: "number", float: "number", str: "string"}
_CONTROL_OF_TYPE: dict[str, Control] = {
    "boolean": "boolean",
    "integer": "integer",
    "number": "number",
    "string": "string",
}
_LIMITS = {"minimum": "min", "maximum": "max", "minLength": "minlength", "maxLength": "maxlength"}
_ADVICE = {
    "minLength": "is too short. Its least length is {}",
    "maxLength": "is too long. Its greatest length is {}",
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minItems": "has too few items. The least is {}",
    "maxItems": "has too many items. The most is {}",
    "pattern": "must match the pattern {}",
    "format": "is not a valid {}",
}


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
    """Attributes by which the browser checks the value as it is typed."""
    choices: list[tuple[str, str]]
    """JSON, and a label."""


@dataclass(frozen=True)
class Question:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    loop_pass: LoopPass | None
    is_parked: bool
    request: HITLDetail

    @property
    def body(self) -> str:
        """Without the link that leads here."""
        body = self.request.body or ""
        return body.rpartition(FORM_NOTE)[0].rstrip() if FORM_NOTE in body else body

    @property
    def fields(self) -> list[ParamField]:
        return fields_of(self.request)


def open_questions(dag_id: str, viewer: Viewer, *where: Any) -> list[Question]:
    """Return those of a Dag that have a form, oldest first. ``where`` tests their task instances."""
    if not (viewer.sees_tasks(dag_id) and viewer.may(dag_id, DagAccessEntity.HITL_DETAIL)):
        return []
    session = viewer.session
    query = (
        select(TaskInstance)
        .join(HITLDetail, HITLDetail.ti_id == TaskInstance.id)
        .where(TaskInstance.dag_id == dag_id, TaskInstance.state.in_(ASKING_STATES), *where)
        .where(HITLDetail.responded_at.is_(None))
        .options(lazyload("*"))
        # Those that are running come first, as Airflow's own page takes the others.
        .order_by(TaskInstance.state.desc(), HITLDetail.created_at)
    )
    tasks = execute_sorted(query.limit(QUESTIONS_SHOWN), TaskInstance.id, session=session).scalars().all()
    passes = passes_of([ti.id for ti in tasks], viewer)
    return [
        Question(
            *(ti.dag_id, ti.run_id, ti.task_id, public_map_index(ti, session=session), passes.get(ti.id)),
            is_parked=ti.state != TaskInstanceState.RUNNING,
            request=request,
        )
        for ti in tasks
        if (request := open_request(ti, session=session))
    ]


class Draft(BaseModel):
    task_instance_id: UUID
    params_input: dict[str, Any]


@router.post(f"{PREFIX}/answer-checks", status_code=204)
def check_answer(draft: Draft, viewer: ViewerDep) -> None:
    """Check params as the task will. Airflow 3.3 takes a bad one, and the task then fails. Writes nothing."""
    is_it = TaskInstance.id == draft.task_instance_id
    dag_id = viewer.session.scalar(select(TaskInstance.dag_id).where(is_it))
    # If the request is no longer open, Airflow's route says so.
    for question in open_questions(dag_id, viewer, is_it) if dag_id else ():
        if mistakes := mistakes_in(draft.params_input, question.request):
            raise HTTPException(422, "\n".join(mistakes))


def mistakes_in(params_input: dict[str, Any], request: HITLDetail) -> list[str]:
    mistakes = []
    for name, param in BaseHITLDetail.get_params(request.params).items():
        schema = param["schema"] or {}
        try:
            validate(params_input.get(name, param["value"]), schema, format_checker=FormatChecker())
        except ValidationError as error:
            label = f"{schema.get('title') or name}{''.join(f'[{part!r}]' for part in error.absolute_path)}"
            advice = _ADVICE.get(str(error.validator))
            mistakes.append(
                f"{label} {advice.format(error.validator_value)}." if advice else f"{label}: {error.message}."
            )
    return mistakes


def fields_of(request: HITLDetail) -> list[ParamField]:
    return [_field(name, param) for name, param in BaseHITLDetail.get_params(request.params).items()]


def _field(name: str, param: dict[str, Any]) -> ParamField:
    schema, value = param["schema"] or {}, param["value"]
    declared = schema.get("type", [])
    types = [declared] if isinstance(declared, str) else declared
    control = _control(schema, [kind for kind in types if kind != "null"], value)
    nullable = "null" in types or (not types and value is None)
    labels = schema.get("values_display", {})
    choices = [(_json(choice), labels.get(str(choice), str(choice))) for choice in schema.get("enum", ())]
    if control == "boolean" and nullable:  # A checkbox has no third state.
        control, choices = "choice", [("true", "Yes"), ("false", "No")]
    return ParamField(
        name=name,
        label=schema.get("title") or name,
        description=param["description"] or schema.get("description_md"),
        control=control,
        text="" if value is None else value if control == "string" else _json(value),
        nullable=nullable,
        limits={name: schema[keyword] for keyword, name in _LIMITS.items() if keyword in schema},
        choices=choices,
    )


def _control(schema: dict[str, Any], types: list[str], value: object) -> Control:
    if "enum" in schema:
        return "choice"
    if not types:
        return "string" if value is None else _CONTROL_OF_VALUE.get(type(value), "json")
    return _CONTROL_OF_TYPE.get(types[0], "json") if len(types) == 1 else "json"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

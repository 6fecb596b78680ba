"""The notifications of Databricks' jobs and their tasks."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import SENDERS_TEST, Field, Fields, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_within, kind, text_at
from airflow_webhooks.core.sources.known import Known, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import Password

_ATTRIBUTES = {
    "workspace_id": ("workspace_id",),
    "job_id": ("job.job_id",),
    "job": ("job.name",),
    "run_id": ("run.parent_run_id", "run.run_id"),
    "task": ("task.task_key",),
}
# Notifications have no time and come in any order. A failed run can be repaired, and then succeed.
_STAGES = words("on_start on_duration_warning_threshold_exceeded on_failure on_success")
_SEQUENCE = {f"jobs.{stage}": number for number, stage in enumerate(_STAGES)}
_KINDS = dict.fromkeys(
    f"{thing}.{stage}" for thing in ("jobs", "tasks") for stage in (*_STAGES, "on_streaming_backlog_exceeded")
)


class Databricks(Source):
    signature = Password()
    event_at = Field("event_type")
    delivery_id_at = Fields("run.run_id", "event_type", optional=("workspace_id", "task.task_key"))
    attribute_names = frozenset(_ATTRIBUTES)
    known = Known(events={event: {} for event in _KINDS}, kinds=_KINDS, path_lengths=range(1, 2))
    summary_fields = ("event_type", "workspace_id", "job", "run", "task")

    def handshake(self, payload: Payload) -> Handshake | None:
        return None if payload.keys() & {"job", "run"} else SENDERS_TEST

    def describe(self, event: str, payload: Payload) -> Description:
        facts = {name: text_at(payload, *paths) for name, paths in _ATTRIBUTES.items()}
        return Description(
            event=event,
            attributes=attributes(**facts),
            path=facts["job_id"] or "*",
            kinds=(kind(event, facts["task"]),),
            correlation_key=key_within(facts["workspace_id"], facts["run_id"]),
            sequence=_SEQUENCE.get(event),
        )

    def event(self, request: Request, payload: Payload) -> str:
        event = super().event(request, payload)
        # Databricks gives a task's events the job's names, but one task's success is not the job's.
        return event.replace("jobs.", "tasks.", 1) if text_at(payload, "task.task_key") else event

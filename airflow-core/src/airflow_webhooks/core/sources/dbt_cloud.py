"""dbt Cloud's job run events."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import Field, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, kind, text_at, time_at
from airflow_webhooks.core.sources.known import Known, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.signatures import BodySignature

_ATTRIBUTES = {
    "account_id": "accountId",
    "project_id": "data.projectId",
    "environment_id": "data.environmentId",
    "job_id": "data.jobId",
    "job": "data.jobName",
    "run_id": "data.runId",
    "run_status": "data.runStatus",
}
_EVENTS = ("job.run.started", "job.run.completed", "job.run.errored")
_STATUSES = words("Queued Starting Running Success Errored Cancelled Canceled")
_CASELESS = frozenset({"run_status"})


class DbtCloud(Source):
    signature = BodySignature("Authorization")
    event_at = Field("eventType")
    delivery_id_at = Field("eventId")
    attribute_names = frozenset(_ATTRIBUTES)
    known = Known(
        values={"run_status": _STATUSES},
        events={event: {} for event in _EVENTS},
        caseless=_CASELESS,
        kinds=dict.fromkeys(_EVENTS, _STATUSES),
        path_lengths=range(1, 2),
    )
    summary_fields = ("eventId", "eventType", "timestamp", *_ATTRIBUTES.values())

    def describe(self, event: str, payload: Payload) -> Description:
        facts = {name: text_at(payload, path) for name, path in _ATTRIBUTES.items()}
        return Description(
            event=event,
            attributes=attributes(**facts),
            caseless_attributes=_CASELESS,
            path=facts["job_id"],
            kinds=(kind(event, facts["run_status"]),),
            correlation_key=key_from(facts["run_id"]),
            occurred_at=time_at(payload, "timestamp"),
            has_exact_time=True,
        )

"""Prometheus Alertmanager. It sends a whole group again and again, so each alert is a delivery."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import Field, Fields, Signature, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_within, pairs_at, pick, text_at, time_at
from airflow_webhooks.core.sources.known import Known
from airflow_webhooks.core.sources.payloads import Payload, events_from
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.sources.signatures import Password

SOURCE_TYPES = ("alertmanager", "grafana")
FIRING = "firing"

_EVENTS = (FIRING, "resolved")
# The fingerprint is a hash of the alert's labels, and ``startsAt`` usually tells one firing from the next.
# ``deliveries.alerts`` handles the cases where it does not.
_ID = Fields("fingerprint", "startsAt", "status", optional=("orgId",))
_OF_GROUP = ("receiver", "groupKey", "externalURL", "truncatedAlerts", "orgId")


def ids_of_alert(alert: Payload) -> list[str]:
    """Return the delivery ids under which an alert is recorded, as firing and as resolved."""
    ids = (_ID.read(Request({}, b""), alert | {"status": event}) for event in _EVENTS)
    return list(filter(None, ids))


class Alertmanager(Source):
    signature: Signature = Password()
    event_at = Field("status")
    delivery_id_at = _ID
    attribute_names = frozenset({"alertname", "severity", "labels", "fingerprint", "receiver"})
    known = Known(
        events={event: {} for event in _EVENTS}, kinds=dict.fromkeys(_EVENTS, ()), path_lengths=range(1, 2)
    )
    summary_fields = ("status", "fingerprint", "startsAt", "endsAt", "labels", "annotations.summary")
    rate_limit_status = 503  # Alertmanager does not try again after a 429.

    def unpack(self, request: Request) -> list[Payload]:
        group = self.parse(request)
        if not isinstance(alerts := group.get("alerts"), list):
            raise MalformedError(
                "The body has no list of alerts. Send the default payload, with no template."
            )
        of_group = pick(group, _OF_GROUP)
        return [of_group | alert for alert in events_from(alerts)]

    def pack(self, payload: Payload) -> Payload:
        is_one_alert = "alerts" not in payload and not payload.keys().isdisjoint(("fingerprint", "labels"))
        return pick(payload, _OF_GROUP) | {"alerts": [payload]} if is_one_alert else payload

    def describe(self, event: str, payload: Payload) -> Description:
        name, fingerprint = text_at(payload, "labels.alertname"), text_at(payload, "fingerprint")
        return Description(
            event=event,
            attributes=attributes(
                alertname=name,
                severity=text_at(payload, "labels.severity"),
                labels=pairs_at(payload, "labels"),
                fingerprint=fingerprint,
                receiver=text_at(payload, "receiver"),
            ),
            path=name or "*",
            kinds=((event,),),
            correlation_key=key_within(text_at(payload, "orgId"), fingerprint),
            occurred_at=time_at(payload, "endsAt" if event == "resolved" else "startsAt"),
            has_exact_time=True,
        )

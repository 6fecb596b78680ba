"""``airflow webhooks explain``."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import signed_request, webhook_named
from airflow_webhooks.core.cli.output import FOR_PROGRAMS, print_data, print_finding, print_findings, say
from airflow_webhooks.core.cli.running import database, deliveries_with_id
from airflow_webhooks.core.connections.switches import is_known, served_names, why_disabled
from airflow_webhooks.core.connections.webhook import read_delivery
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.diagnostics.findings import MEANING_OF_EARLY, likeliest_cause
from airflow_webhooks.core.sources.base import Handshake
from airflow_webhooks.core.sources.request import MalformedError
from airflow_webhooks.core.steering.advice import with_replay_advice
from airflow_webhooks.shared.matching import values_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.diagnostics.findings import Finding
    from airflow_webhooks.core.sources.description import Description

_Explained = tuple[dict[str, Any], "Description", list["Finding"]]


@providers_configuration_loaded
def explain(args: Namespace) -> None:
    with database() as session:
        if args.dag_id and not session.get(DagModel, args.dag_id):
            raise SystemExit(
                f"There is no Dag {args.dag_id!r}. If its file is new, see `airflow dags list-import-errors`."
            )
        explained = _stored(args, session) if args.data is None else _dry_run(args, session)
    if args.output in FOR_PROGRAMS:
        print_data([_as_data(*one) for one in explained], args.output)
        return
    for position, one in enumerate(explained):
        if position:
            say()
        _print(*one)


def _stored(args: Namespace, session: Session) -> list[_Explained]:
    if is_known(args.id, session=session) or args.event or args.delivery_id or args.header:
        raise SystemExit("Give a delivery's id alone, or a webhook's name with --data for a dry run.")
    return [
        (
            {
                "webhook": delivery.webhook,
                "inbound_delivery_id": delivery.id,
                "received_at": delivery.received_at.isoformat(timespec="seconds"),
                "outcome": str(delivery.outcome),
            },
            delivery.description,
            with_replay_advice(
                explain_stored(delivery.id, dag_id=args.dag_id, session=session), delivery.id, session=session
            ),
        )
        for delivery in deliveries_with_id(args.id, session=session)
    ]


def _dry_run(args: Namespace, session: Session) -> list[_Explained]:
    webhook = webhook_named(args.id)
    if webhook.name not in served_names(session=session):
        raise SystemExit(why_disabled(webhook.name))
    request = signed_request(webhook, args)
    if len(request.body) > webhook.max_body_bytes:
        raise SystemExit(f"It would get a 413: the body is over max_body_bytes, {webhook.max_body_bytes:,}.")
    try:
        read = read_delivery(webhook, request, timezone.utcnow())
    except MalformedError as error:
        raise SystemExit(f"It would get a {error.status}: {error}") from None
    if isinstance(read, Handshake):
        raise SystemExit("This is the sender's check of the URL. It would be answered, and do nothing else.")
    if not (deliveries := read if isinstance(read, list) else [read]):
        raise SystemExit("The body holds no event. It would be answered, and do nothing else.")
    predictions = (explain_dry_run(one, dag_id=args.dag_id, session=session) for one in deliveries)
    head = {"webhook": webhook.name, "inbound_delivery_id": None, "received_at": None}
    return [(head | {"outcome": str(one.outcome)}, one.about, one.findings) for one in predictions]


def _as_data(head: dict[str, Any], about: Description, findings: list[Finding]) -> dict[str, Any]:
    cause = likeliest_cause(findings)
    return head | {
        "delivery_id": about.delivery_id,
        "event": about.event,
        "correlation_key": about.correlation_key and about.correlation_key.text,
        "attributes": about.attributes,
        "findings": list(map(asdict, findings)),
        "likeliest_cause": cause and asdict(cause),
    }


def _print(head: dict[str, Any], about: Description, findings: list[Finding]) -> None:
    if record := head["inbound_delivery_id"]:
        name = f"{about.delivery_id} (record {record})" if about.delivery_id else record
        say(f"Delivery {name} to {head['webhook']}, received {head['received_at']}")
    else:
        say(f"Dry run of a delivery to {head['webhook']}. Nothing is written.")
    attributes = (
        f"{name}={'|'.join(values_of(about.attributes, name))}" for name in sorted(about.attributes)
    )
    say(f"  Event       {about.event}")
    say(f"  Key         {about.correlation_key.text if about.correlation_key else '(none)'}")
    say(f"  Attributes  {'  '.join(attributes) or '(none)'}")
    say(f"  Outcome     {head['outcome']}")
    if head["outcome"] == Outcome.EARLY:
        say(f"              {MEANING_OF_EARLY}")
    if cause := likeliest_cause(findings):
        say()
        say("Likeliest cause")
        print_finding(cause)
    print_findings(findings)

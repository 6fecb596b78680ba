"""``airflow webhooks add``."""

from __future__ import annotations

import base64
import json
import secrets
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from airflow.models import Connection
from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import webhook_name, webhook_url
from airflow_webhooks.core.cli.output import FOR_PROGRAMS, print_data
from airflow_webhooks.core.cli.running import audited, database
from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE
from airflow_webhooks.core.connections.loading import (
    BadOptionError,
    NoConnectionError,
    WebhookError,
    build_webhook,
    find_connection,
)
from airflow_webhooks.core.connections.switches import set_switch
from airflow_webhooks.core.connections.validation import nearest
from airflow_webhooks.core.dag_processor import reparse_dags_warned_of
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.core.diagnostics.webhooks import unknown_teams
from airflow_webhooks.core.settings import public_url
from airflow_webhooks.core.sources.registry import SourceLookupError, source_class, source_names
from airflow_webhooks.shared.naming import connection_id

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook

_SENDER_MAKES_SECRET = ("slack", "stripe", "dbt_cloud", "standard_webhooks", "pagerduty", "linear", "shopify")
_SECRET_IN_URL = ("airbyte", "event_grid")


@audited
@providers_configuration_loaded
def add(args: Namespace) -> None:
    name = webhook_name(args.name)
    if args.team is not None and not has_teams():
        raise SystemExit("Nothing was created. --team takes [core] multi_team, which is off.")
    if args.team == "":  # A script's unset variable must not make a webhook for other Dags.
        raise SystemExit("Nothing was created. --team is empty. `airflow teams list` shows the teams.")
    extra = _extra(name, args)
    source_type = extra["source_type"]
    secret = None
    if not (signer := _signer(source_type)):
        secret = sys.stdin.readline().strip() if args.secret_stdin else _new_secret(source_type)
    elif args.secret_stdin:
        raise SystemExit(
            f"The source {source_type} has no secret, as {signer} signs. Leave out --secret-stdin."
        )
    shown = None if args.secret_stdin else secret
    with database() as session:
        steps = _steps_left(name, source_type, is_generated=bool(shown))
        url = webhook_url(name, public_url())
        if source_type in _SECRET_IN_URL:
            url += f"?token={shown or '<the secret>'}"
        team = _checked_webhook(name, secret, extra, args.team, session).audience.owner
        fields: dict[str, Any] = {"password": secret, "extra": json.dumps(extra), "team_name": team}
        session.add(Connection(connection_id(name), CONNECTION_TYPE, **fields))
        set_switch(name, is_enabled=True, session=session)
        reparse_dags_warned_of(name, session=session)
    if args.output in FOR_PROGRAMS:
        print_data({"name": name, "source_type": source_type, "url": url, "secret": shown}, args.output)
        return
    print(f"Created the connection {connection_id(name)}, for the source {source_type}, and enabled it.\n")
    print(f"  URL     {url}")
    if team:
        print(f"  Team    {team}")
    if shown:
        print(f"  Secret  {shown}\n\nThe secret is shown only now.")
    print("\nSteps left:")
    for number, step in enumerate(steps, 1):
        print(f"  {number}. {step}")


def _extra(name: str, args: Namespace) -> dict[str, Any]:
    try:
        extra = json.loads(args.extra or "{}")
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise SystemExit("""--extra must be a JSON object, such as '{"event_field": "type"}'.""")
    source_type, known = str(args.source_type or extra.get("source_type") or name), source_names()
    if source_type not in known:
        hint = nearest(source_type, known, otherwise="")
        raise SystemExit(f"There is no source {source_type!r}.{hint} Give --source-type: {', '.join(known)}.")
    return extra | {"source_type": source_type}


def _signer(source_type: str) -> str | None:
    try:
        return source_class(source_type).signed_by
    except SourceLookupError as error:
        raise SystemExit(f"Nothing was created: {error}.") from None


def _new_secret(source_type: str) -> str:
    if source_type == "standard_webhooks":
        return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    return secrets.token_hex(32)


def _checked_webhook(
    name: str, secret: str | None, extra: dict[str, Any], team: str | None, session: Session
) -> Webhook:
    try:
        webhook = build_webhook(name, secret, extra, team)
        if problems := unknown_teams(webhook, session=session):
            raise SystemExit(f"Nothing was created. {problems[0]}")
        find_connection(name)
    except NoConnectionError:
        return webhook
    except WebhookError as error:
        hint = " Give options as JSON, with --extra." if isinstance(error, BadOptionError) else ""
        raise SystemExit(f"Nothing was created. {error}{hint}") from None
    raise SystemExit(
        f"The connection {connection_id(name)} exists, and is unchanged. Serve it with `airflow webhooks "
        f"enable {name}`, or to start over, run `airflow connections delete {connection_id(name)}`."
    )


def _steps_left(name: str, source_type: str, *, is_generated: bool) -> list[str]:
    steps = []
    address = "the URL, with the address at which the sender can reach it"
    if not is_generated or source_type in _SECRET_IN_URL:
        steps.append(f"At the sender, enter {address}.")
    elif source_type in _SENDER_MAKES_SECRET:
        steps.append(
            f"At the sender, enter {address}. If it makes its own secret, as such senders mostly do, put "
            f"that in place of this one: in Airflow's UI, under Admin, Connections, {connection_id(name)}."
        )
    else:
        steps.append(f"At the sender, enter the secret and {address}.")
    return [*steps, f"Run `airflow webhooks check {name}`."]

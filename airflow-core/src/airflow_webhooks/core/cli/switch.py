"""``airflow webhooks enable`` and ``disable``."""

from __future__ import annotations

from argparse import Namespace

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import webhook_name, webhook_url
from airflow_webhooks.core.cli.running import audited, database
from airflow_webhooks.core.connections.loading import WebhookError, read_webhook
from airflow_webhooks.core.connections.switches import SWITCH_SECONDS, known_names, set_switch
from airflow_webhooks.core.connections.validation import nearest
from airflow_webhooks.core.dag_processor import reparse_dags_warned_of
from airflow_webhooks.core.diagnostics.feed import recorded_webhooks
from airflow_webhooks.core.diagnostics.webhooks import existing_webhooks
from airflow_webhooks.core.settings import public_url


@audited
@providers_configuration_loaded
def enable(args: Namespace) -> None:
    name = webhook_name(args.name)
    with database() as session:
        try:
            read_webhook(name)
        except WebhookError as error:
            hint = nearest(name, set(existing_webhooks(session=session)) - {name}, otherwise="")
            raise SystemExit(f"Nothing was changed. {error}{hint}") from None
        set_switch(name, is_enabled=True, session=session)
        reparse_dags_warned_of(name, session=session)
    print(f"Within {SWITCH_SECONDS:g} s, {webhook_url(name, public_url())} takes deliveries.")


@audited
@providers_configuration_loaded
def disable(args: Namespace) -> None:
    name = webhook_name(args.name)
    with database() as session:
        # The servers may list a name that this shell does not.
        finders = (known_names, existing_webhooks, recorded_webhooks)
        if name not in (names := {found for find in finders for found in find(session=session)}):
            hint = nearest(name, names, otherwise=" `airflow webhooks check` lists them.")
            raise SystemExit(f"There is no webhook {name!r}.{hint}")
        set_switch(name, is_enabled=False, session=session)
    print(
        f"Within {SWITCH_SECONDS:g} s, {webhook_url(name, public_url())} answers 404. "
        f"What it has already taken goes on. To undo this, run `airflow webhooks enable {name}`."
    )

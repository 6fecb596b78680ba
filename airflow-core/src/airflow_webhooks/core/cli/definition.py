"""The commands and their arguments. Every ``airflow`` command imports this, so each one loads late."""

from __future__ import annotations

import importlib.util
import sys

from airflow.cli.cli_config import ActionCommand, Arg, GroupCommand, lazy_load_command

OTHER_PACKAGE = "airflow-provider-inbound-webhooks"

ARG_NAME = Arg(("name",), help="The webhook's name, as in [webhooks] names")
ARG_DATA = Arg(
    ("--data",), required=True, metavar="JSON|@FILE", help="The body, or a file that holds it (@- for stdin)"
)
ARG_EVENT = Arg(("--event",), help="The event's name, such as pull_request, unless the body has it")
ARG_URL = Arg(("--url",), help="Airflow's address, or the webhook's whole URL. Default: [api] base_url")
ARG_DELIVERY_ID = Arg(("--delivery-id",), help="The sender's id for the delivery. Default: a new one")
ARG_HEADER = Arg(
    ("--header",), action="append", metavar="'NAME: VALUE'", help="Another header. May be given repeatedly"
)


def _command(name: str, summary: str, *args: Arg) -> ActionCommand:
    """``send-test`` runs the function ``send_test`` in the module ``send_test``, and so on."""
    module = name.replace("-", "_")
    return ActionCommand(
        name=name, help=summary, func=lazy_load_command(f"{__package__}.{module}.{module}"), args=args
    )


COMMANDS = (
    _command(
        "send-test",
        "Sign a delivery as the webhook's sender does, send it, and print the answer",
        *(ARG_NAME, ARG_DATA, ARG_EVENT, ARG_URL, ARG_DELIVERY_ID, ARG_HEADER),
    ),
)


def get_commands() -> list[GroupCommand]:
    if importlib.util.find_spec("airflow_inbound_webhooks"):
        # Airflow refuses to run any command if two providers define the same one.
        print(
            f"airflow-webhooks replaces {OTHER_PACKAGE}, and both are installed. Until you run "
            f"`pip uninstall {OTHER_PACKAGE}`, `airflow webhooks` is that package's command.",
            file=sys.stderr,
        )
        return []
    return [GroupCommand(name="webhooks", help="Manage inbound webhooks", subcommands=COMMANDS)]

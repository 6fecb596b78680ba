"""The commands and their arguments. Every ``airflow`` command imports this, so each one loads late."""

from __future__ import annotations

import importlib.util
import sys

from airflow.cli.cli_config import (
    ARG_OUTPUT,
    ARG_YES,
    ActionCommand,
    Arg,
    GroupCommand,
    lazy_load_command,
    positive_int,
)

from airflow_webhooks.core.deliveries.outcomes import Outcome

OTHER_PACKAGE = "airflow-provider-inbound-webhooks"

ARG_NAME = Arg(("name",), help="The webhook's name, as in its URL")
ARG_NAMES = Arg(("names",), nargs="*", metavar="NAME", help="The webhooks to check. Default: all")
ARG_ANY_NAME = Arg(("name",), nargs="?", help="Only those to this webhook")
ARG_ID_OR_NAME = Arg(
    ("id",), metavar="ID|NAME", help="A delivery's id or its record's number; with --data, a webhook's name"
)
_DATA_HELP = "The body, or a file that holds it or an exported delivery (@- for stdin)"
ARG_DATA = Arg(("--data",), required=True, metavar="JSON|@FILE", help=_DATA_HELP)
ARG_DRY_DATA = Arg(("--data",), metavar="JSON|@FILE", help=f"Makes it a dry run. {_DATA_HELP}")
ARG_EVENT = Arg(("--event",), help="The event's name, such as pull_request, unless the body has it")
ARG_URL = Arg(("--url",), help="Airflow's address, or the webhook's whole URL. Default: [api] base_url")
ARG_DELIVERY_ID = Arg(("--delivery-id",), help="The sender's id for the delivery. Default: a new one")
ARG_HEADER = Arg(
    ("--header",), action="append", metavar="'NAME: VALUE'", help="Another header. May be given repeatedly"
)
ARG_DAG_ID = Arg(("--dag-id",), help="Explain for this Dag alone")
ARG_ONLY_COUNT = Arg(("--dry-run",), action="store_true", help="Count what would go, and remove nothing")
ARG_SOURCE_TYPE = Arg(("--source-type",), help="The sender's protocol, such as github. Default: the name")
ARG_TEAM = Arg(("--team",), help="With [core] multi_team, the team whose Dags alone hear it")
ARG_EXTRA = Arg(("--extra",), metavar="JSON", help="The connection's other options")
ARG_SECRET_STDIN = Arg(
    ("--secret-stdin",),
    action="store_true",
    help="Read the secret from stdin, for a sender that makes its own",
)
ARG_KEY = Arg(("--correlation-key",), metavar="KEY", help="Only those about this, such as my-org/web#42")
ARG_SEARCH = Arg(
    ("--search",),
    metavar="TEXT",
    help="Only those found by this: 42, web#42, a whole key, a pull request's URL, a commit or a delivery id",
)
ARG_OUTCOME = Arg(
    ("--outcome",),
    choices=[str(outcome) for outcome in Outcome if outcome is not Outcome.DUPLICATE],
    help="Only those with this outcome",
)
ARG_LIMIT = Arg(("--limit",), type=positive_int(allow_zero=False), default=50, help="How many. Default: 50")
ARG_REPLAY_ID = Arg(("id",), nargs="?", help="One delivery: the sender's id, or its record, such as record:7")
ARG_REPLAY_DAG_ID = Arg(("--dag-id",), help="Replay for this Dag alone")
_TIME_HELP = "such as 2026-05-04T09:30, 2026-05-04 or 2h. Without an offset, in [core] default_timezone"
ARG_SINCE = Arg(("--since",), metavar="TIME", help=f"Those received from this time on, {_TIME_HELP}")
ARG_UNTIL = Arg(("--until",), metavar="TIME", help="Only those received before this time")
ARG_WEBHOOK = Arg(("--webhook",), metavar="NAME", help="Only those to this webhook")
_KEY_HELP = "such as my-org/web#42, or the values of a key= with commas between them"
ARG_REPLAY_KEY = Arg(("--key",), help=f"Only those about this, {_KEY_HELP}. * and ** are globs")
ARG_REPLAY_RUN_ID = Arg(("--run-id",), help="Only those that started this run of the Dag. Add --again")
ARG_AGAIN = Arg(("--again",), action="store_true", help="Also start the Dag for deliveries that it has had")
ARG_AFTER = Arg(
    ("--after",),
    type=positive_int(allow_zero=True),
    metavar="RECORD",
    help="Go on after this record's number",
)
ARG_DRY_RUN = Arg(("--dry-run",), action="store_true", help="Say what would happen, and change nothing")
ARG_CANCEL_KEY = Arg(("--key",), required=True, help=f"What the runs are about, {_KEY_HELP}")
ARG_CANCEL_DAG_ID = Arg(("--dag-id",), help="Cancel in this Dag alone")


def _command(name: str, summary: str, *args: Arg, module: str = "") -> ActionCommand:
    """``send-test`` runs the function ``send_test`` in the module ``send_test``, and so on."""
    function = name.replace("-", "_")
    func = lazy_load_command(f"{__package__}.{module or function}.{function}")
    return ActionCommand(name=name, help=summary, func=func, args=args)


COMMANDS = (
    _command(
        "add",
        "Create a webhook's connection with a new secret, serve it, and print the steps left",
        *(ARG_NAME, ARG_SOURCE_TYPE, ARG_TEAM, ARG_EXTRA, ARG_SECRET_STDIN, ARG_OUTPUT),
    ),
    _command(
        "cancel",
        "Stop the runs about a key, and drop its waiting deliveries",
        *(ARG_NAME, ARG_CANCEL_KEY, ARG_CANCEL_DAG_ID, ARG_DRY_RUN, ARG_YES),
    ),
    _command(
        "check", "Check the set-up, and list what each webhook starts and cancels", ARG_NAMES, ARG_OUTPUT
    ),
    _command("clean", "Remove what is past [webhooks] delivery_retention", ARG_ONLY_COUNT, ARG_OUTPUT),
    _command(
        "deliveries",
        "List deliveries, newest first",
        *(ARG_ANY_NAME, ARG_SEARCH, ARG_KEY, ARG_OUTCOME, ARG_LIMIT, ARG_OUTPUT),
    ),
    _command("disable", "Stop taking a webhook's deliveries, on every server", ARG_NAME, module="switch"),
    _command("enable", "Serve a webhook that has a connection, on every server", ARG_NAME, module="switch"),
    _command(
        "explain",
        "Say what a delivery started, resumed and cancelled, or would, and why not more",
        *(ARG_ID_OR_NAME, ARG_DRY_DATA, ARG_EVENT, ARG_DELIVERY_ID, ARG_HEADER, ARG_DAG_ID, ARG_OUTPUT),
    ),
    _command(
        "export",
        "Write a delivery to a file, for send-test, explain --data and airflow_webhooks.testing",
        Arg(("id",), metavar="ID", help="The sender's id for the delivery, or its record, such as record:7"),
        Arg(("--file",), help="Where to write it, or - for stdout. Default: delivery-<record>.json"),
    ),
    _command(
        "recover",
        "Have GitHub or GitLab send again the deliveries that never arrived",
        ARG_NAME,
        Arg(("--since",), metavar="TIME", help="Such as 2h or 2026-03-01T09:00. Default: as far as possible"),
        Arg(("--all",), action="store_true", help="Also those refused for good, and go on after failures"),
        Arg(("--force",), action="store_true", help="Ask even if one more failure disables GitLab's hook"),
        Arg(("--dry-run",), action="store_true", help="Only list them"),
    ),
    _command(
        "replay",
        "Process a stored delivery again, or have a Dag catch up on those that it missed",
        *(ARG_REPLAY_ID, ARG_REPLAY_DAG_ID, ARG_SINCE, ARG_UNTIL, ARG_WEBHOOK, ARG_REPLAY_KEY),
        *(ARG_REPLAY_RUN_ID, ARG_AGAIN, ARG_AFTER, ARG_DRY_RUN, ARG_YES),
    ),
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

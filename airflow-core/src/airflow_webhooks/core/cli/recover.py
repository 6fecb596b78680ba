"""``airflow webhooks recover``."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from datetime import datetime

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import time_typed, webhook_named
from airflow_webhooks.core.cli.output import as_text, say
from airflow_webhooks.core.cli.running import audited, database
from airflow_webhooks.core.connections.hosts import SenderError
from airflow_webhooks.core.connections.loading import BadOptionError
from airflow_webhooks.core.connections.switches import WebhookState, state_of, why_disabled
from airflow_webhooks.core.diagnostics.findings import iso_time
from airflow_webhooks.core.recovery.asking import Recoverer, earliest
from airflow_webhooks.core.recovery.hooks import Hook, hooks_of
from airflow_webhooks.core.recovery.missed import Missed, MissedState
from airflow_webhooks.core.recovery.senders import Api, open_api
from airflow_webhooks.core.sources.code_hosts import HookOptions
from airflow_webhooks.shared.naming import connection_id

FAILURES_IN_A_ROW = 3
_HOOK_AT_RISK = (
    "Stopped, as one more failure would make GitLab disable the hook, and what happens then is lost. Run "
    "this again after a delivery has got through, or with --force once you know that the endpoint is up."
)


@audited
@providers_configuration_loaded
def recover(args: Namespace) -> None:
    since = time_typed("--since", args.since) if args.since else None
    problems = []
    with database() as session:
        if not args.dry_run and state_of(args.name, session=session) is WebhookState.DISABLED:
            raise SystemExit(why_disabled(args.name))
        session.rollback()  # On SQLite, a reader would hold up the writes.
        for hook in _hooks(args.name):
            with open_api(hook) as api:
                recoverer = Recoverer(api, _pause, dry_run=args.dry_run)
                try:
                    problems += _recover(recoverer, api, since, args)
                except SenderError as error:
                    recoverer.finish(error)
                    problems.append(str(error))
                else:
                    recoverer.finish()
                    problems += filter(None, [recoverer.trouble])
    if problems:
        raise SystemExit("\n".join(map(as_text, problems)))


def _hooks(name: str) -> list[Hook]:
    webhook = webhook_named(name)
    if not isinstance(webhook.source.options, HookOptions):
        raise SystemExit(
            f"Only github and gitlab can be asked to send again, and the source of {name!r} is "
            f"{webhook.source_type}. Redeliver at the sender."
        )
    try:
        hooks = hooks_of(webhook)
    except BadOptionError as error:
        raise SystemExit(str(error)) from None
    if not hooks:
        raise SystemExit(
            f"Give the connection {connection_id(name)} the extras hook_url, the address of the hook's "
            "settings page, and hook_token, a token that may manage the hook."
        )
    return hooks


def _pause(seconds: float) -> None:
    if seconds > 2:
        say(f"Waiting {math.ceil(seconds)} s for the sender's rate limit.")
    time.sleep(seconds)


def _recover(recoverer: Recoverer, api: Api, since: datetime | None, args: Namespace) -> list[str]:
    """Return the problems."""
    oldest = earliest(api)
    say(f"{api.hook.url}, since {iso_time(max(since or oldest, oldest))}")
    if since and since < oldest:
        say(
            "Nothing older can be recovered. The limits are [webhooks] delivery_retention, and how long "
            f"{api.hook.sender} keeps its list of deliveries."
        )
    lacking = [one for one in recoverer.look(since) if not since or one.sent_at >= since]
    wanted = [one for one in lacking if args.all or one.state != MissedState.REFUSED]
    if refused := len(lacking) - len(wanted):
        say(f"Left out {refused:,} that the endpoint refused for good. --all asks for those too.")
    if recoverer.is_disabled:
        say("GitLab has disabled the hook. What has happened since is not listed, and cannot be recovered.")
        if not args.dry_run:
            recoverer.enable()
            say("Enabled it again.")
    if not wanted:
        say("Nothing is missing.")
    elif args.dry_run:
        for one in wanted:
            say(_line(one, _answer(one.status)))
        say(f"Would ask for {len(wanted):,}.")
    else:
        return _ask(recoverer, wanted, goes_on=args.all, force=args.force)
    return []


def _ask(recoverer: Recoverer, wanted: list[Missed], *, goes_on: bool, force: bool) -> list[str]:
    failures = 0
    for one in wanted:
        if recoverer.risks_the_hook and not force:
            say(_HOOK_AT_RISK)
            break
        status = recoverer.ask(one)
        answer = "has not arrived" if status is None else _answer(status)
        say(_line(one, "recovered" if one.state == MissedState.RECOVERED else answer))
        failures = 0 if recoverer.seems_up else failures + 1
        if failures == FAILURES_IN_A_ROW and not goes_on:
            say(f"Stopped after {failures} failures in a row. --all goes on.")
            break
    recovered = sum(one.state == MissedState.RECOVERED for one in wanted)
    say(f"Recovered {recovered:,} of {len(wanted):,}.")
    if recovered == len(wanted):
        return []
    return [f"{len(wanted) - recovered:,} did not arrive. Run `airflow webhooks check` for the cause."]


def _answer(status: int) -> str:
    return f"answered {status}" if status else "not answered"


def _line(one: Missed, result: str) -> str:
    return f"  {iso_time(one.sent_at)}  {one.delivery_id}  {one.event}  {result}"

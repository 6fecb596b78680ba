"""``airflow webhooks cancel``."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections import Counter
from collections.abc import Callable

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.output import say
from airflow_webhooks.core.cli.running import audited, confirm, dag_typed, known_webhook, steering
from airflow_webhooks.core.steering.cancelling import ManualCancel, cancel_by_hand
from airflow_webhooks.core.steering.confirming import ChangedError


@audited
@providers_configuration_loaded
def cancel(args: Namespace) -> None:
    with steering() as (person, session):
        name, dag_id = known_webhook(args.name, session=session), dag_typed(args.dag_id)
        attempt = functools.partial(cancel_by_hand, name, args.key, dag_id=dag_id, person=person)
        if args.dry_run:
            _print("Would cancel", attempt(dry_run=True))
            return
        done = attempt() if args.yes else _once_confirmed(attempt)
        _print("Cancelling", done)
        say(f"To see what came of it, run `airflow webhooks explain record:{done.inbound_delivery_id}`.")


def _once_confirmed(attempt: Callable[..., ManualCancel]) -> ManualCancel:
    shown = attempt(dry_run=True)
    while True:
        _print("Would cancel", shown)
        confirm()
        try:
            return attempt(confirmation=shown.confirmation)
        except ChangedError as error:
            say(str(error))
            shown = error.dry_run


def _print(verb: str, cancel: ManualCancel) -> None:
    say(f"{verb}, about {cancel.key}:")
    for run in cancel.runs:
        notes = {", with the task that waits for it": run.through_parent, ", and tear down": run.tears_down}
        say(f"  {run.dag_id} / {run.run_id}{''.join(note for note, holds in notes.items() if holds)}")
        if run.requeued:
            say(f"    Its deliveries about other keys ({run.requeued:,}) are queued for a new run.")
    for dag_id, count in Counter(delivery.dag_id for delivery in cancel.deliveries).items():
        say(f"  {dag_id}: {count:,} waiting {'delivery' if count == 1 else 'deliveries'}")
    for parent in cancel.waiting_parents:
        say(f"{parent.message}.")
    for warning in cancel.warnings:
        say(warning)

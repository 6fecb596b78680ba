"""``airflow webhooks clean``."""

from __future__ import annotations

import gc
import sys
from argparse import Namespace
from collections import Counter

from airflow.utils.providers_configuration_loader import providers_configuration_loaded
from rich.console import Console

from airflow_webhooks.core.cli.output import FOR_PROGRAMS, print_data
from airflow_webhooks.core.cli.running import audited, database
from airflow_webhooks.core.db.retention import clean_in_batches
from airflow_webhooks.core.diagnostics.storage import describe_counts
from airflow_webhooks.core.waits.coming import filters_for_coming_gates


@audited
@providers_configuration_loaded
def clean(args: Namespace) -> None:
    removed: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    verb = "Would remove" if args.dry_run else "Removed"
    gc.freeze()  # Otherwise a quarter of the command's time goes to collections that walk Airflow's modules.
    try:
        with database() as session, Console(file=sys.stderr).status("Cleaning") as status:
            session.rollback()  # Each batch has a transaction of its own.
            for batch in clean_in_batches(filters_for_coming_gates, dry_run=args.dry_run):
                removed[batch.kind] += batch.removed
                kept[batch.kind] += batch.kept
                status.update(f"{verb} {describe_counts(removed)}")
    except KeyboardInterrupt:
        raise SystemExit(f"{verb} {describe_counts(removed)} so far. Run it again for the rest.") from None
    if args.output in FOR_PROGRAMS:
        print_data({"dry_run": args.dry_run, "removed": removed, "kept": kept}, args.output)
        return
    print(f"{verb} {describe_counts(removed)}.")
    if kept.total():
        print(f"Kept for runs, queues or cancels that are under way: {describe_counts(kept)}.")

"""``airflow webhooks check``."""

from __future__ import annotations

import itertools
from argparse import Namespace
from dataclasses import asdict

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.output import FOR_PROGRAMS, print_data, say
from airflow_webhooks.core.cli.running import database
from airflow_webhooks.core.survey import survey


@providers_configuration_loaded
def check(args: Namespace) -> None:
    with database(needs_tables=False) as session:
        remarks = survey(args.names, session=session)
    if args.output in FOR_PROGRAMS:
        print_data(list(map(asdict, remarks)), args.output)
    else:
        for webhook, group in itertools.groupby(remarks, lambda remark: remark.webhook):
            say(f"Webhook {webhook}" if webhook else "Airflow")
            for remark in group:
                say(f"  {remark.level:<9}{f'{remark.dag_id}: ' if remark.dag_id else ''}{remark.message}")
    if problems := sum(remark.level == "problem" for remark in remarks):
        raise SystemExit(f"Found {problems} {'problem' if problems == 1 else 'problems'}.")

"""``airflow webhooks check``."""

from __future__ import annotations

import itertools
from argparse import Namespace
from dataclasses import asdict

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import webhook_name
from airflow_webhooks.core.cli.output import FOR_PROGRAMS, print_data, say
from airflow_webhooks.core.cli.running import database
from airflow_webhooks.core.diagnostics.check import check_installation


@providers_configuration_loaded
def check(args: Namespace) -> None:
    with database(needs_tables=False) as session:
        results = check_installation(list(map(webhook_name, args.names)), session=session)
    if args.output in FOR_PROGRAMS:
        print_data(list(map(asdict, results)), args.output)
    else:
        for webhook, group in itertools.groupby(results, lambda result: result.webhook):
            say(f"Webhook {webhook}" if webhook else "Airflow")
            for result in group:
                say(f"  {result.level:<9}{f'{result.dag_id}: ' if result.dag_id else ''}{result.message}")
    if problems := sum(result.level == "problem" for result in results):
        raise SystemExit(f"Found {problems} {'problem' if problems == 1 else 'problems'}.")

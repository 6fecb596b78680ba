"""``airflow webhooks check``."""

from __future__ import annotations

from argparse import Namespace
from collections import defaultdict
from dataclasses import asdict

from airflow.utils.providers_configuration_loader import providers_configuration_loaded

from airflow_webhooks.core.cli.arguments import webhook_name
from airflow_webhooks.core.cli.output import FOR_PROGRAMS, print_data, say
from airflow_webhooks.core.cli.running import database
from airflow_webhooks.core.diagnostics.check import CheckResult, check_installation


@providers_configuration_loaded
def check(args: Namespace) -> None:
    with database(needs_tables=False) as session:
        results = check_installation(list(map(webhook_name, args.names)), session=session)
    if args.output in FOR_PROGRAMS:
        print_data(list(map(asdict, results)), args.output)
    else:
        sections: dict[str, list[CheckResult]] = defaultdict(list)
        for result in results:
            sections[_heading(result)].append(result)
        for heading, group in sections.items():
            say(heading)
            for result in group:
                say(f"  {result.level:<9}{f'{result.dag_id}: ' if result.dag_id else ''}{result.message}")
    if problems := sum(result.level == "problem" for result in results):
        raise SystemExit(f"Found {problems} {'problem' if problems == 1 else 'problems'}.")


def _heading(result: CheckResult) -> str:
    if result.webhook:
        return f"Webhook {result.webhook}"
    return "Dags" if result.dag_id else "Airflow"

"""Printing what may hold a sender's text, which must reach the terminal as text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import yaml
from airflow.cli.simple_table import AirflowConsole

if TYPE_CHECKING:
    from airflow_webhooks.core.diagnostics.findings import Finding

FOR_PROGRAMS = ("json", "yaml")

_HEADINGS = {
    "start": "Starts",
    "route": "Asset routes",
    "wait": "Waits",
    "cancel": "Cancels",
    "status": "Commit statuses",
}


def as_text(value: object) -> str:
    """Spell out escape sequences, line breaks and the marks that turn the direction of writing."""
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    print(as_text(line))


def print_data(data: Any, output: str) -> None:
    """Both formats escape all but printable ASCII. Airflow's own would make strings of numbers and flags."""
    text = json.dumps(data, default=str)
    print(text if output == "json" else yaml.safe_dump(json.loads(text), sort_keys=False).rstrip())


def print_rows(rows: Sequence[dict[str, Any]], output: str) -> None:
    if output in FOR_PROGRAMS:
        print_data(rows, output)
    else:
        cells = [{name: as_text(value) for name, value in row.items()} for row in rows]
        AirflowConsole(markup=False, emoji=False, highlight=False).print_as(cells, output)


def print_findings(findings: Sequence[Finding]) -> None:
    ordered = sorted(findings, key=lambda finding: list(_HEADINGS).index(finding.kind))
    for kind, group in itertools.groupby(ordered, lambda finding: finding.kind):
        say()
        say(_HEADINGS[kind])
        for finding in group:
            print_finding(finding)


def print_finding(finding: Finding) -> None:
    index = "" if finding.map_index is None else f"[{finding.map_index}]"
    place = " / ".join(filter(None, (finding.dag_id, finding.run_id, finding.task_id))) + index
    lines = filter(None, (place, finding.message))
    answer = "yes" if finding.happened else "waiting" if finding.is_pending else "no"
    say(f"  {answer:<3} {next(lines)}")
    for line in lines:
        say(f"      {line}")

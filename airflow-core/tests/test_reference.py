"""The reference lists all that there is."""

import ast
import re

import pytest

from airflow_webhooks.core.cancels.matching import Spared
from airflow_webhooks.core.cli.definition import COMMANDS
from airflow_webhooks.core.db.tables import VERSION_TABLE, metadata
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.provider import get_provider_info
from airflow_webhooks.core.starts.runs import BLOCKERS
from webhooks_devel.environment import ROOT

CORE = ROOT / "airflow-core" / "src" / "airflow_webhooks" / "core"


def section(heading):
    return (ROOT / "docs" / "reference.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows(heading):
    """The first table's rows, by the first word in code."""
    table = re.search(r"(^\|.*\n)+", section(heading), re.MULTILINE)[0]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    return {re.match(r"`([^ `]+)", first)[1]: rest for first, *rest in cells}


def in_source(pattern, folder=CORE):
    return {found for file in folder.rglob("*.py") for found in re.findall(pattern, file.read_text())}


def test_every_setting_with_its_default():
    options = get_provider_info()["config"]["webhooks"]["options"]
    defaults = {name: option["default"] for name, option in options.items()}
    assert {name: row[0] for name, row in rows("Settings").items()} == defaults


def test_every_command_with_its_options():
    options = {c.name: {arg.flags[-1] for arg in c.args if arg.flags[-1].startswith("--")} for c in COMMANDS}
    assert {name: set(re.findall("`(.+?)`", row[0])) for name, row in rows("Commands").items()} == options


def test_every_metric_with_its_type():
    types = {"incr": "Counter", "timing": "Timer", "gauge": "Gauge"}
    sent = {name: types[call] for call, name in in_source(r'stats\.(\w+)\(\s*"(webhooks\.\w+)"')}
    assert {name: row[0] for name, row in rows("Metrics").items()} == sent


def test_every_outcome_and_audit_entry():
    assert rows("Outcomes").keys() == set(Outcome)
    commands = {f"cli_webhooks_{name}" for name in in_source(r"@audited\n(?:@.*\n)*def (\w+)")}
    listed = set(re.findall(r"`((?:cli_)?webhooks?_\w+)`", section("Audit entries")))
    assert listed == in_source(r'\baudit\w*\(\s*"(\w+)"') | commands


@pytest.mark.parametrize(
    "module", ["starts", "waits", "gates", "conditions", "cancels", "children", "explain"]
)
def test_every_reason(module):
    tree = ast.parse((CORE / "diagnostics" / f"{module}.py").read_text())
    keys = {node.slice for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
    texts = {
        str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in keys
    }
    codes = {text for text in texts if re.fullmatch("[a-z]+(_[a-z]+)+", text)} - {
        "partition_key",
        "is_awaited",
    }
    assert {*codes, *Spared, *BLOCKERS} - set(re.findall(r"`(\w+)`", section("Reasons"))) == set()


def test_the_guide_drops_every_table():
    dropped = re.findall(r"DROP TABLE (\w+);", (ROOT / "docs" / "operating.md").read_text())
    assert set(dropped) == {*metadata.tables, VERSION_TABLE}

"""Every private name of Airflow's that the package uses is declared, so that a change to it is noticed."""

import ast
import re

from webhooks_devel.environment import ROOT

SOURCES = {file: file.read_text() for file in ROOT.glob("*/src/airflow_webhooks/**/*.py")}
NODES = [node for text in SOURCES.values() for node in ast.walk(ast.parse(text))]
# Documented in spite of their underscore, by Python and SQLAlchemy.
PUBLIC = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_mapping", "_replace", "_tuple"}
ADDED_BY_US = {"_has_poll_window_argument"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def used_names():
    for node in NODES:
        if isinstance(node, ast.Attribute) and not is_on_self(node):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("airflow."):
            yield from (alias.name for alias in node.names)


def own_names():
    for node in NODES:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and is_on_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def declarations():
    """As text, since ``seams.declared()`` has those of one Airflow line alone."""
    return "\n".join(text for file, text in SOURCES.items() if file.parent.name == "seams")


def test_every_private_name_is_declared():
    declared = set(re.findall(r'[.:](\w+)"', declarations()))
    private = set(filter(is_private, used_names())) - set(own_names()) - PUBLIC - ADDED_BY_US
    assert "_emit_dagrun_span" in private
    assert private - declared == set(), "Declare these with rely_on, in seams/private_names.py."


def test_every_private_module_is_declared():
    modules = {
        node.module
        for node in NODES
        if isinstance(node, ast.ImportFrom) and re.match(r"airflow(\.\w+)*\._", node.module)
    }
    assert modules
    assert {module for module in modules if f'"{module}' not in declarations()} == set()

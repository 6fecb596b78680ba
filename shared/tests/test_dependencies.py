import ast
import importlib.metadata
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from webhooks_devel.environment import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {canonicalize_name(each.name): each for each in map(Requirement, PROJECT["dependencies"])}
del REQUIRED["apache-airflow"]  # It stands for all that makes up the package ``airflow``.


def imported():
    for file in ROOT.glob("*/src/airflow_webhooks/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_what_is_declared_is_what_is_imported():
    packages = set(imported()) - sys.stdlib_module_names - {"airflow", "airflow_webhooks"}
    distributions = importlib.metadata.packages_distributions()
    assert {canonicalize_name(distributions[package][0]) for package in packages} == set(REQUIRED)


def test_the_bounds_take_what_is_installed_beside_this_airflow():
    version = importlib.metadata.version
    assert [name for name, each in REQUIRED.items() if version(name) not in each.specifier] == []

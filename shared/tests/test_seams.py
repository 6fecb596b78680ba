import importlib
import subprocess
import sys

import pytest

from airflow_webhooks.shared import seams
from webhooks_devel.environment import ROOT

HOST = """
class Thing:
    def double(self, number):
        return number * 2

    @classmethod
    def name(cls):
        return cls.__name__

    def halves(self, number) -> "tuple[int, int]":
        return number // 2, number - number // 2
"""


@pytest.fixture
def host(tmp_path, monkeypatch, request):
    """The name of a module that is not imported yet, and a clean slate of seams."""
    import airflow  # noqa: F401

    name = f"host_{request.node.originalname}_{len(request.node.name)}_{id(request.node)}"
    (tmp_path / f"{name}.py").write_text(HOST)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(seams, "_seams", [])
    return name


def test_every_seam_fits_this_airflow():
    import airflow  # noqa: F401

    assert seams.problems() == []
    assert {seam.attached for seam in seams.declared()} == {True}


def test_a_target_has_one_seam():
    import airflow  # noqa: F401

    targets = [seam.target for seam in seams.declared()]
    assert [target for target in targets if targets.count(target) > 1] == []


def test_the_seams_page_lists_every_seam():
    import airflow  # noqa: F401

    page = (ROOT / "docs" / "seams.md").read_text()
    targets = [seam.target.removeprefix("airflow.") for seam in seams.declared() if seam.changes_airflow]
    assert [target for target in targets if f"`{target}`" not in page] == []


def test_a_seam_attaches_once_when_its_target_is_imported(host):
    seams.wrap(f"{host}:Thing.double", feature="f", reason="")(
        lambda original, self, number: original(self, number) + 1
    )
    seams.wrap(f"{host}:Thing.name", feature="f", reason="")(lambda original, cls: original(cls).upper())
    assert host not in sys.modules
    module = importlib.import_module(host)
    seams.declared()[0].attach(module)
    assert (module.Thing().double(2), module.Thing.name()) == (5, "THING")


@pytest.mark.parametrize(
    ("target", "wrapper", "cause"),
    [
        ("Thing.triple", lambda original, self, number: 0, "triple"),
        ("Thing.double", lambda original, self, count: 0, r"takes \(self, number\)"),
        ("Thing.double", lambda original, self: 0, r"takes \(self, number\)"),
        ("Thing.double", lambda original, self, *, other, **rest: 0, r"takes \(self, number\)"),
    ],
)
def test_a_seam_that_does_not_fit_breaks_its_own_feature_and_no_import(host, target, wrapper, cause):
    seams.wrap(f"{host}:{target}", feature="cancel_on", reason="")(wrapper)
    assert importlib.import_module(host).Thing().double(2) == 4
    seams.require("another feature")
    with pytest.raises(seams.SeamError, match=f"cancel_on cannot work.*{target}.*{cause}"):
        seams.require("cancel_on")


@pytest.mark.parametrize(
    ("target", "length", "fits"), [("halves", 2, True), ("halves", 3, False), ("double", 2, False)]
)
def test_a_seam_that_builds_the_result_needs_a_tuple_of_that_length(host, target, length, fits):
    seams.wrap(f"{host}:Thing.{target}", returns=length, feature="f", reason="")(
        lambda original, self, number: ()
    )
    assert ["not a tuple of" in problem for problem in seams.problems()] == ([] if fits else [True])


def test_a_name_that_we_rely_on_is_left_as_it_is_and_is_a_misfit_once_it_has_gone(host):
    seams.rely_on(f"{host}:Thing.double", feature="kept", reason="")
    seams.rely_on(f"{host}:Thing.triple", feature="gone", reason="")
    assert not hasattr(importlib.import_module(host).Thing.double, "__wrapped__")
    seams.require("kept")
    with pytest.raises(seams.SeamError, match=r"gone cannot work.*Thing\.triple"):
        seams.require("gone")


def test_a_missing_module_is_a_problem(host):
    seams.extend("no_such_module:Thing", feature="f", reason="")(print)
    assert "no_such_module" in seams.problems("f")[0]


def test_an_unsupported_airflow_is_left_alone_and_its_features_refuse(host, monkeypatch):
    monkeypatch.setattr("airflow.__version__", "3.5.0")
    seams.wrap(f"{host}:Thing.double", feature="cancel_on", reason="")(lambda original, self, number: 0)
    assert importlib.import_module(host).Thing().double(2) == 4
    with pytest.raises(seams.SeamError, match=r"3\.5\.0"):
        seams.require("cancel_on")


@pytest.mark.parametrize(
    "first",
    [
        "from airflow_webhooks.sdk import *",
        "import airflow_webhooks.sdk.topics",
        "import airflow.sdk.bases.operator",
    ],
)
def test_either_package_can_be_imported_first(first):
    program = (
        f"{first}\n"
        "from airflow.sdk import DAG, WebhookMatch, WebhookTopic\n"
        "dag = DAG('d', schedule=WebhookTopic('github/*/push'), cancel_on=WebhookMatch('github'))\n"
        "from airflow_webhooks.shared import seams\n"
        "print(dag.cancel_on, [s.problem for s in seams.declared() if s.problem])\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout.endswith("(WebhookMatch('github'),) []\n"), done.stderr

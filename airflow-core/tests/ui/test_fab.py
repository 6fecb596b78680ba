"""FAB would slow every process and change what the benchmarks measure, so it gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from webhooks_devel.environment import ROOT

FAB = ROOT / ".venvs" / "fab"


@pytest.mark.ci_only
@pytest.mark.skipif(not FAB.is_dir(), reason="FAB is not installed: run `make fab`")
def test_the_pages_and_the_api_under_fab():
    tests = Path(__file__).with_name("under_fab.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--db", "sqlite", tests]
    environment = os.environ | {"PYTHONPATH": str(FAB)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr

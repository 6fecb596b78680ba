"""An Airflow that a seam does not fit: only that seam's features refuse."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_webhooks.shared import seams


@pytest.mark.ci_only
@pytest.mark.postgres  # One database is enough.
def test_each_seam_as_a_misfit(session, tmp_path):
    results = tmp_path / "results.jsonl"
    program = Path(__file__).with_name("each_misfit.py")
    done = subprocess.run([sys.executable, program, results], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-5000:]
    stock, *cases = map(json.loads, results.read_text().splitlines())
    assert stock[0] == "success", stock
    played_alone = [case for case in cases if len(case["targets"]) == 1]
    assert len(cases) == len(played_alone) + 2  # Also none, and all.
    assert {s.target for s in seams.declared() if s.changes_airflow} <= {
        c["targets"][0] for c in played_alone
    }
    assert {s.features for s in seams.declared()} == {tuple(case["features"]) for case in played_alone}
    for case in cases:
        assert case["plain"] == stock, case["targets"]
        for feature, outcome in case["uses"].items():
            if len(case["targets"]) > 1 and feature == "response_poll_window":
                assert "Invalid arguments" in outcome  # Nothing of ours is left to name a seam.
            elif feature in case["features"]:
                assert outcome.startswith("Refused"), (case["targets"], outcome)
                assert any(target in outcome for target in case["targets"])
            else:
                assert outcome is None, (case["targets"], outcome)


def test_a_topic_is_an_import_error_when_the_schedulers_seam_does_not_fit(sync_dags, monkeypatch):
    from webhooks_devel.dags import LABELED, SYNCHRONIZED, preview

    started, plain = (
        preview(schedule=LABELED | SYNCHRONIZED, cancel_on=None),
        preview(schedule=None, cancel_on=None),
    )
    seam = next(s for s in seams.declared() if "scheduler" in s.module and "WebhookTopic" in s.features)
    monkeypatch.setattr(seam, "problem", "It could not attach.")
    sync_dags(plain)
    with pytest.raises(RuntimeError, match="Dag 'preview': It could not attach"):
        sync_dags(started)


def test_the_dag_processor_tries_the_other_components_seams_before_it_parses(session):
    program = (
        "from airflow.dag_processing.manager import DagFileProcessorManager\n"
        "from airflow_webhooks.shared import features, seams\n"
        "DagFileProcessorManager(max_runs=1).before_run()\n"
        "needed = [s for s in seams.declared() if set(s.features) & set(features.DECLARED_IN_DAGS)]\n"
        "print([s.target for s in needed if not s.attached])\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout.endswith("\n[]\n") or done.stdout == "[]\n", done.stdout + done.stderr

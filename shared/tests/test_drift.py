import importlib

import airflow

from airflow_webhooks.shared import drift, seams


def test_the_seams_targets_are_as_recorded():
    [(release, recorded)] = [
        e for e in drift.recorded().items() if e[0].startswith(f"{seams.airflow_line()}.")
    ]
    changed = sorted({target for target, _ in recorded.items() ^ drift.installed().items()})
    advice = "Read these in Airflow, see that their seams still hold, and run `make digests`."
    assert (changed, release) == ([], airflow.__version__), advice


def test_a_digest_is_of_airflows_own_source_and_follows_its_body(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def digest_of(name, body, wrapper):
        monkeypatch.setattr(seams, "_seams", [])
        (tmp_path / f"{name}.py").write_text(f"def double(number):\n    return {body}\n")
        importlib.invalidate_caches()
        seams.wrap(f"{name}:double", feature="f", reason="")(wrapper)
        return drift.installed()[f"{name}:double"]

    first = digest_of("drift_first", "number * 2", lambda original, number: 1)
    assert digest_of("drift_same", "number * 2", lambda original, number: 2) == first
    assert digest_of("drift_other", "number + number", lambda original, number: 1) != first

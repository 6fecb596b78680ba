"""``make digests``: records the seams' targets in the installed Airflow, in place of its line's last."""

from __future__ import annotations

import json
import os
import tempfile


def main() -> None:
    import airflow

    from airflow_webhooks.shared import drift, seams

    line = f"{seams.airflow_line()}."
    record = {release: each for release, each in drift.recorded().items() if not release.startswith(line)}
    record[airflow.__version__] = drift.installed()
    drift.RECORD.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["AIRFLOW_HOME"]:
        main()

"""
How a supervisor tells its task's process of a cancel: with a file, written before the signal.

Their socket will not do. Only the task starts a round trip, and a signal can land in the middle of one.
"""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from pathlib import Path

from airflow_webhooks.shared.cancel_notice import CancelNotice

QUESTION_KEY = "airflow-webhooks:cancel"
"""A task that reads this key of its state store has its supervisor ask the server and write the file."""


class NoticeFile:
    def __init__(self, task_instance_id: object) -> None:
        self._path = Path(tempfile.gettempdir(), f"airflow-webhooks-cancel-{task_instance_id}")
        # The folder is everybody's. With run_as_user, the supervisor is the user who called sudo.
        self._writers = {os.geteuid(), int(os.environ.get("SUDO_UID", os.geteuid()))}

    def write(self, notice: CancelNotice) -> None:
        with self._path.open("x") as file:
            os.fchmod(file.fileno(), 0o644)
            json.dump(dataclasses.asdict(notice), file)

    def read(self) -> CancelNotice | None:
        try:
            if self._path.lstat().st_uid not in self._writers:
                return None
            return CancelNotice(**json.loads(self._path.read_text()))
        except (OSError, ValueError):  # There is none, or it is half written and its signal is yet to come.
            return None

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

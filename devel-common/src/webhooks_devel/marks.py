"""
Files through which a test Dag and its test talk.

In a task, callback or trigger, call ``leave`` and ``hold``. The test uses ``live.marks``.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from webhooks_devel.waiting import wait_until

FOLDER_VARIABLE = "WEBHOOKS_MARKS"

_HOLD_SECONDS = 900


class Marks:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, name: str, kind: str) -> Path:
        return self.folder / f"{quote(name, safe='')}.{kind}"

    def leave(self, name: str, value: Any = True) -> None:
        with self._path(name, "mark").open("ab", buffering=0) as file:
            file.write(json.dumps(value, default=str).encode() + b"\n")

    def read(self, name: str) -> list[Any]:
        """Return the values left under a name, oldest first."""
        path = self._path(name, "mark")
        # What follows the last newline is still being written.
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def hold(self, name: str) -> None:
        self.leave(name, os.getpid())
        wait_until(f"the release of {name}", self._path(name, "released").exists, _HOLD_SECONDS, interval=0.1)

    def release(self, name: str) -> None:
        self._path(name, "released").touch()


def leave(name: str, value: Any = True) -> None:
    """Add a JSON value to the marks of this name."""
    Marks(Path(os.environ[FOLDER_VARIABLE])).leave(name, value)


def hold(name: str) -> None:
    """Leave this process's id as a mark, and block until the test releases the name."""
    Marks(Path(os.environ[FOLDER_VARIABLE])).hold(name)


def read(name: str) -> list[Any]:
    return Marks(Path(os.environ[FOLDER_VARIABLE])).read(name)

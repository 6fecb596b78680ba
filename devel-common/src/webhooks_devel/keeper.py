"""
Runs one command, and ends it and all its descendants when standard input closes.

The pipe closes however its owner dies, SIGKILL included. Prints the command's pid, and later its exit code.
Usage: keeper.py LOG STOP_SIGNAL USER COMMAND...
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pwd
import subprocess
import sys
import threading
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 30


def _report_exit(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, b"%d\n" % child.wait())


def main(log: str, stop_signal: str, user: str, *command: str) -> None:
    if sys.platform == "linux":
        # Orphans, such as the tasks of a killed scheduler, become our children and so stay within reach.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    identity: dict[str, Any] = {}
    if user:
        identity = {"user": user, "group": pwd.getpwnam(user).pw_gid, "extra_groups": []}
    with open(log, "ab") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **identity,
        )
    try:
        os.write(1, b"%d\n" % child.pid)
        reporter = threading.Thread(target=_report_exit, args=[child])
        reporter.start()
        sys.stdin.read()
        child.send_signal(int(stop_signal))
        reporter.join(_GRACE_SECONDS)
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    main(*sys.argv[1:])

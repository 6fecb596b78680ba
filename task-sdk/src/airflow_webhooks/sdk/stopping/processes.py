"""Ending a cancelled task's process, and everything that it has started."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from typing import Any

import psutil

# Airflow's own wait wakes only for output, so it can sleep through the exit of a process with children.
_CHECK_SECONDS = 0.05


def end_processes(supervisor: Any, cleanup_seconds: float) -> bool:
    """Send SIGTERM, and SIGKILL to what outlasts the time. Return whether all ended by themselves."""
    deadline = time.monotonic() + cleanup_seconds
    descendants = _descendants(supervisor.pid)
    signalled = {process for process in descendants if _group_of(process) == supervisor.pid}
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor._signal_subprocess(signal.SIGTERM)

    def serve() -> bool:
        """Pass on logs and answer requests for a moment. Return whether the task's own process is alive."""
        return supervisor._service_subprocess(_CHECK_SECONDS, expect_signal=signal.SIGTERM) is None

    while serve() and time.monotonic() < deadline:
        descendants |= _descendants(supervisor.pid)
    # Those in a session of their own were left to on_kill, until now.
    _send(signal.SIGTERM, descendants - signalled)
    while (
        left := [process for process in descendants if _is_alive(process)]
    ) and time.monotonic() < deadline:
        serve()
    _send(signal.SIGKILL, left)
    if supervisor._exit_code is not None:
        return not left
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor._signal_subprocess(signal.SIGKILL)
    while supervisor._service_subprocess(_CHECK_SECONDS, expect_signal=signal.SIGKILL) is None:
        pass
    return False


def _descendants(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _send(signum: signal.Signals, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signum)

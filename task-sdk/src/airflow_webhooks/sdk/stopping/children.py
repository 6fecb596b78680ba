"""Stopping the child processes in which the standard provider runs work that no ``on_kill`` stops."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PROVIDER = "airflow.providers.standard"
_READERS = (f"{_PROVIDER}.utils.python_virtualenv", f"{_PROVIDER}.sensors.bash")
_CHECK_SECONDS = 0.01
_PIPE_BYTES = 1 << 20


@contextlib.contextmanager
def interruptible_script(task: Any, log_socket: socket.socket | None) -> Iterator[None]:
    """If the task runs its function in another interpreter, have a cancel raise there too."""
    operators = sys.modules.get(f"{_PROVIDER}.operators.python")
    kinds = (operators.PythonVirtualenvOperator, operators.ExternalPythonOperator) if operators else ()
    if log_socket is None or not isinstance(task, kinds):
        yield
        return
    with log_socket.dup() as inherited:  # The script sees the notice on it.
        inherited.set_inheritable(True)
        text = Path(__file__).with_name("in_script.py").read_text()
        # The call goes after the user's function, so that the function keeps its line numbers. It runs in a
        # namespace of its own.
        call = f"{text}\ninterrupt_on_cancel({inherited.fileno()})"
        own = task.get_python_source
        vars(task)["get_python_source"] = lambda: f"{own()}\nexec({call!r}, {{}})\n"
        try:
            yield
        finally:
            del vars(task)["get_python_source"]


def let_child_finish(log: Any) -> None:
    """
    If the interrupted code is reading a child process, signal the child, and log its output until it exits.

    Raising any sooner would close the child's pipe and delete its files in the middle of its clean-up.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _READERS:
            for child in list(frame.f_locals.values()):
                if type(child) is subprocess.Popen and child.poll() is None:
                    _signal(child.pid)
                    _pass_on_output(child, log)


def _signal(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        if os.getpgid(pid) == pid:
            os.killpg(pid, signal.SIGTERM)
        elif os.getpgrp() != os.getpid():  # Behind ``sudo``, the worker's signal reaches this process alone.
            os.kill(pid, signal.SIGTERM)


def _pass_on_output(child: subprocess.Popen[bytes], log: Any) -> None:
    if not child.stdout or child.stdout.closed:
        return
    # By descriptor, as the interrupted code holds the file object.
    descriptor, rest, has_gone = child.stdout.fileno(), b"", False
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        # Do not wait for the pipe to close: a process that the child started can keep it open.
        while not has_gone:
            has_gone = child.poll() is not None
            if selector.select(_CHECK_SECONDS):
                if not (data := os.read(descriptor, _PIPE_BYTES)):
                    break
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    log.info(line.decode(errors="replace"))
    if rest:
        log.info(rest.decode(errors="replace"))

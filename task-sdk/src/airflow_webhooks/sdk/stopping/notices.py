"""
How a supervisor tells its task's process of a cancel: back along the log's socket, before the signal.

Nothing else travels that way, and the socket reaches a task behind ``sudo`` too. The socket for requests will
not do: only the task starts a round trip, and a signal can land in the middle of one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import socket
from typing import Any

import structlog

from airflow_webhooks.shared.cancel_notice import CancelNotice

QUESTION_KEY = "airflow-webhooks:cancel"
"""A task that reads this key of its state store has its supervisor ask the server and post the notice."""

_MAX_BYTES = 65536

# By task instance id, for a task that runs in its supervisor's process, as in ``dag.test()``.
_posted: dict[object, CancelNotice] = {}
_inbox: socket.socket | None = None


def post(supervisor: Any, notice: CancelNotice) -> None:
    _posted[supervisor.id] = notice
    data = json.dumps(dataclasses.asdict(notice)).encode()
    for key in supervisor.selector.get_map().values():
        channel = key.fileobj
        # The log's socket that a task gets after ``sudo`` has no name. Other languages' tasks log over TCP.
        is_local = isinstance(channel, socket.socket) and channel.family == socket.AF_UNIX
        if is_local and supervisor._open_sockets.get(channel, "logs") == "logs":
            with contextlib.suppress(OSError):  # The process has gone.
                channel.send(data, socket.MSG_DONTWAIT)


def withdraw(supervisor: Any) -> None:
    del _posted[supervisor.id]


def open_inbox() -> None:
    """Call this in the task's process before its Dag file runs, which may set up logging anew."""
    global _inbox
    # A task whose log goes elsewhere must still run.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        log_file = structlog.get_config()["logger_factory"].io
        inbox = socket.fromfd(log_file.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        inbox.setblocking(True)  # With a default timeout, a look would wait for it.
        _inbox = inbox


def read(task_instance_id: object) -> CancelNotice | None:
    if _inbox is None or task_instance_id in _posted:
        return _posted.get(task_instance_id)
    try:
        # It stays there, for the task's forks to see too.
        return CancelNotice(**json.loads(_inbox.recv(_MAX_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)))
    except (OSError, ValueError):  # There is none.
        return None

"""Servers that cannot outlive the process that started them."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from webhooks_devel.waiting import wait_until

HOST = "127.0.0.1"

_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """Return a loopback port that stays free for a server that starts late or restarts."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, 0))
    port: int = reservation.getsockname()[1]
    if sys.platform == "linux":
        # Linux lets a server listen beside this socket, and hands the port to nobody else.
        _reservations.append(reservation)
    else:
        reservation.close()
    return port


class Process:
    """A command that can be started, killed and started again. Its output goes to ``log``."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        user: str = "",
        stop_signal: signal.Signals = signal.SIGKILL,
    ) -> None:
        self.log = log
        self.pid = 0
        self._env = env
        keeper = Path(__file__).with_name("keeper.py")
        self._command = [sys.executable, "-P", keeper, log, str(stop_signal.value), user, *command]
        self._keepers: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        if self.running:
            raise RuntimeError(f"{self.log.stem} is already running")
        keeper = subprocess.Popen(
            list(map(str, self._command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=self._env,
            cwd=self.log.parent,
            start_new_session=True,
        )
        self._keepers.append(keeper)
        assert keeper.stdout
        if not (pid := keeper.stdout.readline()):
            raise RuntimeError(f"{self.log.stem} could not be started")
        self.pid = int(pid)

    @property
    def running(self) -> bool:
        if not self._keepers:
            return False
        # The keeper's second line is the exit code.
        output = select.poll()
        output.register(self._keepers[-1].stdout or -1)
        return not output.poll(0)

    def kill(self, signum: signal.Signals = signal.SIGKILL) -> None:
        """Signal the main process alone, and wait for its end. What it leaves behind lives until ``stop``."""
        if self.running:
            os.kill(self.pid, signum)
            wait_until(f"{self.log.stem} to exit", lambda: not self.running, interval=0.01)

    def stop(self) -> None:
        """End the process and everything that it ever started."""
        while self._keepers:
            self._keepers.pop().communicate()

    def tail(self, lines: int = 30) -> str:
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        return "\n".join([f"--- {self.log}", *text.splitlines()[-lines:]])

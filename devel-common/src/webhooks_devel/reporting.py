"""The job that writes commit statuses, driven by hand inside the test process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import time_machine
from airflow._shared.timezones import timezone
from sqlalchemy.orm import Session

from airflow_webhooks.core.statuses.job import Reporter
from airflow_webhooks.core.steering.rerunning import rerun
from webhooks_devel.components import beside
from webhooks_devel.waiting import TIMEOUT


class SteppedReporter:
    """Its clock can run ahead of everybody else's, so that no test waits for a retry."""

    def __init__(self, test_session: Session) -> None:
        self._test_session = test_session
        self._ahead = timedelta()
        self.real = Reporter(rerun)

    def step(self, after: float = 0, *, sweep: bool = False) -> None:
        """Let so many seconds pass, look once, and wait for the writers."""
        self._ahead += timedelta(seconds=after)
        with beside(self._test_session), self._clock():
            if sweep:
                self.real.sweep()
            for thread in self.real.look():
                thread.join(TIMEOUT)

    def restart(self) -> None:
        """Hand the job to another scheduler."""
        self.real.close()
        self.real = Reporter(rerun)

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        with (
            time_machine.travel(timezone.utcnow() + self._ahead) if self._ahead else contextlib.nullcontext()
        ):
            yield

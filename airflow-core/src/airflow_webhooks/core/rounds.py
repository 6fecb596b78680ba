"""
Which runs a round of scheduling creates and examines.

In a round, Airflow starts a few queued runs, examines a few running ones, and only then queues tasks. It
takes the runs that have waited longest. Three rules keep deliveries and other work out of each other's way:

- A round creates fewer runs than Airflow starts, or a backlog would keep the next delivery's run queued.
- The round that a delivery wakes is *short*: it examines only new runs. Each older run would cost the
  delivery's task about 5 ms, and a resume would miss its target in ``make bench``.
- A burst can make hundreds of runs, and any other run would wait for all of them at each of its tasks. So
  while Dags with a backlog fill the rounds, a round examines a few runs of other Dags as well.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from airflow.models.dagrun import DagRun

from airflow_webhooks.core.db.statements import among, rewriting

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


_RUNS_PER_STEP = 5
"""A Dag's runs cost less if they are created together, but a new cancel waits for a step to end."""


class Rounds:
    def __init__(self) -> None:
        self._is_short = False
        self._with_deliveries: set[str] = set()
        self._with_backlog: set[str] = set()
        self._in_line: list[str] = []

    def begin(self, *, for_delivery: bool) -> None:
        # Two short rounds never follow each other, or a stream of deliveries would starve the older runs.
        self._is_short = for_delivery and not self._is_short

    def note_deliveries(self, dag_ids: Collection[str]) -> None:
        """
        Note the Dags that have queued deliveries.

        A Dag that has some in two looks in a row has a backlog.
        """
        self._with_backlog |= self._with_deliveries.intersection(dag_ids)
        self._with_deliveries = set(dag_ids)

    def has_deliveries(self, dag_id: str) -> bool:
        return dag_id in self._with_deliveries

    def create_runs(self, dag_ids: Collection[str], start: Callable[[str, int], int]) -> bool:
        """
        Share out the runs that a round may create, and return whether any Dag may have more deliveries.

        Each Dag that is not yet in line gets an equal share. A Dag that uses up its share joins the line, and
        the Dags in line take turns at what is left.

        :param start: Takes a Dag id and a limit, creates at most that many runs, and returns how many it
            created.
        """
        room = max(1, DagRun.DEFAULT_DAGRUNS_TO_EXAMINE * 3 // 4)
        line = self._in_line = [dag_id for dag_id in self._in_line if dag_id in dag_ids]
        new = sorted(set(dag_ids).difference(line))

        def take_turn(dag_id: str, most: int) -> int:
            most = min(max(1, most), _RUNS_PER_STEP)
            if (count := start(dag_id, most)) == most:
                line.append(dag_id)
            return count

        has_waited = bool(line)  # Then the first in line gets a turn, however many Dags are new.
        room -= sum(take_turn(dag_id, room // len(new)) for dag_id in new)
        while line and (room > 0 or has_waited):
            room, has_waited = room - take_turn(line.pop(0), room), False
        return bool(line)

    def runs_to_examine(
        self, airflow_picks: Callable[[], Iterable[DagRun]], *, session: Session
    ) -> list[DagRun]:
        def pick(only: Any, limit: int) -> list[DagRun]:
            with rewriting(DagRun, lambda query: query.where(only).limit(limit), session=session):
                return list(airflow_picks())

        most = DagRun.DEFAULT_DAGRUNS_TO_EXAMINE
        if self._is_short:
            return pick(DagRun.last_scheduling_decision.is_(None), most)
        runs = list(airflow_picks())
        if len(runs) < most or self._with_backlog.isdisjoint(run.dag_id for run in runs):
            # A Dag keeps its backlog until its runs no longer fill the rounds, even if its queue is empty.
            self._with_backlog &= self._with_deliveries
            return runs
        of_others = ~among(DagRun.dag_id, sorted(self._with_backlog), session=session)
        return list(dict.fromkeys([*runs, *pick(of_others, max(1, most // 4))]))

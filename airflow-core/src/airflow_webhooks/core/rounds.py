"""
Which running runs Airflow examines in a round.

Airflow examines a few runs, those that have waited longest, and only then queues tasks. That has two costs:

- A delivery's task waits until the other runs have been examined, about 5 ms for each. So the round that a
  delivery wakes is *short*: it takes only new runs. Without it, a resume misses its benchmark's target.
- A burst of deliveries can make hundreds of runs, and any other run then waits for all of them at each of its
  tasks. So while Dags with a backlog fill the rounds, a round takes a few runs of other Dags as well.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from airflow.models.dagrun import DagRun

from airflow_webhooks.core.db.statements import among, rewriting

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


class Rounds:
    def __init__(self) -> None:
        self._is_short = False
        self._with_deliveries: set[str] = set()
        self._with_backlog: set[str] = set()

    def begin(self, *, for_delivery: bool) -> None:
        self._is_short = for_delivery and not self._is_short  # A stream of deliveries must starve no run.

    def note_deliveries(self, dag_ids: Collection[str]) -> None:
        """Take the Dags for which a look has found deliveries. Found twice in a row, they are a backlog."""
        self._with_backlog |= self._with_deliveries.intersection(dag_ids)
        self._with_deliveries = set(dag_ids)

    def has_deliveries(self, dag_id: str) -> bool:
        return dag_id in self._with_deliveries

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
            self._with_backlog &= self._with_deliveries  # A Dag's last runs outlast its backlog.
            return runs
        of_others = ~among(DagRun.dag_id, sorted(self._with_backlog), session=session)
        return list(dict.fromkeys([*runs, *pick(of_others, max(1, most // 4))]))

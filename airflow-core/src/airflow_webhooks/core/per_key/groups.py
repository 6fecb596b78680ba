"""The other Dags of a group, and what each has about a key. ``rules.give_way`` says who goes first."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from sqlalchemy import exists, select, update

from airflow_webhooks.core.cancels.matching import RUNS_NEAR
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import NOT_FILED, dag_per_key, inbound_event_queue, inbound_key_queue
from airflow_webhooks.core.db.teams import teams_of
from airflow_webhooks.core.per_key.policies import read_policies
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Reading
from airflow_webhooks.core.per_key.rules import Decision, Rival, decide, give_way
from airflow_webhooks.core.per_key.writing import KeyWriter, retention
from airflow_webhooks.core.runs.about import has_digest_among
from airflow_webhooks.core.runs.work import runs_at_work
from airflow_webhooks.core.starts.runs import can_get_runs
from airflow_webhooks.shared.per_key import WebhookRuns

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_policy, _keys, _queue = dag_per_key.c, inbound_key_queue.c, inbound_event_queue.c


def lock_group(name: str, *, session: Session) -> None:
    """
    Lock a group, so that one scheduler at a time works on its keys.

    The Dag processor locks in this order too.
    """
    of_group = select(_policy.dag_id).where(_policy.group_name == name)
    session.connection().execute(of_group.order_by(_policy.dag_id).with_for_update()).all()


def others_in_group(dag_id: str, name: str | None, *, session: Session) -> dict[str, WebhookRuns]:
    """
    Return the other Dags of a group.

    A Dag of another team is no member, even if it names the same group.
    """
    if not name:
        return {}
    named = read_policies(_policy.group_name == name, _policy.dag_id != dag_id, session=session)
    teams = teams_of([dag_id, *named], session=session)
    return {other: runs for other, runs in sorted(named.items()) if teams.get(other) == teams.get(dag_id)}


class Group:
    """A Dag's group as that Dag sees it, within one transaction. A Dag without a group has no rivals."""

    def __init__(self, own: KeyReader) -> None:
        self._dag_id, self._name, self._session = own.dag_id, own.runs.per_key.group, own.session
        self._execute = own.session.connection().execute

    @cached_property
    def _readers(self) -> dict[str, KeyReader]:
        others = others_in_group(self._dag_id, self._name, session=self._session)
        return {dag_id: KeyReader(dag_id, runs, self._session) for dag_id, runs in others.items()}

    @cached_property
    def _in_line(self) -> list[str]:
        """The other Dags that can get runs. A paused or broken Dag's deliveries keep nobody waiting."""
        able = select(DagModel.dag_id).where(DagModel.dag_id.in_(self._readers), can_get_runs)
        return list(self._execute(able).scalars()) if self._readers else []

    def hold_back(self, decided: Collection[tuple[Reading, Decision]], now: datetime) -> None:
        """Withdraw each decided start whose key another Dag of the group is using, or is to use first."""
        ready = [(reading, decision) for reading, decision in decided if decision.start and reading.queue.key]
        if not ready or not self._readers:
            return
        own = [reading for reading, _ in ready]
        of_dags = [self._rivals(reader, own, now) for reader in self._readers_near(own)]
        for reading, decision in ready:
            give_way(self._dag_id, decision, [rival for its in of_dags for rival in its[reading.queue.id]])

    def _readers_near(self, own: Sequence[Reading]) -> list[KeyReader]:
        """Keep the Dags that may have a run or a delivery about these keys, as a group can have hundreds."""
        readers, session = self._readers, self._session
        digests = [one for reading in own if reading.queue.key for one in reading.queue.key.digests]
        at_work = [run.row for run in runs_at_work(DagRun.dag_id.in_(readers), session=session)]
        # As in ``active_runs``, no index leads from a key to a conf, or cheaply to the run of a set.
        near = {run.dag_id for run in at_work if run.conf or readers[run.dag_id].runs.takes_sets}
        if dag_of := {run.id: run.dag_id for run in at_work if run.dag_id not in near}:
            runs = RUNS_NEAR.where(among(DagRun.id, list(dag_of), session=session))
            near.update(dag_of[run_id] for run_id in self._execute(runs, {"digests": digests}).scalars())
        queues = select(_keys.dag_id).where(has_digest_among(_keys, digests, session=session))
        near.update(self._execute(queues).scalars())
        return [reader for dag_id, reader in readers.items() if dag_id in near]

    def _rivals(self, reader: KeyReader, own: Sequence[Reading], now: datetime) -> dict[str, list[Rival]]:
        queues = [reading.queue for reading in own]
        active = reader.active_runs(queues, {r.queue.id: r.deliveries.values() for r in own})
        found = {q.id: [Rival(reader.dag_id, run) for run in active[q.id].values()] for q in queues}
        if reader.dag_id not in self._in_line:
            return found
        free = [queue for queue in queues if not found[queue.id]]
        near = reader.queues_near([queue.key for queue in free if queue.key])
        theirs = {its.id: its for queue in free for its in near.near(queue.key) if its.deliveries}
        for reading in reader.read(list(theirs.values())):
            if place := decide(reader.runs, reading.state, now, retention()).place:
                for queue in filter(reading.queue.is_about, free):
                    found[queue.id].append(Rival(reader.dag_id, place=place))
        return found

    def file_new_deliveries(self, now: datetime) -> bool:
        """
        File the other Dags' new deliveries, so that each has its place in line.

        Return whether any are left.
        """
        has_more = False
        for dag_id in self._with_new_deliveries():
            filed = KeyWriter(self._readers[dag_id]).file_new_deliveries(now)
            has_more |= bool(filed.up_to)
            if filed.deliveries:
                self._execute(update(dag_per_key).filter_by(dag_id=dag_id).values(due_at=now))
        return has_more

    def _with_new_deliveries(self) -> list[str]:
        if not self._in_line:
            return []
        is_new = exists().where(
            among(_queue.key_queue_id, [NOT_FILED], session=self._session), _queue.dag_id == _policy.dag_id
        )
        query = select(_policy.dag_id).where(_policy.dag_id.in_(self._in_line), is_new)
        return sorted(self._execute(query).scalars())

    def wake_own_keys(self, now: datetime) -> None:
        """Look again at the keys that wait for a delivery of a Dag which is no longer in line."""
        if self._name:
            is_free = _keys.behind_dag.is_not(None), _keys.behind_dag.not_in(self._in_line)
            own = update(inbound_key_queue).where(_keys.dag_id == self._dag_id, _keys.behind_run.is_(None))
            self._execute(own.where(*is_free).values(due_at=now))

    def wake_others(self, queues: Collection[KeyQueue], now: datetime) -> bool:
        """Have the Dags that wait for these keys' deliveries look again. Return whether there are any."""
        digests = [one for queue in queues if queue.key for one in queue.key.digests]
        if not self._name or not digests:
            return False
        are_behind = _keys.behind_dag == self._dag_id, _keys.behind_run.is_(None)
        near = update(inbound_key_queue).where(has_digest_among(_keys, digests, session=self._session))
        return bool(self._execute(near.where(*are_behind).values(due_at=now)).rowcount)

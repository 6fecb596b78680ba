"""What the checker judges: the sender's log, the outages, the tasks' notes, and rows read with plain SQL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil
import sqlalchemy as sa

from webhooks_devel.environment import LINE
from webhooks_devel.marks import Marks
from webhooks_devel.soak.traffic import Event, event_of

DROPPED = "dropped"
"""The answer of an attempt that never got to a server."""


@dataclass(frozen=True)
class Attempt:
    event: Event
    delivery_id: str
    sent_at: float
    answered_at: float
    status: int | None
    answer: str
    together: tuple[int, ...] = ()  # The events of its request.
    listed: bool = False

    @property
    def acknowledged(self) -> bool:
        return self.status in (200, 202)


@dataclass(frozen=True)
class Call:
    """One request to the URL of a callback."""

    url: str
    is_final: bool  # Otherwise it reports progress.
    sent_at: float
    answered_at: float
    status: int | None


@dataclass
class Outage:
    process: str
    killed: bool  # Or it exited by itself.
    start: float
    end: float = float("inf")


@dataclass
class Wait:
    state: str
    event: int | None


@dataclass
class Run:
    dag_id: str
    run_id: str
    state: str
    ended_at: float | None = None
    cancelled_by: int | None = None  # The event that its note names.
    events: list[int] = field(default_factory=list)
    tasks: dict[str, str | None] = field(default_factory=dict)
    audits: list[str | None] = field(default_factory=list)  # The task of each, or None for the run.
    waits: list[Wait] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # The try of each.
    resumes: list[tuple[int, int]] = field(default_factory=list)  # The try and the event of each.
    callbacks: list[str] = field(default_factory=list)
    live_processes: int = 0
    queued_at: float = 0
    tries: dict[str, int] = field(default_factory=dict)  # The last of each task.
    started_at: float = 0  # Of the last try of any task.
    interrupts: list[int] = field(default_factory=list)  # The try of each.
    reads: list[list[int]] = field(default_factory=list)  # The events whose payloads each try was given.


@dataclass
class State:
    """Records, asset events and requests are given by the ids of their events."""

    records: list[int]
    asset_events: list[int]
    requests: list[tuple[int, str, str]]  # With the Dag and the state.
    runs: list[Run]
    # Those that name their runs: a child, or one that is replaced.
    named_requests: list[tuple[int, str, str]] = field(default_factory=list)
    recovered: int = 0


@dataclass
class Evidence:
    attempts: list[Attempt]
    outages: list[Outage]
    memory: dict[str, list[float]]  # MiB of each process, sampled evenly since its last start.
    state: State
    shown: dict[tuple[str, str], str] | None = None  # By commit and name, in GitHub's words, if Dags report.
    left_open: list[tuple[str, str]] = field(default_factory=list)  # Twins are listed twice.
    calls: list[Call] = field(default_factory=list)
    upgraded_at: float | None = None  # No Dag reported before.


# Airflow's own row says which delivery an event is of, unless teams must not learn that from it.
_DELIVERY_OF_EVENT = (
    "coalesce(e.extra::json ->> 'delivery_id', (SELECT d.delivery_id FROM inbound_event i"
    " JOIN inbound_delivery d ON d.id = i.inbound_delivery_id WHERE i.asset_event_id = e.id))"
)
_CURRENT_TRIES = "" if LINE == "3.3" else "WHERE working_set"


def read_state(engine: sa.Engine, marks: Marks) -> State:
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:

        def rows(query: str) -> list[Any]:
            return list(connection.exec_driver_sql(query))

        but_for_calls = rows("SELECT id, delivery_id FROM inbound_delivery WHERE webhook <> '_callback'")
        records = {record_id: event_of(delivery_id) for record_id, delivery_id in but_for_calls}
        runs = {
            (dag, run): Run(dag, run, state, end, event_in_note(note, records), queued_at=queued)
            for dag, run, state, end, queued, note in rows(
                "SELECT dag_id, run_id, state, extract(epoch FROM end_date)::float,"
                " extract(epoch FROM queued_at)::float, content"
                " FROM dag_run LEFT JOIN dag_run_note ON dag_run_id = id"
            )
        }
        for dag, run, delivery_id in rows(
            f"SELECT r.dag_id, r.run_id, {_DELIVERY_OF_EVENT} FROM dagrun_asset_event"
            " JOIN dag_run r ON r.id = dag_run_id JOIN asset_event e ON e.id = event_id"
        ):
            runs[dag, run].events.append(event_of(delivery_id))
        for dag, run, task, state, try_number, started_at in rows(
            "SELECT dag_id, run_id, task_id, state, try_number, extract(epoch FROM start_date)::float"
            f" FROM task_instance {_CURRENT_TRIES}"
        ):
            one = runs[dag, run]
            one.tasks[task], one.tries[task] = state, try_number
            one.started_at = max(one.started_at, started_at or 0)
        for dag, run, task in rows("SELECT dag_id, run_id, task_id FROM log WHERE event = 'webhook_cancel'"):
            runs[dag, run].audits.append(task)
        for dag, run, state, delivery_id in rows(
            "SELECT dag_id, run_id, state, delivery_id FROM inbound_wait w"
            " LEFT JOIN inbound_delivery d ON d.id = inbound_delivery_id ORDER BY w.id"
        ):
            runs[dag, run].waits.append(Wait(state, event_of(delivery_id) if delivery_id else None))
        asset_events = [event_of(row[0]) for row in rows(f"SELECT {_DELIVERY_OF_EVENT} FROM asset_event e")]
        found = State([*records.values()], asset_events, [], [*runs.values()])
        _add_requests(
            found,
            rows("SELECT delivery_id, dag_id, state, kind FROM webhook_cancel_request"),
        )
        [(found.recovered,)] = rows("SELECT count(*) FROM webhook_missed_delivery WHERE state = 'recovered'")
    _add_notes(runs, marks)
    return found


def event_in_note(note: str | None, records: Mapping[int, int]) -> int | None:
    """Under ``multi_team`` a note has the id of the record, which unlike a delivery's id has no dot."""
    if not note or not note.startswith("Cancelled by webhook"):
        return None
    name = note.split()[5].rstrip(",.")
    return event_of(name) if "." in name else records[int(name)]


def _add_requests(found: State, rows: list[Any]) -> None:
    for delivery_id, dag_id, state, kind in rows:
        requests = found.named_requests if kind in ("parent", "replaced") else found.requests
        requests.append((event_of(delivery_id), dag_id, state))


def _add_notes(runs: dict[tuple[str, str], Run], marks: Marks) -> None:
    for what, dag, run_id, try_number, value in marks.read("soak"):
        if not (run := runs.get((dag, run_id))):
            continue  # It began after the rows were read.
        if what == "started":
            run.starts.append(try_number)
            run.live_processes += _is_alive(value, marks)
        elif what == "resumed":
            run.resumes.append((try_number, event_of(value)))
        elif what == "read":
            run.reads.append([*map(event_of, value)])
        elif what == "interrupted":
            run.interrupts.append(try_number)
        else:
            run.callbacks.append(value)


def _is_alive(pid: int, marks: Marks) -> bool:
    try:
        # The folder tells this Airflow's processes from another that has been given the same id.
        return psutil.Process(pid).cwd() == str(marks.folder.parent.resolve())
    except psutil.Error:
        return False

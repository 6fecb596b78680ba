"""``make soak``. It exits with 1 if a rule is broken, and then keeps the logs."""

from __future__ import annotations

import argparse
import dataclasses
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from webhooks_devel.environment import LINE
from webhooks_devel.soak.checker import Checker, Rule, growth
from webhooks_devel.soak.evidence import Evidence
from webhooks_devel.soak.running import FULL, SHORT, soak

_EVIDENCE = "evidence.pickle"


def _tally(title: str, things: Iterable[object]) -> None:
    counts = Counter(map(str, things))
    print(f"{title}: {counts.total()} ({', '.join(f'{n} {thing}' for thing, n in counts.most_common())})")


def _tellings(home: Path) -> Iterator[str]:
    """No rule, as a heartbeat may always come first."""
    for log in map(Path.read_text, (home / "logs").glob("dag_id=*/**/*.log")):
        if "Cancelled by webhook" in log:
            yield "at a heartbeat" if "shouldn't be running anymore" in log else "by a push"


def report(evidence: Evidence) -> bool:
    """Print the figures and the verdicts, and return whether every rule holds."""
    attempts, runs, checker = evidence.attempts, evidence.state.runs, Checker(evidence)
    events = {attempt.event for attempt in attempts}
    unacknowledged = events - {attempt.event for attempt in attempts if attempt.acknowledged}
    reads = [read for run in runs for read in run.reads]
    _tally("Attempts", (f"got {attempt.status or attempt.answer}" for attempt in attempts))
    _tally("Events", (event.what for event in events))
    _tally(
        "Never acknowledged",
        ("acted" if e.id in evidence.state.records else "did not" for e in unacknowledged),
    )
    _tally("Outages", (f"{o.process} {'crashed' if o.killed else 'exited'}" for o in evidence.outages))
    _tally("Runs", (f"{run.dag_id} {run.state}" for run in runs))
    _tally("Tasks started", ("retries" if n > 1 else "first tries" for run in runs for n in run.starts))
    print(f"Tasks resumed: {sum(len(run.resumes) for run in runs)}")
    print(f"Tasks interrupted: {sum(len(run.interrupts) for run in runs)}")
    print(f"Arrays: {len({attempt.together for attempt in attempts if len(attempt.together) > 1})}")
    print(f"Deliveries in the largest batch that was read: {max(map(len, reads), default=0)}")
    for what, dag_id in (("Files that were loaded again", "folder"), ("Deliveries queued again", "shared")):
        counts = Counter(event for run in runs if run.dag_id == dag_id for event in run.events)
        print(f"{what}: {sum(count > 1 for count in counts.values())}")
    _tally("Calls of callbacks", (f"got {call.status}" for call in evidence.calls))
    print(f"Recovered: {evidence.state.recovered}")
    _tally("Commit statuses", (evidence.shown or {}).values())
    _tally("Put down to Airflow", checker.excused.elements())
    for process, samples in evidence.memory.items():
        if len(samples) >= 8:
            print(
                f"Memory of {process}: {samples[-1]:.0f} MiB, {growth(samples):+.1f}, {len(samples)} samples"
            )
    for rule in Rule:
        details = [breach.detail for breach in checker.breaches if breach.rule is rule]
        print(
            f"BROKEN {len(details)} times: {rule}" if details else f"Holds: {rule}", *details[:10], sep="\n  "
        )
    return not checker.breaches


def _give_up(*_: object) -> None:
    raise TimeoutError("The soak ran out of time")


def main() -> int:
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--short", action="store_true", help="fewer deliveries, and each kind of crash once")
    parser.add_argument("--seed", type=int, default=1, help="decides the traffic and the order of crashes")
    parser.add_argument("--keep", action="store_true", help="keep the logs in any case")
    parser.add_argument("--pgbouncer", action="store_true", help="behind PgBouncer in transaction mode")
    parser.add_argument(
        "--upgrade", action="store_true", help="begin on the last release, and upgrade half way"
    )
    parser.add_argument("--teams", action="store_true", help="with multi_team, and two teams on one webhook")
    parser.add_argument("--judge", type=Path, metavar="FOLDER", help="only check what a soak has kept there")
    options = parser.parse_args()
    if options.judge:
        return 0 if report(pickle.loads((options.judge / _EVIDENCE).read_bytes())) else 1
    size = SHORT if options.short else FULL
    form = dataclasses.replace(
        size, pgbouncer=options.pgbouncer, upgrade=options.upgrade, teams=options.teams
    )
    home, started = Path(tempfile.mkdtemp(prefix="webhooks-soak-")), time.monotonic()
    print(f"Airflow {LINE}, seed {options.seed}, logs in {home}", flush=True)
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(form.bound_seconds)
    evidence = soak(form, options.seed, home)
    (home / _EVIDENCE).write_bytes(pickle.dumps(evidence))
    passed = report(evidence)
    _tally("Workers told of a cancel", _tellings(home))
    print(f"{'Passed' if passed else 'Failed'} in {time.monotonic() - started:.0f} s")
    if passed and not options.keep:
        shutil.rmtree(home)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""``airflow webhooks replay``."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from airflow.utils.providers_configuration_loader import providers_configuration_loaded
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from airflow_webhooks.core.cli.arguments import time_typed
from airflow_webhooks.core.cli.output import print_findings, say
from airflow_webhooks.core.cli.running import (
    audited,
    confirm,
    dag_typed,
    deliveries_with_id,
    known_webhook,
    steering,
)
from airflow_webhooks.core.db.transactions import NotRecordedError
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.steering.person import Person, SteeringError
from airflow_webhooks.core.steering.replaying import Replay, Replayed, Result, Selection, replay_for_all

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_EXAMPLES = 5


@audited
@providers_configuration_loaded
def replay(args: Namespace) -> None:
    dag_id = dag_typed(args.dag_id)
    selects = any(value is not None for value in (args.since, args.until, args.webhook, args.key, args.after))
    if args.id and selects:
        raise SystemExit(
            "Give a delivery's id, or choose deliveries with --since and the like, but not both."
        )
    if not args.id and (not dag_id or (args.since is None and args.key is None)):
        raise SystemExit("Give a delivery's id, or --dag-id with --since or --key.")
    if args.again and not dag_id:
        raise SystemExit("Say with --dag-id which Dag is to run again.")
    with steering() as (person, session):
        if args.id:
            _replay_one(args, dag_id, person, session)
        elif dag_id:
            _replay_many(args, dag_id, person, session)


def _replay_one(args: Namespace, dag_id: str | None, person: Person, session: Session) -> None:
    found = deliveries_with_id(args.id, session=session)
    if found[1:]:
        records = ", ".join(f"record:{one.id} (to {one.webhook})" for one in found)
        raise SystemExit(f"Several deliveries have that id. Give one of {records}.")
    record_id = found[0].id
    session.rollback()  # On SQLite, a reader would hold up the write.
    if dag_id:
        selected = Replay(dag_id, Selection(inbound_delivery_id=record_id), again=args.again, person=person)
        replayed = [one for batch in selected.batches(dry_run=args.dry_run) for one in batch.replayed]
        if not replayed:
            raise SystemExit(
                f"It starts and cancels nothing new in {dag_id}. To see why, run "
                f"`airflow webhooks explain record:{record_id} --dag-id {dag_id}`."
            )
        if not any(one.result.acts for one in replayed):
            raise SystemExit(_describe(replayed[0]))
    else:
        outcome, replayed = replay_for_all(record_id, person=person, dry_run=args.dry_run)
        say(
            f"The outcome would be {outcome}."
            if args.dry_run
            else f"Processed again. The outcome is {outcome}."
        )
    for one in replayed:
        say(_describe(one))
    if args.dry_run:
        say("This was a dry run. Nothing is written.")
    else:
        print_findings(explain_stored(record_id, dag_id=dag_id, session=session))


def _for_cli(message: str) -> str:
    return message.replace("'again'", "--again")


def _by(one: Replayed) -> str:
    return f" (record:{one.by_delivery})" if one.by_delivery else ""


def _describe(one: Replayed) -> str:
    return f"{one.dag_id}: {_for_cli(one.message)}{_by(one)}."


def _replay_many(args: Namespace, dag_id: str, person: Person, session: Session) -> None:
    since = None if args.since is None else time_typed("--since", args.since)
    until = None if args.until is None else time_typed("--until", args.until)
    webhooks = None if args.webhook is None else [known_webhook(args.webhook, session=session)]
    selection = Selection(since, until, webhooks, args.key, after=args.after or 0)
    selected = Replay(dag_id, selection, again=args.again, person=person)
    limits = {"from": since, "until": until}
    span = "".join(f" {word} {time.isoformat(timespec='seconds')}" for word, time in limits.items() if time)
    if not selected.total:
        about = f" about {args.key!r}" if args.key else ""
        raise SystemExit(
            f"No delivery{about} is on record{span}. `airflow webhooks deliveries` lists those that are."
        )
    say(f"Deliveries on record{span}: {selected.total:,}")
    if args.dry_run or not args.yes:
        tally = _run(selected, args, dry_run=True)
        tally.print(f"A replay for {dag_id} would have these:")
        if args.dry_run or not any(result.acts for result in tally.counts):
            return
        confirm()
    _run(selected, args, dry_run=False).print(f"Replayed for {dag_id}:")


class _Tally:
    def __init__(self) -> None:
        self.counts: Counter[Result] = Counter()
        self._examples: dict[Result, list[Replayed]] = defaultdict(list)

    def add(self, replayed: Iterable[Replayed]) -> None:
        for one in replayed:
            self.counts[one.result] += 1
            if self.counts[one.result] <= _EXAMPLES:
                self._examples[one.result].append(one)

    def print(self, heading: str) -> None:
        if not self.counts:
            say("None starts or cancels anything new in the Dag. `airflow webhooks explain ID` says why.")
            return
        say(heading)
        for result in filter(self.counts.get, Result):
            say(f"{self.counts[result]:>8,}  {_for_cli(result.meaning)}.")
            for one in self._examples[result]:
                say(f"{'':10}record:{one.inbound_delivery_id} {one.correlation_key or ''}{_by(one)}")
                if foreseen := one.message.removeprefix(result.meaning).lstrip(". "):
                    say(f"{'':12}{foreseen}.")
            if rest := self.counts[result] - len(self._examples[result]):
                say(f"{'':10}and {rest:,} more")


def _run(selected: Replay, args: Namespace, *, dry_run: bool) -> _Tally:
    tally, last_id, console = _Tally(), 0, Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Checking" if dry_run else "Replaying", total=selected.total)
            for batch in selected.batches(dry_run=dry_run):
                tally.add(batch.replayed)
                last_id = batch.last_id
                progress.advance(task, batch.examined)
    except (KeyboardInterrupt, NotRecordedError, SteeringError) as error:
        cause = str(error) or "Interrupted."
        if dry_run:
            raise SystemExit(f"{cause} Nothing is written.") from None
        if tally.counts:
            tally.print("Replayed so far:")
        option = f" with --after {last_id}" if args.again and last_id else ""
        raise SystemExit(f"{cause} To go on, run the command again{option}.") from None
    if not tally.counts and selected.has_met_other_case:
        raise SystemExit(f"A key on record differs from {args.key!r} only in letter case. Spell it as sent.")
    return tally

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
from airflow_webhooks.core.steering.confirming import ChangedError, confirmation_of, require_confirmed
from airflow_webhooks.core.steering.person import Person, SteeringError
from airflow_webhooks.core.steering.replaying import (
    FORESEEN_TOGETHER,
    Replay,
    Replayed,
    Result,
    Selection,
    as_foreseen,
    by_result,
    replay_for_all,
)

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_EXAMPLES = 5


@audited
@providers_configuration_loaded
def replay(args: Namespace) -> None:
    dag_id = dag_typed(args.dag_id)
    chooses = any(value is not None for value in (args.since, args.key, args.run_id))
    selects = chooses or any(value is not None for value in (args.until, args.webhook, args.after))
    if args.id and selects:
        raise SystemExit(
            "Give a delivery's id, or choose deliveries with --since and the like, but not both."
        )
    if not args.id and not (dag_id and chooses):
        raise SystemExit("Give a delivery's id, or --dag-id with --since or --key, or with --run-id.")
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
        foreseen = selected.dry_run()
        replayed = (foreseen if args.dry_run else selected.carry_out(foreseen)).replayed
        if not replayed:
            raise SystemExit(
                f"It starts and cancels nothing new in {dag_id}. To see why, run "
                f"`airflow webhooks explain record:{record_id} --dag-id {dag_id}`."
            )
        if not any(one.acts for one in replayed):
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
    selection = Selection(since, until, webhooks, args.key, after=args.after or 0, run_id=args.run_id)
    selected = Replay(dag_id, selection, again=args.again, person=person)
    limits = {"from": since, "until": until}
    span = "".join(f" {word} {time.isoformat(timespec='seconds')}" for word, time in limits.items() if time)
    if not selected.total:
        about = f" about {args.key!r}" if args.key else ""
        raise SystemExit(
            f"No delivery{about} is on record{span}. `airflow webhooks deliveries` lists those that are."
        )
    say(f"Deliveries on record{span}: {selected.total:,}")
    if args.yes and not args.dry_run:  # With --yes nobody reads the dry run, so a large replay skips it.
        foreseen = selected.dry_run().replayed if selected.total <= FORESEEN_TOGETHER else []
    elif not (foreseen := _confirmed(selected, args, dag_id)):
        return
    _run(selected, args, foreseen=foreseen).print(f"Replayed for {dag_id}:")


def _confirmed(selected: Replay, args: Namespace, dag_id: str) -> list[Replayed]:
    """
    Show dry runs until the person confirms one that is still current. Return [] if there is nothing to do.
    """
    tally = _run(selected, args, dry_run=True)
    while True:
        tally.print(f"A replay for {dag_id} would have these:")
        if args.dry_run or not any(one.acts for one in tally.foreseen):
            return []
        confirm()
        confirmation, tally = confirmation_of(tally.foreseen), _run(selected, args, dry_run=True)
        try:
            require_confirmed(confirmation, tally.foreseen)
        except ChangedError as error:
            say(str(error))
        else:
            return tally.foreseen


class _Tally:
    """Counts the deliveries that fare alike."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Result, str]] = Counter()
        self.foreseen: list[Replayed] = []
        """What a person is asked to confirm."""
        self._examples: dict[str, list[Replayed]] = defaultdict(list)

    def add(self, replayed: Iterable[Replayed]) -> None:
        for one in replayed:
            self.counts[one.result, one.summary] += 1
            if len(self._examples[one.summary]) < _EXAMPLES or one.details:  # No cancelled run goes unnamed.
                self._examples[one.summary].append(one)

    def print(self, heading: str) -> None:
        if not self.counts:
            say("None starts or cancels anything new in the Dag. `airflow webhooks explain ID` says why.")
            return
        say(heading)
        for (_, summary), count in sorted(self.counts.items(), key=lambda its: list(Result).index(its[0][0])):
            say(f"{count:>8,}  {_for_cli(summary)}.")
            for one in self._examples[summary]:
                say(f"{'':10}record:{one.inbound_delivery_id} {one.correlation_key or ''}{_by(one)}")
                for detail in one.details:
                    say(f"{'':12}{detail}.")
            if rest := count - len(self._examples[summary]):
                say(f"{'':10}and {rest:,} more")


def _run(
    selected: Replay, args: Namespace, *, dry_run: bool = False, foreseen: Iterable[Replayed] = ()
) -> _Tally:
    expected = by_result(foreseen)
    tally, last_id, console = _Tally(), 0, Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Checking" if dry_run else "Replaying", total=selected.total)
            for batch in selected.batches(dry_run=dry_run, shown=None if dry_run or args.yes else expected):
                tally.add(as_foreseen(batch.replayed, expected))
                if dry_run and not args.dry_run:
                    tally.foreseen += [one for one in batch.replayed if one.result.acts]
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

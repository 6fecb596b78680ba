"""
Random histories in which all features meet, held to seven invariants.

1. No delivery vanishes without a stated reason, and the reason is true.
2. No key's work is lost to another key's cancel.
3. Work that takes turns never overlaps.
4. Everything ends.
5. A commit's status ends with its work, and passes only if a run of that commit has.
6. No run gets part of a marker's set.
7. A call resumes the try that waits for it, once, and no try that has been stopped.

The other models say exactly what must happen, for a few features. This one says only what never may. It knows
what was sent and which processes are alive, and asks none of the code that decides. A failure prints the
history that led to it.
"""

from __future__ import annotations

import os
import random
from dataclasses import dataclass, field, replace
from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.api.common.mark_tasks import set_dag_run_state_to_failed
from airflow.jobs.job import Job
from airflow.models import DagRun, Log, TaskInstance
from airflow.sdk import DAG
from sqlalchemy import select, update
from structlog.testing import capture_logs

from airflow_webhooks.core.cancels.routes import close_cancel, read_cancel
from airflow_webhooks.core.db.tables import inbound_start_outcome, webhook_cancel_request, webhook_status
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.statuses.deriving import derive_all
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.person import Person, SteeringError
from airflow_webhooks.core.waits.callbacks import take_call
from airflow_webhooks.sdk import CommitStatus, PerKey, WebhookMatch, WebhookTopic
from airflow_webhooks.shared.cancel_notice import CancelNotice
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, Work
from webhooks_devel.environment import LINE
from webhooks_devel.github import REPOSITORY, pull_request
from webhooks_devel.stage import github_delivery
from webhooks_devel.waits import Try

ROUNDS, MOST_ROUNDS_TO_END = 14, 40
NUMBERS = (1, 2, 3)
STARTS = ("labeled", "synchronize")
MARKER = "synchronize"
CANCELS_TASK = {"deploy": "converted_to_draft", "e2e": "edited"}
TAKE_TURNS = ("queue", "latest", "replace", "skip")
TIMEOUT = timedelta(hours=1)
SLOWEST_STOP = timedelta(seconds=20)
"""Well within the time after which a worker kills a process."""


@dataclass(frozen=True)
class Rules:
    """What the Dag's file says."""

    overlap: str | None
    """None without ``PerKey``."""
    by_repository: bool = False
    joins: bool = False
    debounces: bool = False
    has_marker: bool = False
    slots: int = 8
    child_has_condition: bool = False
    child_tears_down: bool = False
    has_group: bool = False
    """Then the Dag ``rival`` runs for each close, and takes turns with ``parent``."""

    def dags(self):
        key = "repository" if self.by_repository else None
        labeled, pushed = (WebhookTopic(topic.name, key=key) for topic in (LABELED, SYNCHRONIZED))
        debounce = timedelta(seconds=2) if self.debounces else None
        group = "g" if self.has_group else None
        until = {"action": MARKER} if self.has_marker else None
        with DAG(
            "parent",
            schedule=labeled & pushed if self.joins else labeled | pushed,
            cancel_on=CLOSED,
            webhook_runs=self.overlap
            and PerKey(overlap=self.overlap, debounce=debounce, group=group, until=until),
            webhook_status=CommitStatus("nowhere"),
            max_active_runs=self.slots,
            dagrun_timeout=TIMEOUT,
        ) as parent:
            [
                Work(
                    task_id=task_id,
                    cancel_on=WebhookMatch("github", match={"action": action}),
                    retries=1,
                    retry_delay=timedelta(),
                )
                for task_id, action in CANCELS_TASK.items()
            ] >> Work(task_id="down").as_teardown()
        with DAG("child", cancel_on=CLOSED if self.child_has_condition else None) as child:
            work = Work(task_id="work")
            if self.child_tears_down:
                work >> Work(task_id="down").as_teardown()
        if not group:
            return parent, child
        closed = WebhookTopic("github/*/pull_request/closed", key=key)
        with DAG("rival", schedule=closed, webhook_runs=PerKey(group=group)) as rival:
            Work(task_id="work")
        return parent, child, rival


# Seeds take these in turn, so that a few seeds meet every overlap and every way to share a run.
FIRST_RULES = [
    Rules(None, joins=True),
    Rules("queue", by_repository=True, has_marker=True),
    Rules("latest", by_repository=True, debounces=True),
    Rules("replace", has_group=True),
    Rules("skip", by_repository=True, debounces=True),
    Rules(None),
    Rules("allow", by_repository=True, debounces=True),
    Rules("queue", by_repository=True, joins=True, has_group=True),
    Rules("replace", by_repository=True, debounces=True),
    Rules("skip"),
    Rules("queue"),
    Rules("allow", has_marker=True, has_group=True),
]


@dataclass(eq=False)
class Sent:
    """A delivery, or with the action ``by_hand`` a person's cancel."""

    id: int
    action: str
    number: int
    second: int
    """On the sender's clock. No two have the same."""
    reason: str | None = None

    def __str__(self):
        return f"{self.action} #{self.number} at {self.second}"

    @property
    def commit(self):
        return f"{self.number:020}{self.second + 100:020}"

    def is_after(self, other):
        return self.id > other.id if self.action == "by_hand" else self.second > other.second


@dataclass(eq=False)
class Run:
    name: str
    row: DagRun
    deliveries: list[Sent]
    numbers: set[int]
    state: str = "queued"
    by_hand: bool = False
    """Somebody triggered or cleared it, so it starts whatever else is at work."""
    is_cancelled: bool = False
    began_cancelled: bool = False
    """Cancels that came before the run reach both of its tasks."""
    children: list[Run] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    """Those that are alive."""
    settled: set[str] = field(default_factory=set)
    """The tasks that came to their own end, or that a mark or a timeout stopped."""

    @property
    def is_active(self):
        return self.state in ("queued", "running")

    @property
    def is_at_work(self):
        return self.is_active or bool(self.processes) or self.has_child_at_work

    @property
    def has_child_at_work(self):
        return any(child.is_at_work for child in self.children)


@dataclass(eq=False)
class Process:
    task_id: str
    task_instance_id: object
    stop_by: object = None
    """Set once its task instance is no longer running."""
    is_cancelled: bool = False


@dataclass(eq=False)
class OutsideJob:
    """What a try of ``e2e`` has given its callback's URL to."""

    run: Run
    caller: Try
    has_called: bool = False


class World:
    def __init__(self, seed, clock, stage, scheduler, sync_dags, trigger_run, call_trigger):
        self.chance, self.clock, self.stage, self.session = random.Random(seed), clock, stage, stage.session
        self.scheduler, self.sync_dags = scheduler, sync_dags
        self.trigger_run, self.call_trigger = trigger_run, call_trigger
        self.rules = replace(
            FIRST_RULES[seed % len(FIRST_RULES)],
            slots=self.chance.choice([2, 8, 8]),
            child_has_condition=self.happens(0.5),
            child_tears_down=self.happens(0.5),
        )
        self.overlaps = {self.rules.overlap}
        self.history: list[str] = []
        self.sent: dict[int, Sent] = {}
        self.runs: dict[int, Run] = {}
        self.jobs: dict[object, OutsideJob] = {}
        self.began, self.seconds, self.last_audit_entry, self.is_ending = timezone.utcnow(), 0, 0, False
        self.tell(self.rules)
        sync_dags(*self.rules.dags())

    def tell(self, *what):
        self.history.append(" ".join(map(str, what)))
        self.clock.shift(0.01)

    def happens(self, probability):
        return self.chance.random() < probability

    def pick(self, test):
        runs = [run for run in self.runs.values() if run.name.startswith("run") and test(run)]
        return self.chance.sample(runs, min(1, len(runs)))

    def share_a_key(self, numbers, others):
        return self.rules.by_repository or bool(numbers & others)

    def adopt(self, row, kind, numbers=None):
        events = row.consumed_asset_events
        deliveries = [self.sent[i] for i in sorted({e.extra["inbound_delivery_id"] for e in events})]
        run = Run(f"{kind}{len(self.runs)}", row, deliveries, numbers or {d.number for d in deliveries})
        actions = CANCELS_TASK.values()
        run.began_cancelled = all(any(self.is_cancelled(d, action) for d in deliveries) for action in actions)
        self.runs[row.id] = run
        return run

    # What senders and people do.

    def send(self, action, number=None):
        self.seconds += 10
        second = self.seconds - (25 if self.happens(0.15) else 0)
        sent = Sent(0, action, number or self.chance.choice(NUMBERS), second)
        self.tell("send", sent)
        at = self.began + timedelta(seconds=second)
        delivery = github_delivery(pull_request(action, sent.number, updated_at=at, sha=sent.commit))
        sent.id = self.stage.send(delivery).inbound_delivery_id
        self.sent[sent.id] = sent
        if self.happens(0.1):
            assert self.stage.send(delivery).inbound_delivery_id == sent.id

    def busy_number(self):
        return next((self.chance.choice(sorted(r.numbers)) for r in self.pick(lambda r: r.is_active)), 1)

    def start(self):
        is_pair = self.rules.joins or self.rules.debounces or (self.rules.has_marker and self.happens(0.6))
        for action in STARTS if is_pair else [self.chance.choice(STARTS)]:
            self.send(action)

    def close(self):
        self.send("closed", self.busy_number() if self.happens(0.75) else None)

    def cancel_task(self):
        self.send(self.chance.choice(list(CANCELS_TASK.values())), self.busy_number())

    def cancel_by_hand(self):
        number = self.busy_number()
        self.tell("cancel by hand", number)
        with beside(self.session):
            try:
                done = cancel_by_hand("github", f"{REPOSITORY}#{number}", person=Person("ada"))
            except SteeringError:  # Nothing is about the key.
                return
        self.sent[done.inbound_delivery_id] = Sent(done.inbound_delivery_id, "by_hand", number, 0)

    def run_by_hand(self):
        number = self.chance.choice(NUMBERS)
        run = self.adopt(self.trigger_run("parent", conf={"pr": f"{REPOSITORY}#{number}"}), "run", {number})
        run.by_hand = True
        self.tell("trigger", run.name, number)

    def clear(self):
        for run in self.pick(lambda run: run.state != "queued"):
            task_ids = ["down"] if not run.is_active and self.happens(0.5) else []
            self.tell("clear", run.name, *task_ids)
            self.stage.clear(run.row, *task_ids)
            run.by_hand, run.state = True, run.row.state
            run.is_cancelled &= bool(task_ids)

    def time_out(self):
        for run in self.pick(lambda run: run.state == "running"):
            self.tell("time out", run.name)
            run.row.start_date -= TIMEOUT
            self.session.commit()
            self.excuse(run)

    def mark(self):
        for run in self.pick(lambda run: run.is_active):
            self.tell("mark failed", run.name)
            dag = self.scheduler.runner.scheduler_dag_bag.get_dag_for_run(run.row, session=self.session)
            set_dag_run_state_to_failed(dag=dag, run_id=run.row.run_id, commit=True, session=self.session)
            self.session.commit()
            run.state = run.row.state
            self.excuse(run)

    def mark_task(self):
        for run in self.pick(lambda run: any(not process.stop_by for process in run.processes)):
            process = self.chance.choice([process for process in run.processes if not process.stop_by])
            state = self.chance.choice(["success", "failed"])
            self.tell("mark", run.name, process.task_id, state)
            [ti] = self.stage.task_instances(run.row, process.task_id)
            if ti.state == "running":
                ti.set_state(state, session=self.session)
                self.session.commit()
                run.settled.add(process.task_id)

    def excuse(self, run):
        if not run.is_cancelled:
            run.settled |= CANCELS_TASK.keys()

    def edit(self):
        overlap = self.chance.choice([None, "allow", *TAKE_TURNS])
        joins = self.rules.joins and self.happens(0.5)
        has_marker = self.rules.has_marker and overlap in ("allow", "queue")
        self.rules = replace(self.rules, overlap=overlap, joins=joins, has_marker=has_marker)
        self.overlaps.add(overlap)
        self.tell("edit", self.rules)
        self.sync_dags(*self.rules.dags())

    # What outside jobs do.

    def call(self, job):
        tries = {ti.id: ti.state for ti in self.stage.task_instances(job.run.row)}
        waits = not job.has_called and tries.get(job.caller.id) in ("running", "awaiting_input")
        self.tell("  call", job.run.name, "again" if job.has_called else "")
        with beside(self.session):
            outcome = take_call(job.caller.wait, {}, timezone.utcnow())
        job.has_called = True
        assert (outcome is Outcome.RESUMED_WAIT) == waits, f"The call to {job.run.name} gave {outcome}"
        assert not (waits and job.run.is_cancelled), f"A call resumed the cancelled {job.run.name}"

    def finish_jobs(self):
        for job in self.jobs.values():
            if self.happens(0.05) if job.has_called else self.is_ending or self.happens(0.4):
                self.call(job)

    # What workers do.

    def work(self):
        rows = self.session.execute(
            select(TaskInstance.id, TaskInstance.task_id, TaskInstance.state, DagRun.id.label("run"))
            .join(TaskInstance.dag_run)
            .where(TaskInstance.state.in_(("queued", "running")))
        ).all()
        running = {row.id for row in rows}
        for row in sorted(rows, key=lambda row: (row.run, row.task_id)):
            if row.state == "queued":
                self.begin(self.runs[row.run], Process(row.task_id, row.id))
        for run in list(self.runs.values()):
            for process in list(run.processes):
                if process.task_instance_id in running and not process.stop_by:
                    self.go_on(run, process)
                else:
                    self.stop(run, process)
        self.finish_jobs()

    def begin(self, run, process):
        self.tell("  begin", run.name, process.task_id)
        if process.task_id == "down":
            self.check_teardown(run)
        with beside(self.session):
            started = Try(process.task_instance_id).start()
        may_park = process.task_id == "e2e" and started.id not in self.jobs and not self.is_ending
        if may_park and self.happens(0.7):
            self.park(run, started)
            return
        run.processes.append(process)
        if process.task_id == "deploy" and not self.is_ending and self.happens(0.4):
            run_id = f"child{len(self.runs)}"
            with beside(self.session):
                self.call_trigger(process.task_instance_id, "child", run_id, waits=True)
            row = self.session.scalars(select(DagRun).filter_by(run_id=run_id)).one()
            run.children.append(self.adopt(row, "child", run.numbers))
            self.tell("  trigger", run_id)

    def park(self, run, started):
        with beside(self.session):
            job = self.jobs[started.id] = OutsideJob(run, started.register_callback(timeout=24 * 3600))
        if self.happens(0.2):
            self.call(job)
        self.tell("  park", run.name)
        with beside(self.session):
            started.park()

    def go_on(self, run, process):
        if not self.is_ending and not self.happens(0.7 if process.task_id == "down" else 0.35):
            return
        # A try can fail as it waits, and its child then runs on. The last try outlasts all the children.
        waits = process.task_id == "deploy" and run.has_child_at_work
        ti = self.session.get(TaskInstance, process.task_instance_id)
        if ti.try_number <= ti.max_tries and not self.is_ending and self.happens(0.6 if waits else 0.1):
            state = "up_for_retry"
        elif waits:
            return
        else:
            state = "failed" if self.happens(0.15) else "success"
            run.settled.add(process.task_id)
        self.tell("  end", run.name, process.task_id, state)
        with beside(self.session):
            Try(process.task_instance_id).report(state, end_date=timezone.utcnow())
        run.processes.remove(process)

    def stop(self, run, process):
        """Its heartbeat is refused. It takes its time to stop, and then its worker may fail to say so."""
        process.stop_by = process.stop_by or timezone.utcnow() + SLOWEST_STOP
        answer = read_cancel(process.task_instance_id, self.session)
        process.is_cancelled = isinstance(answer, CancelNotice)
        if not self.is_ending and timezone.utcnow() < process.stop_by and self.happens(0.65):
            return
        reports = self.happens(0.95)
        self.tell("  stop", run.name, process.task_id, "" if reports else "in silence")
        run.processes.remove(process)
        if answer and reports:
            dag_bag = self.scheduler.runner.scheduler_dag_bag
            close_cancel(process.task_instance_id, True, self.session, dag_bag)
        ti = self.session.get(TaskInstance, process.task_instance_id)
        if ti and ti.state == "restarting":
            if LINE == "3.3":
                ti.state = None
            else:
                ti.complete_restart(session=self.session)
        self.session.commit()

    # A round of the scheduler, and what it may not do.

    def schedule(self):
        self.clock.shift(1)
        self.tell("schedule")
        standing = [run for run in self.runs.values() if run.is_active and not run.is_cancelled]
        with capture_logs() as logs:
            self.scheduler.step()
        assert not [entry for entry in logs if entry.get("exc_info")], "The scheduler swallowed an error"
        derive_all(session=self.session)
        created, started = [], []
        for row in self.stage.runs():
            if not (run := self.runs.get(row.id)):
                created.append(run := self.adopt(row, "run"))
                self.tell("  create", run.name, "for", ", ".join(map(str, run.deliveries)))
            if row.state != run.state:
                self.tell(" ", run.name, "is", row.state)
                started += [run] if row.state == "running" else []
                run.state = row.state
        audited = select(Log).where(Log.event == "webhook_cancel", Log.id > self.last_audit_entry)
        by_run_id = {run.row.run_id: run for run in self.runs.values()}
        for entry in self.session.scalars(audited.order_by(Log.id)).all():
            self.last_audit_entry = entry.id
            by_run_id[entry.run_id].is_cancelled |= not entry.task_id
        for run in created:
            self.check_turn(run)
            if self.rules.has_marker and run.row.dag_id == "parent":
                self.check_set(run)
        for run in started:
            self.check_start(run)
        for row in self.stage.rows(inbound_start_outcome):
            delivery = self.sent[row.inbound_delivery_id]
            if row.outcome != "folded" and not delivery.reason:
                delivery.reason = row.outcome
                self.tell("  drop", delivery, row.outcome)
                assert self.is_true(delivery, standing + created), f"{delivery} was not {row.outcome}"

    def others_like(self, run):
        return [o for o in self.runs.values() if o is not run and o.row.dag_id == run.row.dag_id]

    def check_turn(self, run):
        others = self.others_like(run) if self.rules.overlap in TAKE_TURNS else ()
        if self.rules.overlap and self.rules.has_group:
            others = [o for o in self.runs.values() if o is not run and o.row.dag_id != "child"]
        for other in others:
            # A run by hand names a pull request, and is not known to be about the repository.
            same = self.share_a_key(run.numbers, other.numbers) if other.deliveries else None
            if same or run.numbers & other.numbers:
                assert not other.is_at_work, f"{run.name} did not wait its turn behind {other.name}"

    def markers_for(self, delivery):
        markers = (d for d in self.sent.values() if d.action == MARKER and not delivery.is_after(d))
        return [marker for marker in markers if self.share_a_key({marker.number}, {delivery.number})]

    def check_set(self, run):
        """A delivery leaves its set once a cancel has reached it, even the cancel of one task."""
        newest = max(run.deliveries, key=lambda delivery: delivery.second)
        assert self.markers_for(newest), f"{run.name} started before a marker came"
        others = self.others_like(run)
        of_other_sets = {d for other in others if newest not in other.deliveries for d in other.deliveries}
        for delivery in self.sent.values():
            is_due = delivery.action in STARTS and not self.is_cancelled(delivery, *CANCELS_TASK.values())
            if is_due and newest in self.markers_for(delivery) and delivery not in of_other_sets:
                assert delivery in run.deliveries, f"{run.name} lacks {delivery}"

    def check_start(self, run):
        for other in () if run.by_hand else self.others_like(run):
            is_stopping = other.is_cancelled and other.is_at_work
            if run.numbers & other.numbers and (is_stopping or any(p.is_cancelled for p in other.processes)):
                pytest.fail(f"{run.name} started while the cancelled work of {other.name} went on")

    def check_teardown(self, run):
        stopping = [process.task_id for process in run.processes if process.task_id != "down"]
        assert not stopping, f"The teardown of {run.name} began while {stopping} stopped"
        assert not run.has_child_at_work, f"The teardown of {run.name} began before its child had ended"

    def newer(self, delivery, *actions):
        return [one for one in self.sent.values() if one.action in actions and one.is_after(delivery)]

    def is_cancelled(self, delivery, *more_actions):
        cancels = self.newer(delivery, "closed", "by_hand", *more_actions)
        return any(cancel.number == delivery.number for cancel in cancels)

    def has_successor(self, delivery):
        return any(self.share_a_key({d.number}, {delivery.number}) for d in self.newer(delivery, *STARTS))

    def is_true(self, delivery, standing):
        if delivery.reason == "dropped_by_cancel":
            return self.is_cancelled(delivery)
        if delivery.reason == "superseded":
            return self.rules.overlap in ("latest", "replace") and self.has_successor(delivery)
        others = (run for run in standing if delivery not in run.deliveries and run.row.dag_id == "parent")
        is_busy = any(self.share_a_key(run.numbers, {delivery.number}) for run in others)
        return (delivery.reason, self.rules.overlap) == ("skipped", "skip") and is_busy

    # The whole history.

    def play(self):
        moves = {self.start: 10, self.close: 4, self.cancel_task: 2, self.cancel_by_hand: 1, self.clear: 1}
        moves |= {self.run_by_hand: 1, self.edit: 0.5, self.time_out: 1.5, self.mark: 1, self.mark_task: 1}
        self.start()
        for _ in range(ROUNDS):
            self.schedule()
            self.work()
            for move in self.chance.choices(list(moves), list(moves.values()), k=self.chance.randint(0, 2)):
                move()

    def end(self):
        """Nothing more comes, workers are quick, and every limit runs out."""
        self.is_ending, idle_rounds = True, 0
        for _ in range(MOST_ROUNDS_TO_END):
            self.schedule()
            is_idle = not any(run.is_at_work for run in self.runs.values())
            if (idle_rounds := idle_rounds + 1 if is_idle else 0) == 2:
                break
            self.work()
            self.clock.shift(120)
        else:
            pytest.fail(f"These never ended: {[run.name for run in self.runs.values() if run.is_at_work]}")
        assert {request.state for request in self.stage.rows(webhook_cancel_request)} <= {"applied"}

    def check_deliveries(self):
        self.session.execute(update(Job).values(latest_heartbeat=timezone.utcnow()))
        undone = [
            d for d in self.sent.values() if d.action in STARTS and not d.reason and self.is_owed_work(d)
        ]
        for delivery in undone:
            reasons = [f.reason for f in explain_stored(delivery.id, session=self.session)]
            partners = [d for d in undone if d.action != delivery.action]
            if self.rules.overlap:
                partners = [d for d in partners if self.share_a_key({d.number}, {delivery.number})]
            waits = self.rules.joins and not partners and "awaiting_other_assets" in reasons
            if self.rules.has_marker and all(map(self.is_cancelled, self.markers_for(delivery))):
                waits = "awaiting_marker" in reasons
            assert waits, f"The work for {delivery} was not done: {reasons}"

    def check_statuses(self):
        shown = {row.head_sha: row.state for row in self.stage.rows(webhook_status)}
        for delivery in (d for d in self.sent.values() if d.action in STARTS):
            state = shown[delivery.commit]
            runs = [r for r in self.runs.values() if delivery in r.deliveries and r.row.dag_id == "parent"]
            assert state not in ("queued", "running"), f"{delivery} stays {state}"
            may_wait = (self.rules.joins or self.rules.has_marker) and not delivery.reason
            assert state != "waiting" or may_wait, f"{delivery} stays {state}"
            if state in ("succeeded", "failed"):
                # If a set's further run is cancelled for another key, the first run's result stands.
                runs = [r for r in runs if not (r.is_cancelled and r.numbers - {delivery.number})] or runs
                newer = [
                    d for d in runs[-1].deliveries if d.number == delivery.number and d.is_after(delivery)
                ]
                assert (runs[-1].state[:4], newer) == (state[:4], []), f"{delivery} has not {state}"

    def is_owed_work(self, delivery):
        runs = [
            run for run in self.runs.values() if delivery in run.deliveries and run.row.dag_id == "parent"
        ]
        if not runs:
            return True
        if "replace" in self.overlaps and self.has_successor(delivery):
            return False
        owed = {t for t, action in CANCELS_TASK.items() if not self.is_cancelled(delivery, action)}
        # Two keys that have each had one task cancelled, and go on sharing runs, cannot both have the other.
        if len(owed) == 1 and runs[-1].numbers - {delivery.number} and runs[-1].began_cancelled:
            return False
        return bool(owed.difference(*(run.settled for run in runs)))


def seeds():
    """``HISTORY_SEEDS=100:200`` searches further."""
    first, _, end = os.environ.get("HISTORY_SEEDS", "0:15" if os.environ.get("CI") else "0:5").partition(":")
    return range(int(first), int(end or int(first) + 1))


@pytest.mark.parametrize("seed", seeds())
def test_the_invariants_hold(
    seed, stage, make_scheduler, sync_dags, trigger_run, call_trigger, settings, monkeypatch, request
):
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    settings(public_url="http://127.0.0.1")
    # In the past, as the database starts a run only once its own clock has reached it.
    beginning = timezone.utcnow().replace(microsecond=0) - timedelta(hours=12)
    with time_machine.travel(beginning, tick=False) as clock:
        world = World(seed, clock, stage, make_scheduler(), sync_dags, trigger_run, call_trigger)
        try:
            world.play()
            world.end()
            world.check_deliveries()
            world.check_statuses()
        finally:
            request.node.add_report_section("call", "history", "\n".join(world.history))

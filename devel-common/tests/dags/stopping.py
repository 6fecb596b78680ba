"""Every kind of work that a cancel has to stop. Each task notes what happens to it, in order."""

import asyncio
import logging
import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from airflow.listeners import hookimpl
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import (
    DAG,
    BaseOperator,
    PokeReturnValue,
    Variable,
    WebhookMatch,
    WebhookTopic,
    get_current_context,
    get_parsing_context,
    task,
)
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import GetVariable
from airflow.sdk.listener import get_listener_manager

from webhooks_devel import marks
from webhooks_devel.triggers import Endless


def diary_of(ti):
    return f"{ti.dag_id} {ti.task_id}" + (f"[{ti.map_index}]" if ti.map_index not in (None, -1) else "")


def note(what, ti=None):
    marks.leave(diary_of(ti or get_current_context()["ti"]), what)


def begin(*other_pids):
    marks.leave(f"{diary_of(get_current_context()['ti'])} pids", [os.getpid(), *other_pids])
    note("started")


class Listener:
    @hookimpl
    def on_task_instance_success(self, task_instance):
        note("success listener", task_instance)

    @hookimpl
    def on_task_instance_failed(self, task_instance):
        note("failure listener", task_instance)

    @hookimpl
    def on_task_instance_skipped(self, task_instance):
        note("skipped listener", task_instance)


if get_parsing_context().task_id:
    get_listener_manager().add_listener(Listener())
if get_parsing_context().task_id == "loading":
    marks.leave("stop_run loading pids", [os.getpid()])
    marks.leave("stop_run loading", "started")
    marks.hold("never")
if get_parsing_context().task_id == "impersonating" and "SUDO_USER" not in os.environ:
    # A stand-in for sudo, after which the task has another temporary folder.
    sudo = Path(os.environ["AIRFLOW_HOME"], "sudo", "sudo")
    sudo.parent.mkdir(exist_ok=True)
    sudo.write_text(f'#!/bin/sh\nshift 4\nSUDO_USER=worker TMPDIR={sudo.parent} exec "$@"\n')
    sudo.chmod(0o755)
    os.environ["PATH"] = f"{sudo.parent}:{os.environ['PATH']}"


class Work(BaseOperator):
    def __init__(self, function, kill=lambda: None, **kwargs):
        super().__init__(**{"task_id": function.__name__, **kwargs})
        self.function, self.kill = function, kill

    def execute(self, context):
        return self.function()

    def on_kill(self):
        note("on_kill")
        self.kill()


class Deferring(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Endless(diary_of(context["ti"])), method_name="execute")


def writing():
    try:
        begin()
        while True:
            try:
                marks.leave(f"{diary_of(get_current_context()['ti'])} lines")
                time.sleep(0.05)
            except Exception:
                note("swallowed")
    finally:
        note("finally")


def talking():
    """Spends nearly all its time in round trips, whose answers must not get mixed up."""
    try:
        begin()
        marks.hold("stop_run talk")
        while True:
            Variable.get("stopping_work")
            marks.leave("stop_run talking lines")
    finally:
        note(Variable.get("stopping_finally"))


def flooding(write):
    """Holds its output nearly all the time, which ``on_kill`` then needs."""
    try:
        begin()
        marks.hold("stop_run talk")
        while True:
            write("." * 10_000)
            marks.leave(f"{diary_of(get_current_context()['ti'])} lines")
    finally:
        note("finally")


def parenting():
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    fork.start()
    children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
    threading.Thread(target=time.sleep, args=[600]).start()
    begin(fork.pid, *(child.pid for child in children))
    time.sleep(600)


def pooling():
    try:
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(time.sleep, 600) for _ in range(5)]
            begin()
            jobs[0].result()
    finally:
        with ThreadPoolExecutor(1) as for_cleaning_up:
            for what in ("cleaned", "finally"):
                for_cleaning_up.submit(note, what, get_current_context()["ti"])


def stubborn():
    try:
        begin()
        time.sleep(600)
    except BaseException:
        note("swallowed")
    time.sleep(600)


def slow_to_clean_up():
    try:
        begin()
        time.sleep(600)
    finally:
        time.sleep(6)  # Longer than Airflow 3.3 allows.
        marks.leave("stop_teardown order", "cleaned up")


def outliving_on_kill():
    begin()
    while "on_kill" not in marks.read(diary_of(get_current_context()["ti"])):
        time.sleep(0.1)
    note("went on")


def prepare_for_ever(context):
    begin()
    marks.hold("never")


async def ask_for_ever():
    while True:
        await task_runner.SUPERVISOR_COMMS.asend(GetVariable(key="stopping_work"))
        marks.leave("stop_run awaiting lines")


@task
async def awaiting():
    try:
        begin()
        marks.hold("stop_run talk")
        await asyncio.gather(ask_for_ever(), ask_for_ever(), asyncio.sleep(600))
    finally:
        await asyncio.sleep(0.01)
        note((await task_runner.SUPERVISOR_COMMS.asend(GetVariable(key="stopping_finally"))).value)


@task
async def sleeping():
    try:
        begin()
        await asyncio.sleep(600)
    finally:
        await asyncio.sleep(0.01)
        note("finally")


@task
def mapped(finishes):
    return finishes or writing()


@task.sensor(mode="reschedule", poke_interval=600)
def sensor():
    return PokeReturnValue(False)


@task(trigger_rule="all_done")
def afterwards():
    note("started")


def bash():
    mark = f"${marks.FOLDER_VARIABLE}/{{{{ ti.dag_id }}}}%20bash"
    script = f"""
        trap 'sleep 0.5; echo Cleaning up; echo \\"trap\\" >> {mark}.mark; exit 1' TERM
        echo "[$PPID, $$]" >> {mark}%20pids.mark
        echo '"started"' >> {mark}.mark
        sleep 600
    """
    return BashOperator(task_id="bash", bash_command=script)


def on(action, name):
    match = {"action": action, "repository": f"stopping/{name}"}
    return WebhookMatch("github", events=["pull_request"], match=match)


def dag_for(name, **default_args):
    callbacks = {
        f"on_{kind}_callback": lambda context, kind=kind: note(f"{kind} callback", context["ti"])
        for kind in ("success", "failure", "retry", "skipped")
    }
    return DAG(
        name,
        schedule=WebhookTopic(f"github/stopping/{name}/pull_request/labeled"),
        cancel_on=on("closed", name),
        on_failure_callback=lambda context: marks.leave(f"{name} order", context["reason"]),
        default_args={"retries": 2, "retry_delay": timedelta(0), **callbacks, **default_args},
        max_active_tasks=32,
    )


with dag_for("stop_run"):
    Work(function=writing) >> afterwards()
    Work(function=writing, kill=lambda: 1 / 0, task_id="bad_on_kill")
    Work(function=writing, pre_execute=prepare_for_ever, task_id="preparing")
    Work(function=writing, task_id="loading")
    Work(function=writing, task_id="impersonating", run_as_user="somebody")
    Work(function=talking, kill=lambda: note(Variable.get("stopping_on_kill")))
    for name, write in {"printing": print, "logging": logging.getLogger("airflow.task").info}.items():
        Work(
            task_id=name,
            function=lambda write=write: flooding(write),
            kill=lambda write=write: (write("Stopping"), note("wrote")),
        )
    Work(function=parenting)
    Work(function=pooling)
    Work(function=stubborn)
    Deferring(task_id="deferred")
    awaiting(), sleeping(), sensor(), bash(), mapped.expand(finishes=[True, False])

with dag_for("stop_tasks", cancel_on=on("synchronize", "stop_tasks"), cancel_state="skipped"):
    [Work(function=writing), Deferring(task_id="deferred"), bash()] >> afterwards.override(cancel_on=None)()

with dag_for("stop_teardown"):
    setup = Work(function=lambda: None, task_id="setup")
    teardown = Work(function=lambda: marks.leave("stop_teardown order", "teardown"), task_id="teardown")
    (
        setup
        >> [Work(function=slow_to_clean_up), Deferring(task_id="deferred")]
        >> teardown.as_teardown(setups=setup)
    )

with dag_for("stop_by_hand", retries=0):
    Work(function=outliving_on_kill, task_id="signalled")
    Work(function=outliving_on_kill, task_id="marked_failed")

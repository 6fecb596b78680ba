"""An API server that has just started, and what the hardest requests cost it and the tasks that call it."""

from __future__ import annotations

import functools
import json
import statistics
import time
from collections.abc import Callable

import httpx

from airflow_webhooks.core.sources.payloads import MAX_CONTAINERS, MAX_EVENTS
from airflow_webhooks.core.sources.signatures import hmac_sha256
from webhooks_devel import github, largest
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.deliveries import peak_growth
from webhooks_devel.benchmarks.figures import Figure, check
from webhooks_devel.benchmarks.rig import Rig, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import TIMEOUT

LARGEST_BODY = 25 * 2**20
WORKERS = 2

_JOBS = {
    "source_type": "hmac_json",
    "signature_header": "X-Signature",
    "event_field": "kind",
    "correlation_key_field": "job",
    "attribute_paths": {name: name for name in "abc"},
}
_DAGS = """
import time

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, WebhookTopic, get_webhook_delivery, task

from webhooks_devel import largest, marks


@task
def note():
    marks.leave("first line", time.time())


@task
def call(ti):
    # These calls take a heartbeat's way, through the supervisor and the Execution API to the database.
    while not marks.read("enough"):
        began = time.time()
        ti.get_dr_count("calling")
        marks.leave("called", [began, time.time()])
        time.sleep(0.05)


class Wait(BaseOperator):
    def execute(self, context):
        marks.leave("largest key", get_webhook_delivery().correlation_key)
        self.wait_for_webhook(webhook=largest.WEBHOOK, match=largest.match("done"), timeout=365 * 86400)

    def execute_complete(self, context, event):
        marks.hold("largest resumed")


with DAG("noting", schedule=WebhookTopic("github/*/pull_request/labeled/noting")):
    note()
with DAG("calling", schedule=WebhookTopic("github/*/pull_request/labeled/calling")):
    call()
with DAG("wide", schedule=WebhookTopic("jobs/wide", match={"a": 7, "b": 7, "c": 7}), max_active_runs=1):
    EmptyOperator(task_id="nothing")
with DAG("largest", **largest.dag_arguments()):
    Wait(task_id="wait")
"""


def _post(live: LiveAirflow, body: bytes, expected: str, webhook: str = "jobs") -> float:
    """Return the seconds until the answer, which has to hold the expected text."""
    headers = {"X-Signature": hmac_sha256(github.SECRET, [body]).hex()}
    with httpx.Client(base_url=live.url, timeout=TIMEOUT, trust_env=False, verify=False) as client:
        began = time.perf_counter()
        answer = client.post(f"/webhooks/{webhook}", content=body, headers=headers).text
        seconds = time.perf_counter() - began
    check(f"The answer {answer[:300]!r} has {expected!r}", expected in answer, True)
    return seconds


def _label(live: LiveAirflow, label: str, outcome: str = "accepted", count: int = 1) -> float:
    return max(load.send(live.url, load.pull_requests("labeled", load.new_numbers(count), label), outcome))


def _wait_until_ended(live: LiveAirflow, dag_id: str, runs: int, state: str = "success") -> None:
    ended = f"SELECT count(*) FROM dag_run WHERE dag_id = '{dag_id}' AND state = '{state}'"
    live.wait_until(f"{runs} runs of {dag_id} to end", lambda: sql(live.database_url, ended) == runs)


def _after_restart(live: LiveAirflow) -> tuple[float, float]:
    """Return the time to the first task's first line, and the slowest answer to a delivery meanwhile."""
    ran = len(live.marks.read("first line"))
    _wait_until_ended(live, "noting", ran)
    live.restart("api-server")
    sent, answers = time.time(), [_label(live, "noting")]
    while not (first_lines := live.marks.read("first line")[ran:]) and time.time() < sent + TIMEOUT:
        answers.append(_label(live, "unused", "early"))
        time.sleep(0.05)
    return first_lines[0] - sent, max(answers)


def _wide(live: LiveAirflow) -> float:
    """The median answer. Only the deliveries that have the filter's value under every name start the Dag."""
    values = list(range(100))
    taken = {"kind": "wide", "job": 1, "a": values, "b": values, "c": values}
    _post(live, json.dumps(taken | {"c": [n + 8 for n in values]}).encode(), "early")
    return statistics.median(_post(live, json.dumps(taken).encode(), "accepted") for _ in range(5))


def _empty_objects(live: LiveAirflow) -> tuple[float, float]:
    """Return the seconds until the refusal, and the MiB by which the server has grown."""
    body, seconds = b"[%s{}]" % (b"{}," * (LARGEST_BODY // 3 - 2)), []
    pid = live.processes["api-server"].pid
    grown = peak_growth(pid, lambda: seconds.append(_post(live, body, "objects and lists")))
    return seconds[0], grown


def _event(value: bytes) -> bytes:
    return b'{"kind":"large","job":1,"x":%s}' % value


def _hardest_bodies() -> dict[str, bytes]:
    room = LARGEST_BODY - 100
    record = json.dumps(github.pull_request(padded=True)).encode()
    return {
        "a million lists": _event(b"[%s[]]" % (b"[]," * (MAX_CONTAINERS - 3))),
        "25 MiB of short fields": _event(b'{%s"":0}' % b"".join(b'"%06x":0,' % n for n in range(room // 11))),
        "25 MiB of short texts": _event(b'[%s""]' % (b'"ab",' * (room // 5))),
        "25 MiB with a NUL to replace": _event(
            b'[%s"\\u0000"]' % (b"%s," % record * (room // (len(record) + 1)))
        ),
        "5,000 events": b"[%s]" % b",".join(b'{"kind":"many","job":%d}' % n for n in range(MAX_EVENTS)),
    }


def _slowest_call(live: LiveAirflow, work: Callable[[], object]) -> float:
    """Return the slowest of the task's calls that overlap the work."""
    began = time.time()
    work()
    ended = time.time()
    live.wait_until("the task's next call", lambda: live.marks.read("called")[-1][1] > ended)
    return max(end - start for start, end in live.marks.read("called") if end > began)


def _calls_beside_bodies(live: LiveAirflow) -> dict[str, float]:
    _label(live, "calling")
    live.wait_for_mark("called", 3)
    slowest = {}
    for name, body in _hardest_bodies().items():
        began = time.perf_counter()
        slowest[name] = _slowest_call(live, functools.partial(_post, live, body, '"early"'))
        print(f"   {name}: took {time.perf_counter() - began:.1f} s; slowest call {slowest[name]:.2f} s")
    live.marks.leave("enough")
    return slowest


def _try_largest(live: LiveAirflow) -> None:
    """With every name, key and match at its limit, a real task starts, parks, resumes and is cancelled."""

    def send(status: str, outcome: str) -> None:
        _post(live, json.dumps(largest.payload(status)).encode(), outcome, largest.WEBHOOK)

    send("started", "accepted")
    check("The task's key", live.wait_for_mark("largest key"), [largest.CORRELATION_KEY])
    parked = "SELECT count(*) FROM task_instance WHERE state = 'awaiting_input'"
    live.wait_until("the task to park", lambda: sql(live.database_url, parked))
    send("done", "resumed_wait")
    live.wait_for_mark("largest resumed")
    send("stopped", "cancel_requested")
    _wait_until_ended(live, "largest", 1, "failed")


def run() -> list[Figure]:
    with Rig() as rig:
        webhooks = {"github": {}, "jobs": _JOBS, largest.WEBHOOK: largest.EXTRA}
        config = {("core", "parallelism"): WORKERS, ("core", "min_serialized_dag_update_interval"): 30}
        live = rig.airflow_with_dag(_DAGS, webhooks=webhooks, config=config)
        live.start("scheduler-1", "api-server")
        _label(live, "noting", count=2 * WORKERS)  # A worker's first task pays for its imports.
        live.wait_for_mark("first line", 2 * WORKERS)
        first_task, held_up = zip(_after_restart(live), _after_restart(live), strict=True)
        refusal, grown = zip(_empty_objects(live), _empty_objects(live), strict=True)
        wide = _wide(live), _wide(live)
        _try_largest(live)
        calls = _calls_beside_bodies(live)
    hardest = max(calls, key=calls.__getitem__)
    once = float("nan")
    return [
        Figure("The first task after the API server starts", *first_task, 1, "{:.2f} s"),
        Figure("The slowest answer to a delivery meanwhile", *held_up, 0.5, "{:.2f} s"),
        Figure("Three attributes of 100 values, and a filter on all three", *wide, 0.05, "{:.3f} s"),
        Figure("Refusing 25 MiB of {}", *refusal, 0.5, "{:.2f} s"),
        Figure("The server's growth meanwhile", *grown, 100, "{:.0f} MiB"),
        # A worker gives up on a call after 5 s.
        Figure(
            "A task's slowest call beside the hardest bodies", calls[hardest], once, 2, "{:.2f} s", hardest
        ),
    ]

"""Far past each stated limit comes a quick, short answer. Each case has capped memory and CPU."""

import asyncio
import gc
import multiprocessing
import resource
from datetime import timedelta

import psutil
import pytest

from airflow_webhooks.core.ingress.bodies import Bodies
from airflow_webhooks.core.ingress.refusals import Refusal
from airflow_webhooks.core.rest_api.conditions import ConditionFilters
from airflow_webhooks.core.rest_api.deliveries import DeliveryFilters
from airflow_webhooks.core.rest_api.steering import CancelBody, ReplayBody
from airflow_webhooks.core.rest_api.waits import WaitFilters
from airflow_webhooks.sdk import Glob, PerKey, WaitForWebhookOperator, WebhookMatch, WebhookTopic
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.match_index import file_pattern
from webhooks_devel import github
from webhooks_devel.environment import ROOT
from webhooks_devel.senders import make_webhook, read, read_all, s3_record

MIB = 1024 * 1024
MORE_MEMORY, CPU_SECONDS, MESSAGE_LENGTH = 256 * MIB, 5, 600
MANY, LONG, AGES = 200_000, "x" * 5 * MIB, timedelta(days=100_000)
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def upload(declared):
    async def endless():
        return {"type": "http.request", "body": bytes(MIB), "more_body": True}

    async def hold():
        async with Bodies(25 * MIB).hold(endless, declared, 25 * MIB):
            pass

    asyncio.run(hold())


def job(**fields):
    return read("hmac_json", {"kind": "done"} | fields).description


def array(source, before=b"", event=b'{"kind": "done"}', after=b""):
    return read_all(source, b"%s[%s]%s" % (before, b",".join([event] * MANY), after))


def wait(**arguments):
    return WaitForWebhookOperator(task_id="wait", **arguments)


def gate(for_each):
    return wait(until=WebhookMatch("github"), for_each={"workflow": for_each})


def pushed_files():
    payload = github.push("main") | {"commits": [{"added": list(map(str, range(MANY)))}]}
    return len(read("github", payload, "push").description.attributes["files"])


def filed_under():
    values = list(map(str, range(MANY // 10)))
    condition = WebhookMatch("github", match=dict.fromkeys(("label", "number", "sender"), values))
    return len(file_pattern("github", condition.serialized.pattern)[1])


# What is tried, a word for the cause, and the limit as the message has it.
REFUSED = {
    "declared body": (lambda: upload(2**40), "max_body_bytes", "26214400"),
    "endless body": (lambda: upload(None), "max_body_bytes", "26214400"),
    "nested lists": (lambda: read("hmac_json", b"[" * MANY), "nests", "40"),
    "empty objects": (lambda: read("hmac_json", b"[" + b"{}," * 8 * MIB + b"{}]"), "objects", "1,000,000"),
    "nested objects": (lambda: read("github", b'{"a":' * MANY + b"1" + b"}" * MANY, "push"), "nests", "40"),
    "array": (lambda: array("hmac_json"), "events", "5,000"),
    "alerts": (lambda: array("alertmanager", b'{"alerts":', after=b"}"), "events", "5,000"),
    "records": (
        lambda: array("s3", b'{"Records":', b'{"s3":{"bucket":{"name":"b"}}}', b"}"),
        "events",
        "5,000",
    ),
    "grid events": (lambda: array("event_grid"), "events", "5,000"),
    "cloud events": (lambda: array("cloudevents"), "events", "5,000"),
    "form": (lambda: read("slack", b"a=1&" * 5 * MIB, headers=FORM), "fields", "1,000"),
    "event name": (lambda: job(kind=LONG), "event's name", "255"),
    "delivery id": (lambda: job(id=LONG), "delivery id", "255"),
    "correlation key": (lambda: job(job={"id": LONG}), "correlation key", "1,024"),
    "path": (lambda: job(service=LONG), "path", "1,024"),
    "path's segments": (lambda: job(service="a/" * MIB), "segments", "32"),
    "webhook name": (lambda: WebhookMatch(LONG), "webhook name", "64"),
    "topic": (lambda: WebhookTopic(f"github/{LONG}"), "topic", "1,300"),
    "topic's parts": (lambda: WebhookTopic(webhook="ci", path="é/" * 25_000, event="a"), "topic", "1,300"),
    "glob": (lambda: Glob("*a" * MIB), "Glob", "1,024"),
    "payload path": (lambda: WebhookMatch("github", match={"$" + ".a" * MANY: 1}), "path", "1,024"),
    "key's names": (lambda: WebhookMatch("github", key=["number"] * MANY), "key", "8"),
    "conf key": (lambda: WebhookMatch("github", correlation_key_conf=LONG), "correlation_key_conf", "250"),
    "for_each values": (lambda: gate(list(range(MANY))), "for_each", "1,000"),
    "for_each count": (lambda: gate(10**18), "for_each", "1,000"),
    "timeout": (lambda: wait(webhook="github", timeout=AGES), "timeout", "365 days"),
    "debounce": (lambda: PerKey(debounce=AGES), "debounce", "7 days"),
    "max_delay": (lambda: PerKey(debounce=timedelta(days=1), max_delay=AGES), "max_delay", "70 days"),
    "min_interval": (lambda: PerKey(min_interval=AGES), "min_interval", "70 days"),
    "max_deliveries": (lambda: PerKey(max_deliveries=10**18), "max_deliveries", "10,000"),
    "page of deliveries": (lambda: DeliveryFilters(limit=10**18), "limit", "200"),
    "page of waits": (lambda: WaitFilters(limit=10**18), "limit", "200"),
    "page of conditions": (lambda: ConditionFilters(limit=10**18), "limit", "200"),
    "replayed": (lambda: ReplayBody(dag_id="a", since="2h", limit=10**18), "limit", "500"),
    "typed key": (lambda: CancelBody(webhook="github", key=LONG), "key", "10000"),
}

# What is tried, and what is left of it.
CUT = {
    "attribute's value": (lambda: job(job={"status": LONG}).attributes, {}),
    "attribute's values": (lambda: len(job(job={"tags": list(range(MANY))}).attributes["tag"]), 100),
    "files": (pushed_files, 1000),
    "key's part": (lambda: Key.of(job(text=LONG).facts, ("$.text",)), None),
    "object's name": (
        lambda: len(read("s3", {"Records": [s3_record("a/" * MIB)]}).description.correlation_key.text),
        1024,
    ),
    "match values": (filed_under, 1),
}


def capped(call):
    """Return what a call gives, or the message that it refuses with."""
    context = multiprocessing.get_context("fork")
    answers, answer = context.Pipe(duplex=False)

    def child():
        gc.freeze()  # Or collections would copy the parent's heap, and close its connections.
        most = psutil.Process().memory_info().vms + MORE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        try:
            answer.send(call())
        except Refusal as refusal:
            answer.send(refusal.detail)
        except ValueError as error:
            answer.send(str(error)[: 2 * MESSAGE_LENGTH])

    process = context.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0, "It ran out of memory or time, or failed in another way."
    return answers.recv()


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Once, rather than in each fork."""
    for source in ("hmac_json", "github", "alertmanager", "s3", "event_grid", "cloudevents", "slack"):
        make_webhook(source)
    gate(1)


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    call, cause, limit = REFUSED[case]
    message = capped(call)
    assert cause in message
    assert limit in message
    assert len(message) <= MESSAGE_LENGTH
    listed = (ROOT / "docs" / "reference.md").read_text().split("\n## Limits\n")[1].split("\n## ")[0]
    assert limit.replace(",", "") in listed.replace(",", "").replace("25 MiB", str(25 * MIB))


@pytest.mark.parametrize("case", CUT)
def test_cut_short(case):
    call, left = CUT[case]
    assert capped(call) == left

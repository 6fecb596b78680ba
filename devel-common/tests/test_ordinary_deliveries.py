"""Deliveries as senders really make them, all the way to a task, an XCom and Airflow's REST API."""

import json

import pytest

from airflow_webhooks.core.sources.payloads import KEPT_DEPTH
from webhooks_devel import github

LIVE_WEBHOOKS = {
    "forms": None,
    # As the connection form of airflow-provider-inbound-webhooks 0.2.0 saves it.
    "carried-over": {
        "source_type": "hmac_json",
        "signature_header": "X-Signature",
        "signature_prefix": "v1=",
        "event_field": "event",
        "path_field": "service.name",
        "delivery_id_field": "id",
        **dict.fromkeys(["signature_encoding", "token_header", "token_prefix", "event_header"]),
        **dict.fromkeys(["delivery_id_header", "store_payload", "team_name", "max_body_bytes"]),
    },
}

RESERVED = {"__classname__": "builtins.set", "__version__": 1, "__data__": [1], "__type": "dict", "__var": 2}
AS_DATA = {"__classname___": "builtins.set", "__version__": 1, "__data__": [1], "__type": "dict", "__var_": 2}

# A pull request's title as sent, and as the task reads it, with the way of sending.
FORMS = {
    "form encoding": ("a+b ~ c&d=e 100%", "a+b ~ c&d=e 100%", {"form": True}),
    "content type": ("😀", "😀", {"headers": {"Content-Type": "Application/JSON; charset=UTF-8"}}),
    "NUL": ("a\0b", "a\ufffdb", {}),
    "lone surrogate": ("cut \ud83d", "cut \ufffd", {}),
    "30 digits": (10**29, str(10**29), {}),
    "BOM, chunks and null": (None, None, {}),
    "3 MB": ("big", "big", {}),
}


def send(live, payload, *, chunked=False, headers=None, **signing):
    body, signed = github.sign(payload, "pull_request", **signing)
    content = iter([body[:100], body[100:]]) if chunked else body
    answer = live.github.http.post("/webhooks/forms", content=content, headers=signed | (headers or {}))
    assert (answer.status_code, answer.json().get("outcome")) == (202, "accepted")


@pytest.fixture(scope="module")
def sent(live):
    """Sends everything at once, so that the runs go side by side. Gives the most awkward value, mended."""
    fields = {"connection_id": "webhook_forms", "conn_type": "inbound_webhook"}
    secret = {"password": f"{github.SECRET}\n", "extra": json.dumps({"source_type": "github"})}
    live.api.request("POST", "/connections", fields | secret)
    for number, (name, (title, _, options)) in enumerate(FORMS.items(), 2**32):
        label = title if name == "NUL" else "preview"
        payload = github.pull_request("labeled", number, repository="My-Org/Web", label=label, title=title)
        if name == "3 MB":
            payload["pull_request"]["body"] = "x" * 3_000_000
        if name.startswith("BOM"):
            send(live, json.dumps(payload).encode("utf-8-sig"), chunked=True, delivery_id=name)
        else:
            send(live, payload, delivery_id=name, **options)

    deep = 1
    for _ in range(KEPT_DEPTH - 2):
        deep = {"in": deep}
    awkward = {"\0\ud83d": [float("nan"), 1e30, 2**64 - 1], "reserved": RESERVED, "deep": deep}
    send(live, github.pull_request("edited") | {"awkward": awkward})

    data = json.dumps({"id": 7, "event": "released", "service": {"name": "billing"}})
    assert (
        '202 {"delivery_id":"7"' in live.cli("webhooks", "send-test", "carried-over", "--data", data).stdout
    )
    return {"\ufffd\ufffd": ["NaN", "1e+30", 2**64 - 1], "reserved": AS_DATA, "deep": deep}


@pytest.fixture(scope="module")
def events(live, sent):
    def started():
        runs = live.api.runs("read_payload")
        return len(runs) == len(FORMS) and runs

    live.wait_until("a run for each form", started)
    listed = live.api.collect("/assets/events", "asset_events")
    return {
        event["extra"]["delivery_id"]: event for event in listed if event["extra"].get("webhook") == "forms"
    }


@pytest.mark.parametrize("name", FORMS)
def test_the_task_reads_the_payload_and_the_rest_api_lists_its_event(live, events, name):
    [run] = events[name]["created_dagruns"]
    assert live.wait_for_run("read_payload", run["run_id"])["state"] == "success"
    payload = live.api.xcom("read_payload", run["run_id"], "return_payload")
    assert payload["pull_request"]["title"] == FORMS[name][1]
    assert payload["number"] == 2**32 + list(FORMS).index(name)
    assert events[name]["extra"]["payload_truncated"] == (name == "3 MB")


@pytest.mark.parametrize("where", ["a later task", "a callback"])
def test_an_awkward_payload_stays_plain_data(live, sent, where):
    [payload] = live.wait_for_mark(f"payload in {where}")
    assert payload["awkward"] == sent


def test_a_dag_and_connection_of_the_earlier_package_work(live, sent):
    [extra] = live.wait_for_mark("carried over")
    expected = {
        "from_webhook": True,
        "webhook": "carried-over",
        "source_type": "hmac_json",
        "path": "billing",
    }
    assert {name: extra[name] for name in expected} == expected
    assert (extra["delivery_id"], extra["payload"]["event"], extra["payload_truncated"]) == (
        "7",
        "released",
        False,
    )


def test_the_ui_has_the_connection_form(live):
    forms = {form["connection_type"]: form for form in live.api.http.get("/ui/connections/hook_meta").json()}
    assert forms["inbound_webhook"]["standard_fields"]["password"]["title"] == "Secret"
    assert forms["inbound_webhook"]["extra_fields"]["previous_secret"]["schema"]["format"] == "password"

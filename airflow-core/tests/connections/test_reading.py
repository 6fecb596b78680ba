import json
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_webhooks.core.connections.webhook import MAX_VALUES, read_delivery
from airflow_webhooks.core.sources import slack
from airflow_webhooks.core.sources.base import Handshake
from airflow_webhooks.core.sources.registry import BUILT_IN
from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request
from airflow_webhooks.shared.matching import values_of
from webhooks_devel import github
from webhooks_devel.mangling import any_text, mangled
from webhooks_devel.senders import MOMENT, SIGNING_SECRET, TYPICAL, WITH_SECRET, make_webhook, read

CLOSED = github.pull_request("closed")


def repeat_key(*args, **options):
    return read(*args, **options).repeat_key


def test_a_timed_delivery_is_a_repeat_under_any_id():
    keys = {repeat_key("github", CLOSED, "pull_request", delivery_id=id) for id in "ab"}
    assert len(keys) == 1
    assert repeat_key("github", CLOSED | {"number": 2}, "pull_request", delivery_id="a") not in keys


def test_gitea_cannot_be_replayed_in_its_other_encoding():
    body = json.dumps(CLOSED).encode()
    form = urlencode({"payload": body}).encode()
    assert repeat_key("gitea", body, "pull_request") == repeat_key("gitea", form, "pull_request")


def test_a_gitea_redelivery_is_a_repeat_under_its_new_id():
    push = {"ref": "refs/heads/main", "before": "a1", "after": "b2"}
    first = repeat_key("gitea", push, "push", delivery_id="a")
    assert repeat_key("gitea", push, "push", delivery_id="b") == first
    assert repeat_key("gitea", push | {"after": "c3"}, "push", delivery_id="a") != first


def test_a_slack_command_with_the_same_signature_is_a_repeat(monkeypatch):
    now, form = int(slack.timestamp_now()), {"Content-Type": "application/x-www-form-urlencoded"}

    def sent(second, text):
        monkeypatch.setattr(slack, "timestamp_now", lambda: str(now + second))
        return repeat_key("slack", b"command=%2Fdeploy&text=" + text, headers=form)

    assert sent(0, b"web") == sent(0, b"web")
    assert len({None, sent(0, b"web"), sent(1, b"web"), sent(0, b"api")}) == 4


def test_an_untimed_delivery_is_a_repeat_by_its_id_and_body():
    sent = [({}, "a"), ({}, "a"), ({}, "A"), ({"n": 1}, "a")]
    keys = [repeat_key("github", payload, "star", delivery_id=id) for payload, id in sent]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3
    assert repeat_key("github", {}, "star", headers={"X-GitHub-Delivery": ""}) is None


@pytest.mark.parametrize(
    "source", ["slack", "stripe", "dbt_cloud", "standard_webhooks", "hmac_json", "gitlab"]
)
def test_a_signed_id_alone_tells_a_repeat(source):
    webhook, payload = make_webhook(source, SIGNING_SECRET), TYPICAL[source].payload
    first = repeat_key(webhook, payload, delivery_id="a")
    assert repeat_key(webhook, payload | {"attempt": 2}, delivery_id="a") == first
    assert repeat_key(webhook, payload, delivery_id="A") != first


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kind": "x" * 256}, "event's name is longer than 255"),
        ({"id": "x" * 256}, "delivery id is longer than 255"),
        ({"job": {"id": "x" * 1025}}, "correlation key is longer than 1,024"),
        ({"service": "x" * 1025}, "path is longer than 1,024"),
        ({"service": "x/" * 40}, "path has more than 32 segments"),
    ],
)
def test_what_would_be_cut_short_is_refused(fields, cause):
    with pytest.raises(MalformedError, match=cause):
        read("hmac_json", {"kind": "job"} | fields)


def test_attributes_and_the_summary_are_bounded():
    job = {"status": "x" * 100_000, "tags": list(range(10_000))}
    delivery = read("hmac_json", {"kind": "job", "job": job})
    assert delivery.description.attributes == {"tag": [str(n) for n in range(MAX_VALUES)]}
    assert delivery.description.partial_attributes == {"tag", "status"}
    assert len(json.dumps(delivery.summary)) < 2000
    assert delivery.payload["job"] == job


@pytest.mark.parametrize("source", BUILT_IN)
@settings(max_examples=40)
@given(data=st.data())
def test_any_signed_json_is_read_or_refused_as_malformed(source, data):
    webhook, (body, event) = make_webhook(source), data.draw(mangled(source))
    try:
        request = webhook.signed_request(body, event=event)
        found = read_delivery(webhook, request, MOMENT)
    except MalformedError:
        return
    for delivery in [] if isinstance(found, Handshake) else found if isinstance(found, list) else [found]:
        assert_storable(webhook, delivery)


def assert_storable(webhook, delivery):
    about = delivery.description
    assert about.attributes.keys() <= webhook.attribute_names
    texts = [about.event, about.path or "", about.delivery_id or "", *delivery.topics]
    texts += [value for name in about.attributes for value in values_of(about.attributes, name)]
    assert b"\0" not in "".join(texts).encode()
    json.dumps([delivery.payload, delivery.summary], allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("source", WITH_SECRET)
@settings(max_examples=15)
@given(data=st.data())
def test_any_headers_without_the_secret_are_not_verified(source, data):
    webhook = make_webhook(source, SIGNING_SECRET)
    forged = make_webhook(source, "whsec_b3RoZXI").signed_request(b"{}").headers
    headers = forged | data.draw(st.dictionaries(st.sampled_from(sorted(forged)), any_text))
    body = data.draw(st.sampled_from([b"", b"payload=", b"payload=%"])) + data.draw(st.binary(max_size=8))
    with pytest.raises(NotVerifiedError):
        webhook.verify(Request(headers, body))

"""A delivery goes from its record to a file, and from there to a test or another Airflow."""

import json
from dataclasses import replace

import pytest
from airflow._shared.timezones import timezone
from sqlalchemy import delete

from airflow_webhooks.core.connections.exports import export_of
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.sources.registry import BUILT_IN
from airflow_webhooks.testing import make_call, make_delivery
from webhooks_devel import github, senders
from webhooks_devel.commands import airflow
from webhooks_devel.senders import EXTRAS, TYPICAL, make_webhook

_JOB = TYPICAL["hmac_json"].payload
_FORM = {"Content-Type": "application/x-www-form-urlencoded"}
_BINARY = {
    "ce-specversion": "1.0",
    "ce-id": "1",
    "ce-source": "/a",
    "ce-type": "t",
    "Content-Type": "text/plain",
}
_SHOP = {"X-Shopify-Shop-Domain": "a.myshopify.com", "X-Shopify-Triggered-At": "2026-03-04T05:06:08.5Z"}
_BRIDGED = {"id": "1", "source": "aws.s3", "detail-type": "Object Created", "time": senders.TIME}
_BRIDGED["detail"] = {"bucket": {"name": "lake"}, "object": {"key": "a+b"}}
SENT = [
    *((source, TYPICAL[source].payload, TYPICAL[source].event_header, {}, {}) for source in BUILT_IN),
    ("s3", _BRIDGED, None, {}, {}),
    ("sns", senders.sns_message(_BRIDGED), None, {}, {}),
    ("sns", senders.sns_message({"any": "thing"}, Subject="Hi"), None, {}, {}),
    ("slack", b"command=%2Fship&text=now&channel_id=C1", None, _FORM, {}),
    ("cloudevents", b"plain text", None, _BINARY, {}),
    ("shopify", TYPICAL["shopify"].payload, "orders/paid", _SHOP, {}),
    ("hmac_json", {"all": {"jobs": [_JOB | {"id": 1}, _JOB]}}, None, {}, {"batch_field": "all.jobs"}),
    ("standard_webhooks", [{"type": "a"}, {"type": "b"}], None, {}, {}),
    ("github", github.push(), "push", {}, {"hook_token": "hush", "app_private_key": "hush"}),
]


@pytest.mark.parametrize(("source", "body", "event", "headers", "extra"), SENT, ids=[one[0] for one in SENT])
def test_every_sources_export_is_read_as_the_delivery_was(source, body, event, headers, extra):
    webhook = make_webhook(source, **extra)
    sent = senders.read_all(webhook, body, event, headers=headers)[-1]
    document = export_of(webhook, sent.description, sent.payload, timezone.utcnow()).to_json()
    assert b"hush" not in document
    assert senders.secret_of(source).encode() not in document
    again = make_delivery("on_laptop", document).receive()
    assert (again.description, again.payload) == (sent.description, sent.payload)


@pytest.mark.parametrize("source", ["s3", "sns", "alertmanager"])
def test_a_payload_as_a_task_got_it_is_taken(source):
    sent = senders.read(source, TYPICAL[source].payload)
    assert (
        make_delivery(source, sent.payload, extra=EXTRAS.get(source)).receive().description
        == sent.description
    )


@pytest.fixture
def exported(stage, settings, monkeypatch, tmp_path):
    settings(names="github,sns")
    monkeypatch.chdir(tmp_path)
    for name in ("github", "sns"):
        connection = {
            "conn_type": "inbound_webhook",
            "password": github.SECRET,
            "extra": EXTRAS.get(name, {}),
        }
        monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{name.upper()}", json.dumps(connection))

    def exported(delivery):
        record_id = stage.send(delivery).inbound_delivery_id
        return (
            airflow("webhooks", "export", f"record:{record_id}").failure
            or tmp_path / f"delivery-{record_id}.json"
        )

    return exported


def test_the_commands_take_the_file(exported, stage):
    file = exported(senders.read("github", *TYPICAL["github"], delivery_id="d1"))
    assert file.stat().st_mode & 0o777 == 0o600
    assert airflow("webhooks", "export", "d1", "--file", "-").out == file.read_text()
    assert make_delivery("github", file).correlation_key == "my-org/web#7"
    for more, delivery_id in (((), "d1"), (("--delivery-id", "d2"), "d2")):
        [dry] = airflow("webhooks", "explain", "github", "--data", f"@{file}", "-o", "json", *more).json()
        assert (dry["event"], dry["delivery_id"]) == ("pull_request", delivery_id)
    assert (
        "holds a delivery from github"
        in airflow("webhooks", "send-test", "sns", "--data", f"@{file}").failure
    )


def test_what_only_a_cloud_can_sign_is_recorded_directly(exported, stage):
    file = exported(senders.read("sns", TYPICAL["sns"].payload))
    stage.session.execute(delete(inbound_delivery))
    stage.session.commit()
    assert "recorded directly: early" in airflow("webhooks", "send-test", "sns", "--data", f"@{file}").out
    assert [row.correlation_key for row in stage.rows(inbound_delivery)] == ["lake/in/a b.csv"]


def test_a_call_is_exported_for_make_call(exported):
    call = replace(senders.read("github", *TYPICAL["github"]), webhook="_callback", payload="done")
    assert make_call(exported(call)).payload == "done"


def test_a_summary_is_not_exported(exported):
    delivery = senders.read(make_webhook("github", store_payload="summary"), *TYPICAL["github"])
    assert "only a summary is stored" in exported(delivery)

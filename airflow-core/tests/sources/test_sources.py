"""What each source says about its typical delivery, and the senders that are no code hosts."""

import json
from importlib.metadata import EntryPoint
from urllib.parse import urlencode

import pytest

from airflow_webhooks.core.connections.loading import UnknownSourceError
from airflow_webhooks.core.sources import registry
from airflow_webhooks.core.sources.request import MalformedError
from webhooks_devel.environment import ROOT
from webhooks_devel.senders import MOMENT, TYPICAL, make_webhook, read

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
PULL = {"number": "7", "base_branch": "main", "merged": "false", "organization": "my-org"}
JOB = ("99", "eu/*/job.done", {"path": "eu/billing", "status": "ok", "tag": ["a", "b"]})
FILE = {"bucket": "lake", "object": "in/a b.csv", "size": "12"}
ALERT = ("f1", "DiskFull/firing", {"labels": ["alertname=DiskFull", "severity=page", "host=db1"]})

# The key, one topic, and some attributes.
EXPECTED = {
    "github": ("my-org/web#7", "my-org/web/pull_request/labeled/preview", PULL | {"label": "preview"}),
    "gitea": ("my-org/web#7", "my-org/web/pull_request/opened", PULL | {"branch": "change-7"}),
    "bitbucket": ("my-org/web#7", "my-org/web/pullrequest/created", PULL | {"head_sha": "abc123"}),
    "gitlab": (
        "My-Group/tools/web!7",
        "my-group/tools/*/merge_request/open",
        PULL | {"organization": "My-Group/tools", "action": ["open", "opened"], "sender": "ada"},
    ),
    "jira": (
        "OPS-7",
        "OPS/issue_updated/status/In Review",
        {
            "project": "OPS",
            "new_status": "In Review",
            "label": ["urgent", "web"],
            "changed": ["status", "labels"],
        },
    ),
    "slack": ("C1:1772600000.000100", "C1/message", {"channel": "C1", "user": "U1", "bot": "false"}),
    "stripe": ("pi_1", "payment_intent.succeeded", {"object": "payment_intent", "livemode": "false"}),
    "dbt_cloud": ("345", "12/job.run.completed/Errored", {"job_id": "12", "run_status": "Errored"}),
    "standard_webhooks": ("u1", "user.created", {"plan": "pro"}),
    "bitbucket_server": (
        "MY-ORG/web#7",
        "my-org/web/pr/opened",
        PULL | {"organization": "MY-ORG", "fork": "false"},
    ),
    "sns": ("lake/in/a b.csv", "lake/in/ObjectCreated/Put", FILE | {"topic": "uploads"}),
    "s3": ("lake/in/a b.csv", "lake/in/*/ObjectCreated", FILE | {"action": "Put"}),
    "pubsub": ("lake/in/a b.csv", "lake/*/OBJECT_FINALIZE", FILE | {"subscription": "to-airflow"}),
    "event_grid": (
        "/blobServices/default/containers/lake/blobs/in/a b.csv",
        "lake/in/Microsoft.Storage.BlobCreated",
        FILE | {"resource": "acme"},
    ),
    "cloudevents": ("o7", "order.paid", {"source": "/shop"}),
    "fivetran": ("s1", "crm/sync_end/SUCCESSFUL", {"status": "SUCCESSFUL"}),
    "airbyte": ("9", "c1/sync/failed", {"status": "failed"}),
    "databricks": ("345", "12/jobs.on_success", {"job_id": "12"}),
    "alertmanager": ALERT,
    "grafana": ALERT,
    "pagerduty": ("Q1", "P1/incident.triggered", {"urgency": "high"}),
    "linear": ("i1", "ENG/Issue/update/Done", {"issue": "ENG-7", "changed": "stateId"}),
    "shopify": ("orders/7", "*/orders/paid", {"tags": ["gift", "rush"]}),
    "hmac_json": JOB,
    "token_header": JOB,
}


@pytest.mark.parametrize("source", registry.BUILT_IN)
def test_a_typical_delivery(source):
    key, topic, attributes = EXPECTED[source]
    delivery = read(source, *TYPICAL[source])
    about = delivery.description
    assert about.correlation_key.text == key
    assert f"{source}/{topic}" in delivery.topics
    assert {name: about.attributes.get(name) for name in attributes} == attributes
    assert about.occurred_at == (None if source == "databricks" else MOMENT)
    assert about.delivery_id
    assert 0 < len(json.dumps(delivery.summary)) <= len(json.dumps(delivery.payload))


@pytest.mark.parametrize("source", registry.BUILT_IN)
def test_the_manual_names_every_attribute(source):
    pages = [ROOT / "docs" / "senders.md", *(ROOT / "docs" / "senders").glob("*.md")]
    sections = [section for page in pages for section in page.read_text().split("\n## ")]
    mentioning = "".join(text for text in sections if f"`{source}`" in text.partition("\n")[0])
    assert mentioning
    names = make_webhook(source, attribute_paths=None).source.attribute_names
    assert [name for name in names if f"`{name}`" not in mentioning] == []


@pytest.mark.parametrize(
    ("source", "payload"),
    [
        ("github", {"hook": {"config": {"secret": "hidden", "url": "https://u:hidden@example.com"}}}),
        ("gitea", {"secret": "hidden"}),
        ("stripe", {"data": {"object": {"client_secret": "hidden"}}}),
        ("slack", dict.fromkeys(["token", "response_url", "trigger_id", "bot_access_token"], "hidden")),
        ("slack", {"response_urls": [{"response_url": "hidden"}, None]}),
    ],
)
def test_secret_fields_are_masked_everywhere(source, payload):
    delivery = read(source, payload, "ping")
    assert "***" in repr(delivery.payload)
    assert "hidden" not in repr(delivery)


def test_jira_offers_each_change_and_summarizes_the_issue():
    delivery = read("jira", *TYPICAL["jira"])
    assert {"jira/*/issue_updated/labels", "jira/OPS/issue_updated/labeled/urgent"} <= set(delivery.topics)
    assert "jira/OPS/issue_updated/labeled/old" not in delivery.topics
    assert delivery.summary["issue"]["fields"].keys() == {"project", "issuetype", "status", "resolution"}
    created = TYPICAL["jira"].payload | {"webhookEvent": "jira:issue_created"}
    assert "jira/OPS/issue_created/Bug" in read("jira", created).topics


def test_a_slack_button_is_about_its_messages_thread():
    payload = {
        "type": "block_actions",
        "user": {"id": "U1"},
        "channel": {"id": "C1"},
        "container": {"message_ts": "1772600000.000100"},
        "actions": [{"action_id": "approve", "value": "a+b c", "action_ts": "1772600767.000000"}],
    }
    delivery = read("slack", urlencode({"payload": json.dumps(payload)}).encode(), headers=FORM)
    assert delivery.description.correlation_key.text == "C1:1772600000.000100"
    assert delivery.description.attributes["value"] == "a+b c"
    assert delivery.description.occurred_at == MOMENT
    assert "slack/*/block_actions/approve" in delivery.topics


@pytest.mark.parametrize(
    "event",
    [
        {"type": "message", "channel": "C1", "ts": "1.10"},
        {"type": "reaction_added", "item": {"channel": "C1", "ts": "1.10"}},
        {
            "type": "message",
            "subtype": "message_changed",
            "channel": "C1",
            "ts": "2.0",
            "message": {"ts": "1.10"},
        },
        {"type": "message", "subtype": "message_deleted", "channel": "C1", "ts": "2.0", "deleted_ts": "1.10"},
    ],
)
def test_what_happens_to_a_slack_message_has_its_key(event):
    assert read("slack", {"event": event}).description.correlation_key.text == "C1:1.10"


def test_a_slack_command_is_a_flat_form():
    body = b"token=t&channel_id=C1&user_id=U1&command=%2Fdeploy&text=web+now%00"
    delivery = read("slack", body, headers=FORM)
    assert (delivery.payload["text"], delivery.payload["token"]) == ("web now\ufffd", "***")
    assert "slack/C1/slash_command/deploy" in delivery.topics
    assert delivery.description.kinds == (("slash_command", "deploy"), ("slash_command", "/deploy"))


@pytest.mark.parametrize(
    "fields",
    [
        {"data": {"object": {"id": "cus_1", "object": "customer"}}},
        {"data": {"object": {"id": "in_1", "object": "invoice", "customer": "cus_1"}}},
        {"related_object": {"id": "cus_1", "type": "customer"}},
    ],
)
def test_stripe_names_the_customer_on_its_own_events_too(fields):
    assert read("stripe", fields, "some.event").description.attributes["customer"] == "cus_1"


@pytest.mark.parametrize(
    ("fields", "extra", "is_ignored"),
    [
        ({"livemode": False, "account": "acct_1"}, {}, True),
        ({"livemode": False, "context": "acct_1"}, {"accept_test_events": "false"}, True),
        ({"livemode": False, "account": "acct_1"}, {"accept_test_events": "true"}, False),
        ({"livemode": True, "account": "acct_1"}, {}, False),
        ({"livemode": False}, {}, False),
    ],
)
def test_stripe_ignores_only_a_connected_accounts_test_events(fields, extra, is_ignored):
    about = read(make_webhook("stripe", **extra), fields, "invoice.paid").description
    assert bool(about.ignored_because) == is_ignored


def test_a_thin_stripe_event_is_about_its_related_object():
    payload = {"id": "evt_1", "type": "v1.meter.error", "related_object": {"id": "mtr_1", "type": "meter"}}
    assert read("stripe", payload).description.correlation_key.text == "mtr_1"


def test_a_test_delivery_keeps_the_event_that_its_body_names():
    with pytest.raises(MalformedError, match="'merge_request', in the object_kind field"):
        read("gitlab", TYPICAL["gitlab"].payload, "Merge Request Hook")


def test_a_standard_webhook_need_not_name_its_event():
    assert read("standard_webhooks", {"event_type": "ping"}).description.event == "ping"
    assert read("standard_webhooks", {"test": 1}).description.event == "message"


def test_a_configured_source_reads_headers_lists_and_forms():
    places = {"event_field": None, "event_header": "X-Event", "correlation_key_field": "items.1.id"}
    webhook = make_webhook("hmac_json", **places, attribute_paths='{"item": "items.*.id"}')
    about = read(webhook, {"items": [{"id": 1.0}, {"id": "B"}, {}]}, "packed", headers=FORM).description
    assert (about.event, about.correlation_key.text, about.attributes) == (
        "packed",
        "B",
        {"item": ["1", "B"]},
    )
    assert read(webhook, b"a=1&b=2&b=3", "packed", headers=FORM).payload == {"a": "1", "b": ["2", "3"]}
    with pytest.raises(MalformedError, match="The X-Event header, which names the event, is missing"):
        read(webhook, {})


@pytest.fixture
def install_source(monkeypatch):
    def install(name, value):
        monkeypatch.setattr(registry, "entry_points", lambda group: [EntryPoint(name, value, group)])
        registry._entry_points.cache_clear()

    yield install
    registry._entry_points.cache_clear()


def test_the_manuals_own_source_works_through_an_entry_point(install_source, tmp_path, monkeypatch):
    example = (ROOT / "docs" / "senders.md").read_text().rpartition("```python\n")[2].partition("```")[0]
    (tmp_path / "acme_webhooks.py").write_text(example)
    monkeypatch.syspath_prepend(tmp_path)
    install_source("acme", "acme_webhooks:Acme")
    delivery = read(
        "acme", {"id": "d1", "order": {"id": 5, "status": "paid", "card": "4242"}}, "order.changed"
    )
    assert delivery.topics == ["acme/order.changed", "acme/order.changed/paid"]
    assert delivery.description.correlation_key.text == "5"
    assert delivery.payload["order"]["card"] == "***"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("github", "other:GitHub", "other:GitHub both claim the source 'github'"),
        ("acme", "no_such_module:Acme", "fails to load"),
        ("acme", "json:JSONDecoder", "not a subclass of Source"),
    ],
)
def test_an_unusable_source_is_named(install_source, name, value, cause):
    install_source(name, value)
    with pytest.raises(UnknownSourceError, match=cause):
        make_webhook(name)
    assert make_webhook("gitlab").source_type == "gitlab"

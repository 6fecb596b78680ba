"""Object stores, loaders, alerts and their kin: what each reads, beyond its typical delivery."""

import base64
import hmac
import json
import time

import pytest
import time_machine

from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request
from webhooks_devel.github import SECRET
from webhooks_devel.senders import (
    TIME,
    TYPICAL,
    alert,
    blob_event,
    make_webhook,
    read,
    read_all,
    s3_record,
    sns_message,
    storage_message,
)


def verifies(webhook, headers, query=b"", body=b"{}"):
    try:
        webhook.verify(Request(headers, body, query))
    except NotVerifiedError:
        return False
    return True


def basic(text):
    return {"Authorization": f"Basic {base64.b64encode(text.encode()).decode()}"}


def mac(body=b"{}"):
    return hmac.new(SECRET.encode(), body, "sha256")


@pytest.mark.parametrize(
    ("headers", "query", "in_header", "in_url"),
    [
        (basic("anybody:a:b+c"), b"", True, True),
        ({"Authorization": "bearer  a:b+c"}, b"", True, True),
        ({}, b"x=1&token=a%3Ab%2Bc", False, True),
        ({}, b"token=a:b+c", False, True),
        (basic("a:b+c"), b"", False, False),
        ({}, b"token=guess&token=a:b+c&token=another", False, False),
        ({"Authorization": "Basic é"}, b"token=", False, False),
        ({"Authorization": "a:b+c"}, b"other=a:b+c", False, False),
    ],
)
def test_a_password_is_basic_or_bearer_and_for_some_in_the_url(headers, query, in_header, in_url):
    assert verifies(make_webhook("databricks", "a:b+c"), headers, query) == in_header
    assert verifies(make_webhook("airbyte", "a:b+c"), headers, query) == in_url
    assert verifies(make_webhook("token_header", "a:b+c", token_header=None), headers, query) == in_url


def test_each_senders_signature_as_it_sends_it():
    good, now = mac().hexdigest(), int(time.time())
    assert verifies(make_webhook("fivetran"), {"X-Fivetran-Signature-256": good.upper()})
    assert verifies(
        make_webhook("shopify"), {"X-Shopify-Hmac-Sha256": base64.b64encode(mac().digest()).decode()}
    )
    assert verifies(make_webhook("pagerduty"), {"X-PagerDuty-Signature": f"v1=00,v1={good}"})
    assert not verifies(make_webhook("pagerduty"), {"X-PagerDuty-Signature": f"v1=00,v0={good}"})
    assert verifies(make_webhook("hmac_json"), {"X-Signature": f"00, {good}"})
    assert verifies(make_webhook("grafana"), {"X-Grafana-Alerting-Signature": good})
    assert verifies(make_webhook("grafana"), basic(f"u:{SECRET}"))
    timed = make_webhook("grafana", signature_header="X-Sig", timestamp_header="X-Time")
    for at, is_fresh in ((now, True), (now - 400, False)):
        assert verifies(timed, {"X-Time": str(at), "X-Sig": mac(b"%d:{}" % at).hexdigest()}) == is_fresh
    assert not verifies(timed, {"X-Sig": good})


@pytest.mark.parametrize(
    ("minutes_ago", "is_taken"), [(0, True), (61, True), (421, True), (490, False), (-10, False)]
)
def test_linears_retries_are_taken_with_the_time_of_the_first_try(minutes_ago, is_taken):
    body = b'{"webhookTimestamp": %d}' % ((time.time() - 60 * minutes_ago) * 1000)
    assert (
        verifies(make_webhook("linear"), {"Linear-Signature": mac(body).hexdigest()}, body=body) == is_taken
    )


@pytest.mark.parametrize(
    ("source", "payload"),
    [
        ("s3", {"Event": "s3:TestEvent", "Bucket": "lake"}),
        ("sns", {"Type": "Notification", "Message": '{"Event": "s3:TestEvent"}'}),
        ("fivetran", {"event": "sync_end", "connector_id": "_connector_1"}),
        ("airbyte", {"text": "Hello"}),
        ("databricks", {"event_type": "jobs.on_success"}),
        ("pagerduty", {"event": {"id": "e", "event_type": "pagey.ping"}}),
        ("bitbucket_server", {"test": True}),
        ("grafana", {"alerts": [alert(labels={"alertname": "TestAlert", "instance": "Grafana"})]}),
        ("event_grid", [blob_event(api="CreateFile")]),
    ],
)
def test_a_test_or_an_unfinished_file_starts_nothing(source, payload):
    assert [one for one in read_all(source, payload) if not one.description.ignored_because] == []


@pytest.mark.parametrize(
    "key", ["top.csv", "a/" * 500 + "x", "d" * 1020 + "/x", "a//%2A/b", "%C3%A9/%00"], ids=range(5)
)
def test_any_object_of_a_bucket_is_under_its_star_and_has_a_key_of_its_own(key):
    one, other = read_all("s3", {"Records": [s3_record(key), s3_record(f"{key}2")]})
    assert "s3/lake/*/ObjectCreated" in one.topics
    assert one.description.correlation_key != other.description.correlation_key
    assert one.repeat_key != other.repeat_key


@pytest.mark.parametrize(
    ("detail_type", "detail", "kind"),
    [
        ("Object Created", {"reason": "CopyObject"}, ("ObjectCreated", "Copy")),
        ("Object Deleted", {"deletion-type": "Permanently Deleted"}, ("ObjectRemoved", "Delete")),
        ("Object Deleted", {"reason": "Lifecycle Expiration"}, ("LifecycleExpiration",)),
        ("Object Tags Added", {}, ("ObjectTagging", "Put")),
    ],
)
def test_event_bridge_is_read_in_the_words_of_s3(detail_type, detail, kind):
    detail = detail | {"bucket": {"name": "lake"}, "object": {"key": "a.csv", "sequencer": "0F"}}
    event = {"id": "e1", "source": "aws.s3", "detail-type": detail_type, "time": TIME, "detail": detail}
    about = read("s3", event).description
    assert (about.kinds, about.delivery_id, about.sequence) == ((kind,), "e1", 15)
    with pytest.raises(MalformedError, match="no S3 event"):
        read("s3", event | {"source": "aws.ec2"})


@pytest.mark.parametrize("name", ["out/at=09:30+02:00.csv", "out/100%25 sure.csv"])
def test_event_bridge_gives_names_as_they_are(name):
    detail = {"bucket": {"name": "lake"}, "object": {"key": name}}
    event = {"id": "e1", "source": "aws.s3", "detail-type": "Object Created", "time": TIME, "detail": detail}
    for delivery in (read("s3", event), read("sns", sns_message(event))):
        about = delivery.description
        assert (about.attributes["object"], about.correlation_key.text) == (name, f"lake/{name}")


@pytest.mark.parametrize(
    ("name", "size", "is_folder"),
    [
        ("out/may/", 0, "true"),
        ("out/may/", None, "true"),
        ("out/may_$folder$", 0, "true"),
        ("out/may/", 3, "false"),
        ("out/may/_SUCCESS", 0, "false"),
    ],
)
def test_every_store_tells_a_folder_from_a_file(name, size, is_folder):
    record, message = s3_record(name), storage_message(objectId=name)
    record["s3"]["object"]["size"] = size
    message["message"]["data"] = base64.b64encode(json.dumps({"size": size}).encode()).decode()
    deliveries = [
        read("s3", {"Records": [record]}),
        read("sns", sns_message({"Records": [record]})),
        read("pubsub", message),
        read("event_grid", blob_event(name, contentLength=size)),
    ]
    assert [one.description.attributes["is_folder"] for one in deliveries] == [is_folder] * 4


def slack_blocks(heading):
    return [{"type": "section", "text": {"type": "mrkdwn", "text": heading}}]


@pytest.mark.parametrize(
    "words", [{"text": "Sync queued"}, {"blocks": slack_blocks(":hourglass: *Sync queued*: <url|CRM>")}]
)
def test_a_queued_airbyte_sync_has_not_failed_and_hides_no_failure(words):
    failure = TYPICAL["airbyte"].payload | {"blocks": slack_blocks("Sync failed: <url|Sync queued>")}
    queued, failed = read("airbyte", failure | words), read("airbyte", failure)
    assert "airbyte/c1/sync_queued" in queued.topics
    assert "airbyte/c1/sync" not in queued.topics
    assert "status" not in queued.description.attributes
    assert "airbyte/c1/sync/failed" in failed.topics
    assert failed.repeat_key != queued.repeat_key == read("airbyte", failure | words).repeat_key
    assert queued.description.correlation_key == failed.description.correlation_key


def test_an_airbyte_notice_is_no_test():
    notice = read("airbyte", {"text": "The schema has changed", "blocks": slack_blocks("New columns")})
    assert "airbyte/*/notification" in notice.topics
    assert notice.summary == {"text": "The schema has changed"}


def test_a_dags_test_takes_a_body_with_one_event():
    from airflow_webhooks.testing import make_delivery

    assert make_delivery("s3", {"Records": [s3_record("a")]}).correlation_key == "lake/a"
    with pytest.raises(ValueError, match="holds 2 events"):
        make_delivery("s3", {"Records": [s3_record("a"), s3_record("b")]})


def test_tagging_an_object_in_minio_is_no_creation():
    record = s3_record(name="s3:ObjectCreated:PutTagging")
    assert read("s3", {"Records": [record]}).description.event == "ObjectTagging"


def test_event_grid_tells_accounts_and_publishers_apart():
    one, other = read_all("event_grid", [blob_event(), blob_event(account="other")])
    assert one.repeat_key != other.repeat_key
    assert not one.description.correlation_key.is_same(other.description.correlation_key)
    custom = {"id": "1", "source": "/subscriptions/1/topics/orders", "type": "paid", "subject": "o7"}
    assert read("event_grid", custom).topics[0] == "event_grid/orders/paid"


def test_a_binary_cloud_event_is_stored_as_a_structured_one():
    headers = {
        "ce-specversion": "1.0",
        "ce-id": "1",
        "ce-source": "/s",
        "ce-type": "t",
        "ce-subject": '"%C3%A9%2525"',
    }
    for content_type, body, stored in [
        ("application/json", b"[1]", {"data": [1]}),
        ("text/plain", b"payload=%", {"data": "payload=%"}),
        ("image/png", b"\xff", {"data_base64": "/w=="}),
    ]:
        payload = read("cloudevents", body, headers=headers | {"Content-Type": content_type}).payload
        assert payload.items() >= {"subject": "é%25", **stored}.items()
    with pytest.raises(MalformedError, match="source, in event 1"):
        read("cloudevents", b"", headers=headers | {"ce-source": ""})


def test_an_id_of_several_fields_stands_for_just_those_values():
    webhook = make_webhook("hmac_json", delivery_id_field=None, delivery_id_fields="a, b")
    pairs = [("1,", "2"), ("1", ",2"), ("1\\", ";2"), ("1", "2" * 300), ("1", "2" * 301), ("1", None)]
    ids = [read(webhook, {"kind": "k", "a": a, "b": b}).description.delivery_id for a, b in pairs]
    assert (len(set(ids)), ids[-1]) == (len(pairs), None)


@pytest.mark.parametrize("status", ["FAILURE", "FAILED", "FAILURE_WITH_TASK"])
def test_a_failed_fivetran_sync_is_no_success(status):
    topics = read("fivetran", TYPICAL["fivetran"].payload | {"data": {"status": status}}).topics
    assert "fivetran/crm/sync_end/FAILURE" in topics
    assert "fivetran/crm/sync_end/SUCCESSFUL" not in topics


def test_a_databricks_retry_is_a_repeat_and_a_task_is_not_its_job():
    job = TYPICAL["databricks"].payload
    assert (
        read("databricks", job).repeat_key == read("databricks", job | {"run": {"run_id": "345"}}).repeat_key
    )
    task = read(
        "databricks", job | {"task": {"task_key": "load"}, "run": {"run_id": 9, "parent_run_id": 345}}
    )
    assert (task.topics[0], task.description.correlation_key.text) == (
        "databricks/12/tasks.on_success",
        "345",
    )


def test_a_note_is_about_its_incident():
    event = {"id": "e", "event_type": "incident.annotated", "data": {"id": "N1", "incident": {"id": "Q1"}}}
    delivery = read("pagerduty", {"event": event})
    assert (delivery.description.correlation_key.text, delivery.topics) == (
        "Q1",
        ["pagerduty/*/incident.annotated"],
    )


def test_a_linear_retry_is_a_repeat_under_a_new_time_and_id():
    first = read("linear", TYPICAL["linear"].payload)
    with time_machine.travel(time.time() + 3600):
        assert read("linear", TYPICAL["linear"].payload).repeat_key == first.repeat_key
    comment = {"type": "Comment", "action": "create", "data": {"id": "c1", "issueId": "i1"}}
    assert read("linear", comment).description.correlation_key == first.description.correlation_key


def test_shopifys_headers_describe_but_do_not_tell_a_repeat():
    order, topic = TYPICAL["shopify"]
    headers = {
        "X-Shopify-Shop-Domain": "a.myshopify.com",
        "X-Shopify-Triggered-At": "2026-03-04T05:06:07.25Z",
    }
    delivery = read("shopify", order, topic, headers=headers)
    assert (delivery.topics[0], delivery.description.occurred_at.microsecond) == (
        "shopify/a.myshopify.com/orders",
        250000,
    )
    assert delivery.repeat_key == read("shopify", order, topic).repeat_key
    # With only an id among its fields, each update has the same body.
    assert len({read("shopify", {"id": 7}, "orders/updated", headers=headers).repeat_key for _ in "12"}) == 2
    assert read("shopify", order, topic, headers={"X-Shopify-Test": "true"}).description.ignored_because
    assert (
        read("shopify", {"id": 1, "order_id": 7}, "refunds/create").description.correlation_key.text
        == "orders/7"
    )
    with pytest.raises(MalformedError, match="not cancelled"):
        read("shopify", order, "orders/cancelled")


def test_each_ref_of_a_data_center_push_is_a_delivery():
    changes = [
        {"refId": "refs/heads/main", "fromHash": "a", "toHash": "b", "type": "UPDATE"},
        {"refId": "refs/heads/old", "fromHash": "c", "toHash": "0" * 40, "type": "DELETE"},
    ]
    repository = {"id": 1, "slug": "web", "project": {"key": "OPS"}}
    push = {"eventKey": "repo:refs_changed", "date": TIME, "repository": repository, "changes": changes}
    main, old = read_all("bitbucket_server", json.dumps(push).encode(), delivery_id="r")
    assert "bitbucket_server/ops/web/repo/refs_changed/main" in main.topics
    assert (main.description.delivery_id, main.description.revisions) == ("r,1", ("a", "b"))
    assert (old.description.correlation_key.text, old.description.attributes["deleted"]) == (
        "OPS/web:old",
        "true",
    )
    declined = read("bitbucket_server", TYPICAL["bitbucket_server"].payload | {"eventKey": "pr:declined"})
    assert declined.description.attributes["action"] == ["declined", "closed"]

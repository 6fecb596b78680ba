import base64
import hmac
import json
import time
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
import time_machine

from airflow_webhooks.core.sources.request import NotVerifiedError, Request
from webhooks_devel.github import SECRET
from webhooks_devel.senders import SIGNING_SECRET, WITH_SECRET, make_webhook

BODY = '{"type": "naïve", "object": "event"}'.encode()
OTHER_SECRET = "whsec_b3RoZXI"

_SOURCE_OF_SENDER = {"bitbucket_cloud": "bitbucket", "jira_cloud": "jira", "svix": "standard_webhooks"}


def verifies(webhook, headers, body=BODY):
    try:
        webhook.verify(Request(headers, body))
    except NotVerifiedError:
        return False
    return True


def hex_digest(body=BODY):
    return hmac.new(SECRET.encode(), body, "sha256").hexdigest()


def test_published_vectors_verify_and_fail_with_any_byte_changed(shared_payloads):
    vectors = json.loads((shared_payloads / "signature-vectors.json").read_text())
    assert vectors
    for vector in vectors:
        webhook = make_webhook(_SOURCE_OF_SENDER.get(vector["sender"], vector["sender"]), vector["secret"])
        headers, body = vector["headers"], vector["body"].encode()
        with time_machine.travel(vector["now"] or 0):
            assert verifies(webhook, headers, body), vector["sender"]
            for at in range(len(body)):
                assert not verifies(webhook, headers, body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :])
            for name, value in headers.items():
                for at in range(len(value)):
                    changed = value[:at] + chr(ord(value[at]) ^ 1) + value[at + 1 :]
                    assert not verifies(webhook, headers | {name: changed}, body)


@pytest.mark.parametrize("source", WITH_SECRET)
def test_only_the_current_and_the_previous_secret_verify(source):
    headers = make_webhook(source, SIGNING_SECRET).signed_request(BODY).headers
    assert verifies(make_webhook(source, SIGNING_SECRET), headers)
    assert verifies(make_webhook(source, OTHER_SECRET, previous_secret=f" {SIGNING_SECRET}\n"), headers)
    assert not verifies(make_webhook(source, OTHER_SECRET), headers)
    assert not verifies(make_webhook(source, SIGNING_SECRET), {})
    sends_secret = headers.get("authorization", "").startswith("Bearer ")
    assert verifies(make_webhook(source, SIGNING_SECRET), headers, BODY + b" ") == sends_secret


@pytest.mark.parametrize("source", WITH_SECRET)
def test_an_empty_previous_secret_is_no_secret(source):
    assert make_webhook(source, SIGNING_SECRET, previous_secret=" ").secrets == (SIGNING_SECRET,)


@pytest.mark.parametrize("source", ["slack", "stripe", "standard_webhooks", "gitlab"])
@pytest.mark.parametrize("age", [-301, -299, 299, 301])
def test_a_signed_timestamp_is_good_for_five_minutes(source, age):
    webhook = make_webhook(source, SIGNING_SECRET)
    with time_machine.travel(1_800_000_000, tick=False) as clock:
        headers = webhook.signed_request(BODY).headers
        clock.shift(age)
        assert verifies(webhook, headers) == (abs(age) < 300 or (source == "stripe" and age < 0))


def test_slack_agrees_with_its_own_library():
    from slack_sdk.signature import SignatureVerifier

    webhook, theirs, now = make_webhook("slack"), SignatureVerifier(SECRET), str(int(time.time()))
    assert theirs.is_valid_request(BODY, webhook.signed_request(BODY).headers)
    signature = theirs.generate_signature(timestamp=now, body=BODY)
    assert verifies(webhook, {"X-Slack-Request-Timestamp": now, "X-Slack-Signature": signature})


def test_stripe_agrees_with_its_own_library():
    from stripe import WebhookSignature

    webhook, now = make_webhook("stripe", SIGNING_SECRET), int(time.time())
    ours = webhook.signed_request(BODY).header("Stripe-Signature")
    assert WebhookSignature.verify_header(BODY.decode(), ours, SIGNING_SECRET, tolerance=300)
    signature = WebhookSignature._compute_signature(f"{now}.{BODY.decode()}", SIGNING_SECRET)
    assert verifies(webhook, {"Stripe-Signature": f"t={now},v1={'0' * 64},v1={signature},v0=1"})
    assert not verifies(webhook, {"Stripe-Signature": f"t={now},v0={signature}"})


@pytest.mark.parametrize("source", ["standard_webhooks", "gitlab"])
@pytest.mark.parametrize("secret", [SIGNING_SECRET, OTHER_SECRET, f"{OTHER_SECRET}="])
def test_standard_webhooks_agrees_with_its_own_library(source, secret):
    from standardwebhooks import Webhook

    webhook, theirs, now = make_webhook(source, secret), Webhook(secret), datetime.now(UTC)
    assert theirs.verify(BODY, webhook.signed_request(BODY).headers) == json.loads(BODY)
    signatures = f"v1a,AAAA v1,AAAA {theirs.sign('m1', now, BODY.decode())}"
    headers = {"id": "m1", "timestamp": str(int(now.timestamp())), "signature": signatures}
    for prefix in ("webhook", "svix"):
        assert verifies(webhook, {f"{prefix}-{name}": value for name, value in headers.items()})


@pytest.mark.parametrize(
    ("source", "extra", "headers"),
    [
        ("github", {}, {"X-Hub-Signature-256": f"sha256={hex_digest().upper()}"}),
        ("gitlab", {}, {"X-Gitlab-Token": SECRET}),
        ("gitlab", {}, {"X-Gitlab-Token": SECRET, "webhook-signature": "v1,of another token"}),
        ("bitbucket", {}, {"X-Hub-Signature": f"sha256={hex_digest()}"}),
        ("jira", {}, {"X-Hub-Signature": f"sha256={hex_digest()}"}),
        ("gitea", {}, {"X-Gitea-Signature": hex_digest()}),
        ("gitea", {}, {"X-Forgejo-Signature": hex_digest()}),
        ("dbt_cloud", {}, {"Authorization": hex_digest()}),
        ("hmac_json", {"signature_prefix": "v1="}, {"x-signature": f"v1={hex_digest()}"}),
        (
            "hmac_json",
            {"signature_encoding": "base64"},
            {"X-Signature": base64.b64encode(bytes.fromhex(hex_digest())).decode()},
        ),
        ("token_header", {}, {"Authorization": f"Bearer {SECRET}"}),
        ("token_header", {"token_prefix": "Bearer"}, {"Authorization": f"bearer {SECRET}"}),
    ],
)
def test_headers_as_each_sender_writes_them(source, extra, headers):
    assert verifies(make_webhook(source, **extra), headers)


def test_github_signs_a_form_and_gitea_the_json_inside_it():
    form = urlencode({"payload": BODY}).encode()
    assert verifies(make_webhook("github"), {"X-Hub-Signature-256": f"sha256={hex_digest(form)}"}, form)
    assert not verifies(make_webhook("github"), {"X-Hub-Signature-256": f"sha256={hex_digest()}"}, form)
    assert verifies(make_webhook("gitea"), {"X-Gitea-Signature": hex_digest()}, form)


def test_an_unsigned_broken_form_is_not_verified_rather_than_malformed():
    assert not verifies(make_webhook("gitea"), {"X-Gitea-Signature": hex_digest()}, b"payload=100%")

"""Sources that a cloud signs for, and the fetching of its keys. Only the test's own server is reached."""

import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import jwt
import pytest

from airflow_webhooks.core.connections.loading import BadOptionError
from airflow_webhooks.core.sources import fetching, pubsub, sns
from airflow_webhooks.core.sources.request import FetchError, MalformedError, NotVerifiedError, Request
from webhooks_devel import clouds as keys
from webhooks_devel.clouds import CERTIFICATE_URL, SNS, Clouds, google_claims, private_key, signed_by_amazon
from webhooks_devel.processes import HOST
from webhooks_devel.senders import (
    TOPIC_ARN,
    make_webhook,
    read,
    read_all,
    s3_record,
    sns_message,
    storage_message,
)


@pytest.fixture
def clouds(monkeypatch):
    return Clouds(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(fetching, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def verify_sns(message, **headers):
    make_webhook("sns").verify(Request(headers, json.dumps(message).encode()))


def verify_token(token):
    make_webhook("pubsub").verify(Request({"Authorization": f"Bearer {token}"}, b"{}"))


def token(key_id="k1", owner="cloud", **changes):
    claims = {name: value for name, value in google_claims(**changes).items() if value is not None}
    return jwt.encode(claims, private_key(owner), "RS256", {"kid": key_id})


@pytest.mark.parametrize(
    ("source", "extra"),
    [
        ("sns", {"topic_arns": None}),
        ("sns", {"topic_arns": " , "}),
        ("sns", {"topic_arns": "arn:aws:sns:s3-us-west-2:123456789012:t"}),
        ("sns", {"topic_arns": [TOPIC_ARN, "arn:aws:sns:eu-west-1:123456789012:*"]}),
        ("pubsub", {"service_account": None}),
        ("pubsub", {"audience": " "}),
    ],
)
def test_a_webhook_that_would_take_any_customers_messages_does_not_serve(source, extra):
    with pytest.raises(BadOptionError, match=next(iter(extra))):
        make_webhook(source, **extra)


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("subject", [None, "Héllo"])
def test_sns_verifies_every_signed_field(clouds, version, subject):
    message = signed_by_amazon(sns_message("two\nlines ✓", Subject=subject), version)
    verify_sns(message)
    for name in ("Message", "MessageId", "Subject", "Timestamp", "TopicArn", "Type", "SignatureVersion"):
        with pytest.raises(NotVerifiedError):
            verify_sns(message | {name: f"{message[name]}0"})
    with pytest.raises(NotVerifiedError, match="does not fit"):
        verify_sns(signed_by_amazon(message, version, owner="stranger"))
    assert clouds.fetched == [CERTIFICATE_URL]


def test_sns_refuses_these_without_fetching(clouds):
    genuine = signed_by_amazon(sns_message("hi", Subject="s"))
    for cause, message in {
        "not among": signed_by_amazon(sns_message("hi", TopicArn=TOPIC_ARN.replace("123", "999"))),
        "line break": genuine | {"MessageId": "m1\nSubject\ns", "Subject": None},
        "SigningCertURL": genuine | {"SigningCertURL": f"https://{HOST}/SimpleNotificationService-0.pem"},
        "not a signed": genuine | {"Message": 1},
    }.items():
        with pytest.raises(NotVerifiedError, match=cause):
            verify_sns(message)
    with pytest.raises(NotVerifiedError, match="raw message delivery"):
        verify_sns({}, **{"x-amz-sns-rawdelivery": "true"})
    assert clouds.fetched == []


@pytest.mark.parametrize(
    "url",
    [
        CERTIFICATE_URL.replace("https", "http"),
        CERTIFICATE_URL.replace("eu-west-1", "us-east-1"),
        CERTIFICATE_URL.replace("eu-west-1", "s3-eu-west-1"),
        CERTIFICATE_URL.replace(".com/", ".com.example.test/"),
        CERTIFICATE_URL.replace(".com/", ".com@example.test/"),
        CERTIFICATE_URL.replace(".com/", ".com:8443/"),
        CERTIFICATE_URL.replace(".com/", ".com/?Action=Unsubscribe&x="),
        f"{CERTIFICATE_URL}?x=.pem",
        f"{CERTIFICATE_URL}\n",
    ],
)
def test_only_a_certificate_at_the_topics_host_is_taken(url):
    with pytest.raises(NotVerifiedError):
        sns.certificate_url(TOPIC_ARN, url)


def test_the_partition_gives_the_host():
    assert (
        sns.origin_of("arn:aws-cn:sns:cn-north-1:123456789012:t")
        == "https://sns.cn-north-1.amazonaws.com.cn/"
    )
    assert sns.origin_of("arn:aws-us-gov:sns:us-gov-west-1:123456789012:t").endswith("west-1.amazonaws.com/")
    sovereign = "arn:aws-eusc:sns:eusc-de-east-1:123456789012:t"
    assert sns.origin_of(sovereign) == "https://sns.eusc-de-east-1.amazonaws.eu/"
    assert make_webhook("sns", topic_arns=sovereign).source.options.topic_arns == (sovereign,)


def test_strangers_cause_few_fetches_and_leave_known_certificates_alone(clouds, clock):
    genuine = signed_by_amazon(sns_message("hi"))
    verify_sns(genuine)
    clouds.is_down = True
    for number in range(100):
        with pytest.raises(FetchError):
            verify_sns(genuine | {"SigningCertURL": f"{SNS}SimpleNotificationService-{number}.pem"})
    verify_sns(genuine)
    assert len(clouds.fetched) == fetching.FETCHES_PER_MINUTE
    clock.now += sns.CERTIFICATE_SECONDS + 1
    for _ in range(2):
        verify_sns(genuine)
    assert len(clouds.fetched) == fetching.FETCHES_PER_MINUTE + 1
    clock.now += fetching.STAND_IN_SECONDS
    with pytest.raises(FetchError):
        verify_sns(genuine)


def test_a_notification_keeps_no_secret_and_nothing_that_could_pass_for_an_s3_event():
    delivery = read("sns", sns_message({"order": 7}, UnsubscribeURL="hidden", **s3_record()))
    assert (delivery.topics[0], delivery.payload["data"]) == ("sns/uploads/notification", {"order": 7})
    assert "hidden" not in repr(delivery)
    assert read("sns", sns_message("1, 2")).payload["data"] == "1, 2"


def test_a_field_that_is_given_twice_is_verified_as_it_is_read(clouds):
    genuine = json.dumps(signed_by_amazon(sns_message("genuine"))).encode()
    for field in (b'"Message": "forged"', rb'"Messag\u0065": "forged"'):
        with pytest.raises(NotVerifiedError):
            make_webhook("sns").verify(Request({}, b"%s, %s}" % (genuine[:-1], field)))
        assert read("sns", b"{%s, %s" % (field, genuine[1:])).payload["data"] == "genuine"


def test_one_change_in_two_messages_is_a_repeat():
    again = storage_message()
    again["message"]["messageId"] = "another"
    keys = [
        read("pubsub", one).repeat_key for one in (storage_message(), again, storage_message(generation=6))
    ]
    assert keys[0] == keys[1] != keys[2]
    records = {"Records": [s3_record("a"), s3_record("b")]}
    first, second = (read_all("sns", sns_message(records, MessageId=id)) for id in "12")
    assert len({one.repeat_key for one in first}) == len({one.repeat_key for one in first + second}) == 2


@pytest.mark.parametrize(
    "changes",
    [
        {"email": "other@example.iam.gserviceaccount.com"},
        {"email": None},
        {"email_verified": False},
        {"aud": "https://other.example.com"},
        {"aud": None},
        {"iss": "https://accounts.google.com.example.test"},
        {"exp": 1},
        {"exp": None},
        {"owner": "stranger"},
        {"key_id": "unknown"},
    ],
    ids=str,
)
def test_pubsub_takes_only_googles_token_for_our_account_and_audience(clouds, changes):
    verify_token(token())
    with pytest.raises(NotVerifiedError):
        verify_token(token(**changes))
    assert clouds.fetched == [pubsub.KEYS_URL]


def test_a_token_cannot_choose_its_algorithm_or_keys(clouds):
    header = {"kid": "k1", "jku": f"https://{HOST}/keys"}
    for forged in (
        "",
        "a.b.c",
        "é",
        *(
            jwt.encode(google_claims(), key, name, header)
            for key, name in [(None, "none"), ("k" * 32, "HS256")]
        ),
    ):
        with pytest.raises(NotVerifiedError):
            verify_token(forged)
    assert clouds.fetched == [pubsub.KEYS_URL]


def test_googles_new_key_is_found_within_a_minute(clouds, clock):
    verify_token(token())
    clouds.key_id = "k2"
    clock.now += pubsub.NEW_KEY_SECONDS
    verify_token(token("k2"))
    with pytest.raises(NotVerifiedError):
        verify_token(token("k1"))


@pytest.mark.parametrize(
    ("data", "decoded"), [(b'{"a": 1}', {"a": 1}), (b"a\0", "a\ufffd"), (b"\xff", None), (b"", None)]
)
def test_a_pubsub_message_is_decoded(data, decoded):
    message = {"messageId": "1", "data": base64.b64encode(data).decode(), "attributes": {"eventType": "mine"}}
    delivery = read("pubsub", {"subscription": "projects/p/subscriptions/jobs", "message": message})
    assert (delivery.topics[0], delivery.payload["data"]) == ("pubsub/jobs/message", decoded)
    assert delivery.description.attributes["attributes"] == "eventType=mine"
    with pytest.raises(MalformedError, match="unwrapping"):
        read("pubsub", {"a": 1})


@pytest.fixture
def tls_server(tmp_path, monkeypatch):
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(name := self.path.partition("?")[0])
            self.send_response(302 if name == "/moved" else 200)
            self.send_header("Location", "/key")
            self.end_headers()
            try:
                while name == "/slow":
                    self.wfile.write(b"x")
                    time.sleep(0.01)
                self.wfile.write(b"x" * (fetching.MAX_BYTES + 1) if name == "/large" else b"a key")
            except OSError:
                pass

    (pem := tmp_path / "server.pem").write_bytes(keys.certificate() + keys.private_pem())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    monkeypatch.setenv("no_proxy", HOST)
    with HTTPServer((HOST, 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(url=f"https://{HOST}:{server.server_port}", pem=pem, paths=paths)
        server.shutdown()


def test_a_fetch_is_over_trusted_tls_and_bounded(tls_server, monkeypatch):
    def failure(url):
        with pytest.raises(FetchError) as caught:
            fetching.fetch(f"{url}?Token=hidden")
        assert "hidden" not in str(caught.value)
        return str(caught.value)

    assert "SSLCertVerificationError" in failure(f"{tls_server.url}/key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_server.pem))
    assert fetching.fetch(f"{tls_server.url}/key") == b"a key"
    assert "over TLS" in failure(f"{tls_server.url.replace('https', 'http')}/key")
    assert "answered 302" in failure(f"{tls_server.url}/moved")
    assert "more than" in failure(f"{tls_server.url}/large")
    assert tls_server.paths == ["/key", "/moved", "/large"]
    monkeypatch.setattr(fetching, "TIMEOUT_SECONDS", 0.3)
    assert "Timeout" in failure(f"{tls_server.url}/slow")

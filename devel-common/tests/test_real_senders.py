"""Senders, signers and a proxy that others wrote. Each listens on the loopback address alone."""

import json
import re
import shutil
import ssl
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from airflow_webhooks.core.connections.webhook import read_delivery
from airflow_webhooks.core.sources.request import NotVerifiedError, Request
from webhooks_devel import clouds
from webhooks_devel.environment import ROOT, TEST_DAGS
from webhooks_devel.github import SECRET
from webhooks_devel.live import LiveAirflow
from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.senders import TOPIC_ARN, TYPICAL, make_webhook, read_all
from webhooks_devel.waiting import wait_until

pytestmark = pytest.mark.ci_only


def received(source, headers, body):
    webhook, request = make_webhook(source), Request(headers, body)
    webhook.verify(request)
    return read_delivery(webhook, request, datetime.now(UTC))


@pytest.mark.parametrize("source", ["cloudevents", "event_grid"])
def test_the_cloudevents_sdk(source):
    from cloudevents.core.bindings.http import to_binary_event, to_structured_event
    from cloudevents.core.v1.event import CloudEvent

    about = {"type": "order.paid", "source": "/shop", "subject": 'é "7" 100%', "time": datetime.now(UTC)}
    events = [CloudEvent(about | {"id": id, "datacontenttype": "application/json"}, {"n": 1}) for id in "12"]
    one, other = map(to_structured_event, events)
    forms = [
        (one.headers, one.body),
        ({"Content-Type": "application/cloudevents-batch+json"}, b"[%s,%s]" % (one.body, other.body)),
    ]
    if source == "cloudevents":
        binary = to_binary_event(events[0])
        forms.append((binary.headers, binary.body))
    read = [
        one
        for headers, body in forms
        for one in received(source, headers | {"Authorization": f"Bearer {SECRET}"}, body)
    ]
    assert (len(read), len({one.repeat_key for one in read})) == (len(forms) + 1, 2)
    for delivery in read:
        said = delivery.description
        assert (said.event, said.correlation_key.text, said.occurred_at) == (
            "order.paid",
            about["subject"],
            about["time"],
        )
        assert delivery.payload["data"] == {"n": 1}


def test_google_auth_as_the_signer(monkeypatch):
    from google.auth import crypt, jwt

    clouds.Clouds(monkeypatch)
    signer, body = (
        crypt.RSASigner.from_string(clouds.private_pem(), "k1"),
        json.dumps(TYPICAL["pubsub"].payload).encode(),
    )

    def push(**changes):
        token = jwt.encode(signer, clouds.google_claims(**changes)).decode()
        return received("pubsub", {"Authorization": f"Bearer {token}"}, body)

    assert [one.description.event for one in push(iss="accounts.google.com")] == ["OBJECT_FINALIZE"]
    with pytest.raises(NotVerifiedError, match="service_account"):
        push(email="stranger@example.iam.gserviceaccount.com")


@pytest.fixture
def inbox():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(202)
            self.end_headers()

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://{HOST}:{server.server_port}/", bodies
        server.shutdown()


@pytest.fixture
def aws(monkeypatch):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    for name, value in {**keys, "aws_ec2_metadata_disabled": "true", "no_proxy": HOST}.items():
        monkeypatch.setenv(name.upper(), value)
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(HOST, port := reserve_port(), verbose=False)
    server.start()
    yield lambda service: boto3.client(service, "eu-west-1", endpoint_url=f"http://{HOST}:{port}", **keys)
    server.stop()


def test_motos_sns_and_s3(aws, inbox, monkeypatch):
    (url, bodies), sns, s3 = inbox, aws("sns"), aws("s3")
    clouds.Clouds(monkeypatch)
    assert sns.create_topic(Name="uploads")["TopicArn"] == TOPIC_ARN
    sns.subscribe(TopicArn=TOPIC_ARN, Protocol="http", Endpoint=url)
    s3.create_bucket(Bucket="lake", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    to_topic = {"TopicArn": TOPIC_ARN, "Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}
    s3.put_bucket_notification_configuration(
        Bucket="lake", NotificationConfiguration={"TopicConfigurations": [to_topic]}
    )
    s3.put_object(Bucket="lake", Key="in/é a+b.csv", Body=b"1,2")
    sns.publish(TopicArn=TOPIC_ARN, Subject="Hello", Message='{"order": 7}')
    test, created, published = bodies
    assert read_all("sns", test) == []

    def verified(body):
        # moto's signature is a constant, so its messages are signed anew.
        with pytest.raises(NotVerifiedError):
            received("sns", {}, json.dumps(body).encode())
        signed = clouds.signed_by_amazon(body | {"SigningCertURL": clouds.CERTIFICATE_URL})
        [delivery] = received("sns", {"Content-Type": "text/plain"}, json.dumps(signed).encode())
        return delivery

    file, message = verified(created), verified(published)
    assert "sns/lake/in/ObjectCreated/Put" in file.topics
    assert file.description.attributes.items() >= {"object": "in/é a+b.csv", "size": "3"}.items()
    assert file.repeat_key
    assert (message.topics[0], message.payload["data"]) == ("sns/uploads/notification", {"order": 7})


@pytest.fixture(scope="module")
def airflow(database_server, tmp_path_factory):
    with LiveAirflow(
        database_server.create_database("alerts"),
        dags=[TEST_DAGS / "alerts"],
        webhooks={"alerts": {"source_type": "alertmanager"}, "airbyte": {}},
        home=tmp_path_factory.mktemp("alerts"),
    ) as airflow:
        yield airflow


@pytest.fixture
def start(tmp_path):
    started = []

    def start(program, *arguments, url, verify=True):
        if not (found := shutil.which(program) or shutil.which(program, path="/usr/sbin")):
            pytest.skip(f"{program} is not installed")
        started.append(process := Process([found, *arguments], log=tmp_path / f"{program}.log"))
        process.start()
        client = httpx.Client(base_url=url, verify=verify, trust_env=False)

        def answers():
            assert process.running, process.tail()
            try:
                return client.get("/")
            except httpx.TransportError:
                return None

        wait_until(f"{program} to answer", answers)
        return client

    yield start
    for process in started:
        process.stop()


def example(page, language):
    return (ROOT / "docs" / page).read_text().partition(f"```{language}\n")[2].partition("```")[0]


@pytest.mark.live
def test_alertmanagers_firing_alert_starts_a_run_and_its_resolving_cancels_it(airflow, start, tmp_path):
    (secret := tmp_path / "secret").write_text(SECRET)
    receivers = example("senders/alerts.md", "yaml").replace("https://hooks.example.com", airflow.url)
    route = "route: {receiver: airflow, group_wait: 0s, group_interval: 1s, repeat_interval: 1s}\n"
    (config := tmp_path / "config.yml").write_text(
        route + receivers.replace("/etc/alertmanager/airflow-secret", str(secret))
    )
    address = f"{HOST}:{reserve_port()}"
    options = (f"--config.file={config}", f"--storage.path={tmp_path}", f"--web.listen-address={address}")
    alertmanager = start(
        "prometheus-alertmanager", *options, "--cluster.listen-address=", url=f"http://{address}"
    )
    began = datetime.now(UTC).isoformat()

    def tell(host, **fields):
        alert = {"labels": {"alertname": "DiskFull", "host": host}, "startsAt": began, **fields}
        alertmanager.post("/api/v2/alerts", json=[alert]).raise_for_status()

    runs = {}
    for host in ("db1", "db2"):
        tell(host)
        [runs[host]] = airflow.wait_for_mark(f"run of {host}")
        airflow.wait_for_mark(f"cleaning {host}")
    tell("db1", endsAt=datetime.now(UTC).isoformat())
    assert airflow.wait_for_run("remediate", runs["db1"])["state"] == "failed"
    airflow.marks.release("cleaning db2")
    assert airflow.wait_for_run("remediate", runs["db2"])["state"] == "success"
    # Each group after the first has had db1 or db2 again.
    assert airflow.api.request("GET", "/dags/remediate/dagRuns")["total_entries"] == 2


@pytest.mark.live
def test_a_token_in_the_url_is_in_no_log_of_the_proxy_or_of_airflow(airflow, start, tmp_path):
    (pem := tmp_path / "server.pem").write_bytes(clouds.certificate() + clouds.private_pem())
    address = f"{HOST}:{reserve_port()}"
    server = example("how-to/expose-the-endpoint.md", "nginx").replace("listen 443", f"listen {address}")
    server = re.sub(r"/etc/ssl/[\w.]+", str(pem), server).replace("/var/log/nginx", str(tmp_path))
    server = server.replace("http://127.0.0.1:8081", airflow.url).replace("25m", "1k")
    folders = "".join(
        f"{use}_temp_path {tmp_path};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (config := tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; error_log {tmp_path}/error.log info;"
        f"events {{}} http {{ access_log {tmp_path}/access.log; {folders} {server} }}"
    )
    trusting = ssl.create_default_context(cadata=clouds.certificate().decode())
    proxy = start("nginx", "-e", "stderr", "-c", config, url=f"https://{address}", verify=trusting)
    sync = TYPICAL["airbyte"].payload
    for name, body, status in (("airbyte", sync, 202), ("typo", sync, 404), ("airbyte", "x" * 2000, 413)):
        assert proxy.post(f"/webhooks/{name}", params={"token": SECRET}, json=body).status_code == status
    wait_until("nginx's log", lambda: "/webhooks/airbyte 413" in (tmp_path / "hooks.log").read_text())
    sent = airflow.cli("webhooks", "send-test", "airbyte", "--data", json.dumps(sync))
    assert '202 {"delivery_id":"c1,9,false"' in sent.stdout
    logs = [*tmp_path.glob("*.log"), *airflow.home.rglob("*.log")]
    assert airflow.processes["api-server"].log in logs
    last_word = SECRET.rpartition(" ")[2]  # However the spaces are spelled.
    assert [log.name for log in logs if re.search(rf"token=\S*{last_word}|{SECRET}", log.read_text())] == []

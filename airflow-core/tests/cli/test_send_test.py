import json
import os
import re
import subprocess
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest
from airflow._shared.timezones import timezone
from airflow.cli.cli_parser import get_parser

from airflow_webhooks.core.cli import send_test as command
from airflow_webhooks.core.cli.arguments import webhook_url
from airflow_webhooks.core.connections.exports import export_of
from airflow_webhooks.core.connections.webhook import read_delivery
from airflow_webhooks.core.diagnostics.findings import MEANING_OF_EARLY
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.sdk import PerKey
from webhooks_devel.dags import SYNCHRONIZED, preview
from webhooks_devel.github import SECRET, pull_request
from webhooks_devel.processes import HOST, reserve_port
from webhooks_devel.senders import make_webhook, read


@pytest.fixture
def received(monkeypatch, conf_vars):
    """What arrives at this Airflow's address, where only the path of the webhook ``github`` is taken."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(Request(self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(202 if self.path == "/airflow/webhooks/github" else 404)
            self.end_headers()
            self.wfile.write(b"the answer")

    connection = {"conn_type": "inbound_webhook", "password": SECRET}
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))
    monkeypatch.setenv("NO_PROXY", HOST)
    with HTTPServer((HOST, 0), Handler) as server:
        conf_vars({("api", "base_url"): f"http://{HOST}:{server.server_port}/airflow/"})
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield requests
        server.shutdown()


def send_test(*arguments):
    args = get_parser().parse_args(["webhooks", "send-test", *arguments])
    args.func(args)


def test_a_file_is_sent_unchanged_and_signed(received, tmp_path, capsys):
    (file := tmp_path / "ping.json").write_bytes(body := '\ufeff{ "zen": "é" }\r\n'.encode())
    send_test(
        "github", "--event", "ping", "--data", f"@{file}", "--delivery-id", "d1", "--header", "X-A: b: c"
    )
    [request] = received
    make_webhook("github").verify(request)
    assert request.body == body
    assert [request.header(name) for name in ("X-GitHub-Event", "X-GitHub-Delivery", "X-A")] == [
        "ping",
        "d1",
        "b: c",
    ]
    assert capsys.readouterr().out.endswith("202 the answer\n")


def test_an_export_is_sent_as_its_sender_sent_it(received):
    sent = read("github", pull_request("opened"), "pull_request", delivery_id="d1")
    export = export_of(make_webhook("github"), sent.description, sent.payload, sent.received_at)
    send_test("github", "--data", export.to_json().decode())
    make_webhook("github").verify(*received)
    again = read_delivery(make_webhook("github"), *received, sent.received_at)
    assert (again.description, again.payload) == (sent.description, sent.payload)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gitlab", "--data", "{}"], "airflow webhooks add gitlab"),
        (["github", "--data", "{}"], "Give it with --event"),
        (["github", "--data", "@missing.json"], "Cannot read missing.json: No such file"),
        (["github", "--data", "{}", "--header", "X-A=b"], "not of the form 'Name: value'"),
        (["github", "--data", "{}", "--event", "a\nb"], "holds a line break"),
        (["github", "--data", "{}", "--event", "ping", "--url", "http://[oops"], "is no URL"),
    ],
)
def test_a_mistake_ends_the_command_with_its_cause(received, database, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        send_test(*arguments)


@pytest.fixture
def clock(received, stage, scheduler, monkeypatch):
    """Records what is sent, and has the scheduler take a step whenever the command sleeps."""

    def post(url, *, content, headers, timeout):
        request = Request({name.decode(): value.decode() for name, value in headers}, content)
        process_delivery(read_delivery(make_webhook("github"), request, timezone.utcnow()))
        return httpx.Response(202)

    def sleep(seconds):
        clock.now += seconds
        if clock.scheduler_acts:
            scheduler.step()

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=sleep, scheduler_acts=True)
    monkeypatch.setattr(command, "time", clock)
    monkeypatch.setattr(command, "_LOOK_SECONDS", 5)
    monkeypatch.setattr(httpx, "post", post)
    return clock


@pytest.mark.parametrize("scheduler_acts", [True, False])
def test_it_waits_a_moment_for_the_scheduler_and_links_to_the_run(scheduler_acts, clock, sync_dags, capsys):
    clock.scheduler_acts = scheduler_acts
    sync_dags(preview())
    for action, did in {"labeled": "yes preview / asset_triggered", "closed": "It cancelled the run"}.items():
        body = json.dumps(pull_request(action, 7, label="preview"))
        send_test("github", "--event", "pull_request", "--data", body)
        out = capsys.readouterr().out
        assert (did in out, "/airflow/dags/preview/runs/asset_triggered__web-7%3A" in out) == (
            scheduler_acts,
        ) * 2
    assert clock.now == 2 * (5 if scheduler_acts else command.PATIENCE_SECONDS)


def send_pull_request(action):
    send_test("github", "--event", "pull_request", "--data", json.dumps(pull_request(action, 7)))


@pytest.mark.parametrize(
    ("scheduler_acts", "answer", "did"),
    [
        (True, "yes", "It cancelled the run. The Dag's overlap is 'replace'"),
        (False, "waiting", "It is about to cancel the run, as overlap is 'replace'."),
    ],
)
def test_it_names_the_run_that_is_replaced(
    scheduler_acts, answer, did, clock, sync_dags, stage, scheduler, capsys
):
    sync_dags(preview(schedule=SYNCHRONIZED, webhook_runs=PerKey(overlap="replace")))
    stage.send(pull_request("synchronize", 7, updated_at=timezone.utcnow() - timedelta(minutes=1)))
    scheduler.step()
    [run] = stage.runs()
    clock.scheduler_acts = scheduler_acts
    send_pull_request("synchronize")
    assert f"Cancels\n  {answer} preview / {run.run_id}\n      {did}" in capsys.readouterr().out


def test_a_delivery_that_waits_for_its_run_is_no_refusal(clock, sync_dags, capsys):
    sync_dags(preview(schedule=SYNCHRONIZED, webhook_runs=PerKey(debounce=timedelta(hours=1))))
    send_pull_request("synchronize")
    out = capsys.readouterr().out
    assert "Starts\n  waiting preview\n      It is waiting for a run." in out
    assert "early" not in out


def test_the_outcome_early_is_explained(clock, webhooks, capsys):
    send_pull_request("edited")
    out = capsys.readouterr().out
    assert f'The outcome "early" is no error. {MEANING_OF_EARLY}' in out
    [record] = re.findall(r"record:\d+", out)
    assert f"Outcome     early\n              {MEANING_OF_EARLY}" in webhooks("explain", record).out


def test_a_refusal_and_a_server_that_is_down_are_failures(received):
    ping = ("github", "--data", "{}", "--event", "ping", "--url")
    with pytest.raises(SystemExit, match="did not take the delivery"):
        send_test(*ping, webhook_url("github").replace("/airflow/", "/"))
    with pytest.raises(SystemExit, match="Nothing answered"):
        send_test(*ping, f"{HOST}:{reserve_port()}")


@pytest.mark.parametrize(
    ("address", "url"),
    [
        (None, "http://localhost:8080/webhooks/github"),
        ("localhost:9000", "http://localhost:9000/webhooks/github"),
        ("https://example.com/airflow/", "https://example.com/airflow/webhooks/github"),
        ("https://example.com/webhooks/", "https://example.com/webhooks/github"),
        ("https://example.com/webhooks/github/", "https://example.com/webhooks/github/"),
        ("http://webhooks", "http://webhooks/webhooks/github"),
    ],
)
def test_an_address_as_people_type_it(address, url):
    assert webhook_url("github", address) == url


def test_airflow_works_beside_the_package_that_also_defines_the_command(tmp_path):
    name = "airflow-provider-inbound-webhooks"
    (tmp_path / "airflow_inbound_webhooks.py").write_text(
        "def commands():\n from airflow.cli.cli_config import GroupCommand\n"
        " return [GroupCommand('webhooks', '', [])]\n"
        f"def info(): return {{'package-name': '{name}', 'name': '', 'description': '',"
        " 'cli': [__name__ + '.commands']}\n"
    )
    (metadata := tmp_path / f"{name.replace('-', '_')}-0.2.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 0.2.0\n")
    (metadata / "entry_points.txt").write_text(
        "[apache_airflow_provider]\nprovider_info = airflow_inbound_webhooks:info"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "airflow", "version"], env=env, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout[:2]) == (0, "3."), done.stderr
    assert f"pip uninstall {name}" in done.stderr


def test_a_token_in_the_url_is_not_printed(received):
    with pytest.raises(SystemExit) as failure:
        send_test("github", "--event", "ping", "--data", "{}", "--url", webhook_url("x") + "?token=hidden")
    assert "did not take" in str(failure.value)
    assert "hidden" not in str(failure.value)

"""The worker's side of the HTTP request that it holds open, against a server that follows a script."""

import http.server
import json
import queue
import selectors
import threading
import types
import uuid
from unittest import mock

import pytest
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.api.client import BearerAuth, Client
from airflow.sdk.execution_time.supervisor import ActivitySubprocess

from airflow_webhooks.sdk.cancel_on import can_be_cancelled
from airflow_webhooks.sdk.stopping import watch
from airflow_webhooks.shared.cancel_notice import CancelNotice
from webhooks_devel.dags import CLOSED
from webhooks_devel.processes import HOST
from webhooks_devel.waiting import TIMEOUT

NOTICE = {"state": "failed", "message": "Cancelled", "announce": True}


@pytest.fixture
def server():
    """Each request goes to ``requests``, and gets the next of ``answers``."""
    requests, answers = queue.Queue(), queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.put(self)
            if answer := answers.get(timeout=TIMEOUT):
                self.send_response(answer[0])
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer[1]).encode())

    with http.server.HTTPServer((HOST, 0), Handler) as server:
        server.requests, server.answers = requests, answers
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        answers.put(None)
        server.shutdown()


@pytest.fixture
def supervisor(server, monkeypatch):
    monkeypatch.setattr(watch, "_RETRY_SECONDS", 0.001)
    with (
        Client(base_url=f"http://{HOST}:{server.server_port}/execution/", token="first") as client,
        selectors.DefaultSelector() as selector,
    ):
        yield types.SimpleNamespace(id=uuid.uuid4(), client=client, selector=selector)


@pytest.mark.parametrize(
    "answer",
    [None, (200, None), (504, "Timed out"), (200, {"status": "ok"}), (404, {"detail": "Not Found"})],
    ids=["dropped", "time is up", "a proxy's limit", "a proxy's own answer", "an older server"],
)
def test_it_asks_again_with_the_newest_token_until_it_is_told(answer, server, supervisor, monkeypatch):
    monkeypatch.setattr(watch, "HOLD_SECONDS", 0)
    watching = watch.Watch(supervisor)
    first = server.requests.get(timeout=TIMEOUT)
    assert first.path == f"/execution/task-instances/{supervisor.id}/webhook-cancel/wait"
    supervisor.client.auth = BearerAuth("second")
    server.answers.put(answer)
    assert server.requests.get(timeout=TIMEOUT).headers["Authorization"] == "Bearer second"
    assert supervisor.selector.select(0) == []
    server.answers.put((200, NOTICE))
    assert supervisor.selector.select(TIMEOUT)
    assert watching.answer == CancelNotice(**NOTICE)
    watching.close()


def test_closing_hangs_up_and_leaves_nothing(server, supervisor, monkeypatch):
    monkeypatch.setitem(watch._TIMEOUTS, "read", None)
    before = set(threading.enumerate())
    watching = watch.Watch(supervisor)
    held = server.requests.get(timeout=TIMEOUT)
    watching.close()
    assert held.connection.recv(1) == b""
    assert (set(threading.enumerate()) - before, len(supervisor.selector.get_map())) == (set(), 0)


@pytest.mark.parametrize(
    ("cancel_on", "expected"), [(None, {"own", "own_setup"}), (CLOSED, {"own", "own_setup", "plain"})]
)
def test_only_a_task_that_can_be_cancelled_is_watched(cancel_on, expected):
    with DAG("d", cancel_on=cancel_on) as dag:
        BaseOperator(task_id="plain")
        BaseOperator(task_id="own", cancel_on=CLOSED)
        setups = [BaseOperator(task_id="setup"), BaseOperator(task_id="own_setup", cancel_on=CLOSED)]
        BaseOperator(task_id="teardown").as_teardown(setups=setups)
    assert {task.task_id for task in dag.tasks if can_be_cancelled(task)} == expected


@pytest.mark.parametrize(("sockets", "seconds"), [({"open": "logs"}, 5), ({}, 0.05)])
def test_a_supervisor_does_not_sleep_through_an_exit(sockets, seconds):
    supervisor = mock.Mock(_open_sockets=sockets, **{"selector.select.return_value": []})
    ActivitySubprocess._service_subprocess(supervisor, max_wait_time=5)
    supervisor.selector.select.assert_called_once_with(timeout=seconds)

"""Our messages on a real socket, between Airflow's own two ends."""

import socket
import threading
import uuid
from unittest import mock

import msgspec
import pytest
import structlog
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CommsDecoder, GetTaskStateStore, _RequestFrame
from airflow.sdk.execution_time.supervisor import ActivitySubprocess
from pydantic import BaseModel

from airflow_webhooks.sdk import messages
from airflow_webhooks.shared.seams import SeamError
from webhooks_devel.waiting import TIMEOUT


@pytest.fixture
def supervisor(monkeypatch):
    tasks_end, own_end = socket.socketpair()
    tasks_end.settimeout(TIMEOUT)
    log = structlog.get_logger()
    supervisor = ActivitySubprocess(
        id=uuid.uuid4(), pid=0, stdin=own_end, process=mock.Mock(), process_log=log, client=mock.Mock()
    )

    def serve():
        next(handler := supervisor.handle_requests(log))
        with own_end.makefile("rb") as frames:
            while length := int.from_bytes(frames.read(4)):
                handler.send(msgspec.msgpack.decode(frames.read(length), type=_RequestFrame))

    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", CommsDecoder(socket=tasks_end), raising=False)
    thread = threading.Thread(target=serve)
    thread.start()
    with own_end:
        with tasks_end:
            yield supervisor
        thread.join()


def test_a_task_gets_back_the_events_that_it_left(supervisor):
    events = [{"extra": {"payload": [1, None]}}]
    assert messages.send(messages.KeepWebhookEvents(events=events)) is None
    assert messages.send(messages.TakeWebhookEvents()) == events


def test_no_key_of_the_state_store_is_ours(supervisor):
    supervisor.client.task_state_store.get.side_effect = LookupError("It reached the store")
    with pytest.raises(AirflowRuntimeError, match="It reached the store"):
        task_runner.SUPERVISOR_COMMS.send(
            GetTaskStateStore(ti_id=supervisor.id, key="airflow-webhooks:cancel")
        )


@pytest.mark.parametrize("name", ["AskAboutWebhookOfLaterVersion", "GetWebhookWaitEvent"])
def test_a_message_of_another_version_is_answered_with_an_error(supervisor, name):
    class Other(BaseModel):
        type: str = name

    with pytest.raises(AirflowRuntimeError, match=f"does not know the message {name}"):
        messages.send(Other())


def test_nothing_is_sent_to_a_supervisor_that_would_never_answer(supervisor, monkeypatch):
    monkeypatch.setattr(ActivitySubprocess, "decoder", ActivitySubprocess.decoder._airflows)
    with pytest.raises(SeamError, match="Restart it"):
        messages.send(messages.GetWebhookCancel())


def test_the_decoder_can_tell_every_message_by_its_name():
    assert [kind for kind in messages.Message.__subclasses__() if "Webhook" not in kind.__name__] == []

"""Tasks that wait, in the test process, moved on by the requests that their workers would send."""

from __future__ import annotations

import contextvars
import json
import secrets
import uuid
from dataclasses import dataclass
from typing import Any

from airflow._shared.timezones import timezone
from airflow.api_fastapi.execution_api.datamodels import taskinstance as datamodels
from airflow.api_fastapi.execution_api.routes.task_instances import ti_update_state
from airflow.api_fastapi.execution_api.versions import bundle
from airflow.models import TaskInstance
from airflow.models.dagbag import DBDagBag
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_webhooks.core.db.tables import inbound_wait
from airflow_webhooks.core.waits.events import read_event
from airflow_webhooks.core.waits.registering import (
    CallbackRegistration,
    GateRegistration,
    WaitRegistration,
    register_wait,
)
from airflow_webhooks.core.waits.rows import Wait, read_waits
from airflow_webhooks.sdk.waits.gates import make_gate
from airflow_webhooks.shared.waits import CALLBACK_TOKEN_BYTES, RESUME_METHOD, callback_digest
from webhooks_devel.github import REPOSITORY

_PAYLOADS: dict[str, Any] = {
    "awaiting_input": datamodels.TIAwaitingInputStatePayload,
    "success": datamodels.TISuccessStatePayload,
    "up_for_retry": datamodels.TIRetryStatePayload,
}
_dag_bag = DBDagBag()


def wait_request(number: int = 7, **fields: Any) -> WaitRegistration:
    """An hour's wait for a pull request to close, unless ``fields`` say otherwise."""
    defaults: dict[str, Any] = {
        "token": uuid.uuid4(),
        "webhook": "github",
        "events": ["pull_request"],
        "match": {"repository": REPOSITORY, "number": number, "action": "closed"},
        "timeout": 3600,
        "takes_early": True,
    }
    return WaitRegistration(**(defaults | fields))


@dataclass
class Try:
    """One try of a task. Each call has its own transaction, so any thread can make it."""

    id: uuid.UUID
    wait_id: int | None = None
    url: str = ""
    """Of its callback, from the path on."""

    def start(self) -> Try:
        with create_session(scoped=False) as session:
            ti = session.get_one(TaskInstance, self.id)
            ti.state, ti.try_number = "running", max(ti.try_number, 1)
            ti.start_date = ti.last_heartbeat_at = timezone.utcnow()
        return self

    def register(self, number: int = 7, **fields: Any) -> Try:
        self.wait_id = register_wait(self.id, wait_request(number, **fields)).id
        return self

    def register_gate(self, timeout: float = 3600, **arguments: Any) -> Try:
        gate = make_gate(arguments)
        assert gate
        self.wait_id = register_wait(self.id, GateRegistration(uuid.uuid4(), gate.to_json(), timeout)).id
        return self

    def register_callback(self, match: dict[str, Any] | None = None, timeout: float = 3600) -> Try:
        token = secrets.token_urlsafe(CALLBACK_TOKEN_BYTES)
        registration = CallbackRegistration(uuid.uuid4(), callback_digest(token), match, timeout)
        self.wait_id, self.url = register_wait(self.id, registration).id, f"/webhooks/_callback?token={token}"
        return self

    def park(self) -> Try:
        return self.report("awaiting_input", next_method=RESUME_METHOD, next_kwargs={"wait_id": self.wait_id})

    def retry(self) -> Try:
        """Fail, and return the next try, running."""
        with create_session(scoped=False) as session:
            ti = session.get_one(TaskInstance, self.id)
            same = {name: getattr(ti, name) for name in ("dag_id", "run_id", "task_id")}
        self.report("up_for_retry", end_date=timezone.utcnow())
        with create_session(scoped=False) as session:
            query = select(TaskInstance.id).filter_by(state="up_for_retry", **same)
            return Try(session.scalars(query).one()).start()

    def report(self, state: str, **fields: Any) -> Try:
        payload: Any = _PAYLOADS.get(state, datamodels.TITerminalStatePayload)(state=state, **fields)

        def serve() -> None:
            bundle.api_version_var.set(bundle.versions[0].value)
            with create_session(scoped=False) as session:
                ti_update_state(self.id, payload, session, _dag_bag)

        contextvars.copy_context().run(serve)
        return self

    def _read(self, column: Any) -> Any:
        with create_session(scoped=False) as session:
            return session.scalar(select(column).where(TaskInstance.id == self.id))

    @property
    def state(self) -> str | None:
        return self._read(TaskInstance.state)

    @property
    def event(self) -> dict[str, Any]:
        """What the task gets as it resumes."""
        stored = self._read(TaskInstance.next_kwargs)
        with create_session(scoped=False) as session:
            return stored.get("event") or json.loads(read_event(self.id, stored["wait_id"], session=session))

    @property
    def wait(self) -> Wait:
        with create_session(scoped=False) as session:
            return read_waits(inbound_wait.c.id == self.wait_id, session=session)[0]

    @property
    def states(self) -> tuple[str | None, str]:
        """Of the task and of its wait."""
        return self.state, self.wait.state

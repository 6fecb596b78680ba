"""Registering a wait, parking for it and resuming from it. Every operator has these as methods."""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk.exceptions import TaskAwaitingInput

from airflow_webhooks.sdk.waits.errors import WebhookWaitError
from airflow_webhooks.shared.matching import Match, Pattern, validate_match
from airflow_webhooks.shared.naming import check_webhook_name
from airflow_webhooks.shared.predicates import Glob, MatchError, Not, Wanted, encode_value
from airflow_webhooks.shared.seams import require
from airflow_webhooks.shared.waits import FEATURE, RESUME_METHOD, check_timeout

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context


@dataclass(frozen=True)
class WebhookWait:
    """A registered wait. From now on it catches its delivery, whether or not the task has parked."""

    id: int
    deadline: datetime
    subject: str
    """What it waits for, in words."""
    _operator: BaseOperator = field(repr=False)

    def park(
        self, *, method_name: str = "execute_complete", kwargs: dict[str, Any] | None = None
    ) -> NoReturn:
        """End this process. The task resumes in ``method_name(context, event, **kwargs)``."""
        from airflow.sdk.serde import serialize

        _check_method(self._operator, method_name)
        raise TaskAwaitingInput(
            method_name=RESUME_METHOD,
            kwargs={
                "wait_id": self.id,
                "timed_out": f"No {self.subject} came by {self.deadline:%Y-%m-%d %H:%M:%S %Z}.",
                "method_name": method_name,
                # As text, or the API server of 3.3 would have to import the classes in them.
                "arguments": json.dumps(serialize(kwargs or {})),
            },
        )


def register_webhook_wait(
    operator: BaseOperator,
    *,
    webhook: str,
    events: Collection[str] | None = None,
    match: Match | None = None,
    timeout: timedelta | float | None = None,
) -> WebhookWait:
    """Register a wait for the first matching delivery from now on. Start the outside work, then ``park``."""
    return _register(operator, webhook, events, match, timeout, takes_early=False)


def wait_for_webhook(
    operator: BaseOperator,
    *,
    webhook: str,
    events: Collection[str] | None = None,
    match: Match | None = None,
    timeout: timedelta | float | None = None,
    method_name: str = "execute_complete",
    kwargs: dict[str, Any] | None = None,
) -> NoReturn:
    """Park until a matching delivery comes, or take one that has just come. Works like ``defer``."""
    _check_method(operator, method_name)
    wait = _register(operator, webhook, events, match, timeout, takes_early=True)
    wait.park(method_name=method_name, kwargs=kwargs)


def resume(
    operator: BaseOperator, context: Context, *, event: dict[str, Any] | None = None, **parked: Any
) -> Any:
    """``parked`` is what ``park`` stored. An ``event`` comes with it only if Airflow's code added one."""
    from airflow.sdk.serde import deserialize

    if event is None:
        event = _fetch_event(operator, parked)
    if event.get("error_type") == "timeout":
        event = {"error": parked["timed_out"], "error_type": "timeout"}
    elif "webhook" not in event:
        raise WebhookWaitError(event.get("error") or "The task was resumed by something other than its wait.")
    else:
        operator.log.info(
            "Wait %s got delivery %s", parked["wait_id"], event["delivery_id"] or "without an id"
        )
    kwargs: Any = deserialize(json.loads(parked["arguments"]))
    return getattr(operator, parked["method_name"])(context, event=event, **kwargs)


def _fetch_event(operator: BaseOperator, parked: dict[str, Any]) -> dict[str, Any]:
    from airflow.sdk.execution_time import task_runner

    from airflow_webhooks.sdk.waits.messages import GetWebhookWaitEvent

    comms: Any = task_runner.SUPERVISOR_COMMS
    answer = comms.send(GetWebhookWaitEvent(wait_id=parked["wait_id"])).value
    if "refusal" in answer:
        raise WebhookWaitError(f"The wait's event could not be fetched: {answer['refusal']}")
    if "outage" in answer:
        # Failing would use the delivery up. A task that parks for a wait that is over resumes at once.
        operator.log.warning("The wait's event could not be fetched. Parking again: %s", answer["outage"])
        raise TaskAwaitingInput(method_name=RESUME_METHOD, kwargs=parked)
    return answer["event"]


def _check_method(operator: BaseOperator, method_name: str) -> None:
    if not callable(getattr(operator, method_name, None)):
        raise WebhookWaitError(
            f"{type(operator).__name__} has no method {method_name!r} to resume in. "
            f"Define {method_name}(self, context, event), or pass another method_name."
        )


def _register(
    operator: BaseOperator, webhook: str, events: object, match: object, timeout: object, *, takes_early: bool
) -> WebhookWait:
    from airflow.sdk.execution_time import task_runner

    from airflow_webhooks.sdk.waits.messages import RegisterWebhookWait

    require(FEATURE)
    try:
        pattern = validate_match(events, match)
        request = RegisterWebhookWait(
            token=str(uuid.uuid4()),
            webhook=check_webhook_name(webhook),
            events=pattern.to_json()["events"],
            match={name: list(map(encode_value, _spellings(name, values))) for name, values in pattern.match},
            timeout=check_timeout(timeout),
            takes_early=takes_early,
        )
    except ValueError as error:
        raise WebhookWaitError(f"The wait was refused: {error}") from None
    comms: Any = task_runner.SUPERVISOR_COMMS
    answer = comms.send(request).value
    if "refusal" in answer:
        raise WebhookWaitError(f"The wait was refused: {answer['refusal']}")
    deadline = datetime.fromisoformat(answer["deadline"])
    wait = WebhookWait(answer["id"], deadline, _describe(webhook, pattern), operator)
    operator.log.info("Wait %s is for a %s, until %s", wait.id, wait.subject, deadline)
    return wait


def _spellings(name: str, values: tuple[Wanted, ...]) -> list[Wanted]:
    """Allow for what templates make of values, and refuse what is sure to be a slip."""
    texts = [value for value in values if isinstance(value, str)]
    for value in (*texts, *(glob.pattern for glob in values if isinstance(glob, Glob))):
        if not value:
            raise MatchError(f"match[{name!r}] is empty, so nothing could match. Check where it comes from.")
        if "{{" in value and "}}" in value:
            raise MatchError(
                f"match[{name!r}] holds the template {value!r}, which nothing has rendered. "
                "Pass it through one of the operator's template_fields, or as an argument of the task."
            )
    # A template spells a boolean as Python does, and a delivery as JSON does.
    as_json = [text.lower() for text in texts if text in ("True", "False")]
    return [*(Not(_spellings(name, v.values)) if isinstance(v, Not) else v for v in values), *as_json]


def _describe(webhook: str, pattern: Pattern) -> str:
    tested = [*([("event", pattern.events)] if pattern.events else []), *pattern.match]
    terms = ", ".join(f"{name} {' or '.join(map(repr, values))}" for name, values in tested)
    return f"delivery to {webhook!r}" + (terms and f" with {terms}")

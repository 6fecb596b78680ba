"""Registering a wait, parking for it and resuming from it. Every operator has these as methods."""

from __future__ import annotations

import contextlib
import inspect
import json
import secrets
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

from airflow.sdk.exceptions import AirflowSkipException, TaskAwaitingInput

from airflow_webhooks.sdk.stopping.on_cancel import call_on_cancel, uninterrupted, with_context
from airflow_webhooks.sdk.waits.errors import WebhookWaitError, WebhookWaitFailedError
from airflow_webhooks.sdk.waits.gates import GateArguments, make_gate
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.matching import Match, Pattern, validate_match
from airflow_webhooks.shared.naming import check_webhook_name
from airflow_webhooks.shared.predicates import Glob, MatchError, Not, Wanted, encode_value
from airflow_webhooks.shared.seams import require
from airflow_webhooks.shared.waits import (
    CALLBACK_TOKEN_BYTES,
    FEATURE,
    MASKED_TOKEN,
    NOT_RUNNING,
    RESUME_METHOD,
    callback_digest,
    check_callback_match,
    check_timeout,
)

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

    from airflow_webhooks.sdk.messages import Message


@dataclass(frozen=True)
class WebhookWait:
    """A registered wait. From now on it catches its delivery, whether or not the task has parked."""

    id: int
    deadline: datetime
    subject: str
    """What it waits for, in words."""
    _operator: BaseOperator = field(repr=False)

    def park(
        self,
        *,
        method_name: str = "execute_complete",
        kwargs: dict[str, Any] | None = None,
        on_cancel: str | None = None,
    ) -> NoReturn:
        """
        End this process. The task resumes in ``method_name(context, event, **kwargs)``.

        :param on_cancel: A method that gets ``kwargs`` once if the task is cancelled before it resumes.
        """
        _check_methods(self._operator, method_name, kwargs, on_cancel)
        arguments = self._to_store(kwargs or {})
        if on_cancel:
            with uninterrupted():
                self._hand_over(on_cancel, arguments)
        raise TaskAwaitingInput(
            method_name=RESUME_METHOD,
            kwargs={
                "wait_id": self.id,
                "timed_out": f"No {self.subject} came by {self.deadline:%Y-%m-%d %H:%M:%S %Z}.",
                "method_name": method_name,
                "arguments": arguments,
            },
        )

    def _to_store(self, kwargs: dict[str, Any]) -> str:
        from airflow.sdk.serde import serialize

        # As text, or the API server of 3.3 would have to import the classes in them.
        return json.dumps(serialize(kwargs))

    def _hand_over(self, on_cancel: str, arguments: str) -> None:
        from airflow.sdk import get_current_context

        from airflow_webhooks.sdk.messages import SetWebhookWaitOnCancel, send

        answer = send(SetWebhookWaitOnCancel(wait_id=self.id, method_name=on_cancel, arguments=arguments))
        if answer.get("is_kept"):
            return
        # Nobody else will stop the outside job.
        call_on_cancel(self._operator, get_current_context(), on_cancel, arguments)
        if answer.get("refusal", NOT_RUNNING) != NOT_RUNNING:
            raise WebhookWaitError(f"on_cancel was refused: {answer['refusal']}")


@dataclass(frozen=True)
class WebhookCallback(WebhookWait):
    """A wait with a URL of its own."""

    _address: str = field(repr=False)
    _token: str = field(repr=False)

    @property
    def url(self) -> str:
        """The URL for the outside job to call. Anyone who has the URL can resume the task, once."""
        # The token goes in the query, because a proxy that is set up for the endpoint does not log queries.
        return f"{self._address}?token={self._token}"

    def _to_store(self, kwargs: dict[str, Any]) -> str:
        # Mask the token. ``kwargs`` often hold a service's description of its job, which repeats the URL.
        return super()._to_store(kwargs).replace(self._token, MASKED_TOKEN)


def register_webhook_callback(
    operator: BaseOperator, *, match: Match | None = None, timeout: timedelta | float | None = None
) -> WebhookCallback:
    """
    Register a wait with a URL of its own. Give the result's ``url`` to the outside job, then call ``park``.

    :param match: Paths into the call's body, each with what it must hold, such as ``{"$.status": "done"}``. A
        call that does not match leaves the task waiting.
    """
    from airflow.sdk.log import mask_secret

    from airflow_webhooks.sdk.messages import RegisterWebhookCallback

    token = secrets.token_urlsafe(CALLBACK_TOKEN_BYTES)
    mask_secret(token)
    with _refusing():
        pattern = check_callback_match(validate_match(None, match))
        message = RegisterWebhookCallback(
            callback_digest=callback_digest(token),
            match=_match_to_send(pattern),
            **_in_every_registration(timeout),
        )
    subject = f"call to its callback URL{_terms(pattern)}"
    answer = _send_registration(operator, message, subject)
    return WebhookCallback(answer["id"], answer["deadline"], subject, operator, answer["address"], token)


def register_webhook_wait(
    operator: BaseOperator,
    *,
    webhook: str | None = None,
    events: Collection[str] | None = None,
    match: Match | None = None,
    timeout: timedelta | float | None = None,
    **gate: Unpack[GateArguments],
) -> WebhookWait:
    """
    Register a gate, or a wait for the first matching delivery from now on, without parking yet.

    Then start the outside work, and call ``park`` on the result. A delivery that comes in between is kept.
    """
    return _register(operator, webhook, events, match, timeout, gate, takes_early=False)


def wait_for_webhook(
    operator: BaseOperator,
    *,
    webhook: str | None = None,
    events: Collection[str] | None = None,
    match: Match | None = None,
    timeout: timedelta | float | None = None,
    method_name: str = "execute_complete",
    kwargs: dict[str, Any] | None = None,
    on_cancel: str | None = None,
    **gate: Unpack[GateArguments],
) -> NoReturn:
    """Park until a matching delivery comes, or take one that has just come. Works like ``defer``."""
    _check_methods(operator, method_name, kwargs, on_cancel)
    wait = _register(operator, webhook, events, match, timeout, gate, takes_early=True)
    wait.park(method_name=method_name, kwargs=kwargs, on_cancel=on_cancel)


def resume(
    operator: BaseOperator, context: Context, *, event: dict[str, Any] | None = None, **parked: Any
) -> Any:
    """``parked`` is what ``park`` stored. An ``event`` comes with it only if Airflow's code added one."""
    from airflow.sdk.serde import deserialize

    if event is None:
        event = _fetch_event(operator, parked)
    if "progress" in event:
        message = f"{parked['timed_out']} {event['progress']}"
        event = {"error": message, "error_type": "timeout", "has": event["has"], "lacks": event["lacks"]}
    elif event.get("error_type") == "timeout":
        event = {"error": parked["timed_out"], "error_type": "timeout"}
    elif "webhook" not in event:
        raise WebhookWaitError(event.get("error") or "The task was resumed by something other than its wait.")
    else:
        operator.log.info(
            "Wait %s got delivery %s", parked["wait_id"], event["delivery_id"] or "without an id"
        )
        _end_unless_open(event)
    kwargs: Any = deserialize(json.loads(parked["arguments"]))
    return getattr(operator, parked["method_name"])(context, event=event, **kwargs)


def _end_unless_open(event: dict[str, Any]) -> None:
    """
    Fail or skip the task if ``fail_on`` or ``skip_on`` ended its gate.

    This happens before the operator's method is called, so that no method can mistake the event for success.
    """
    role, values = event.pop("ended_by", Role.UNTIL), event.pop("values", ())
    if role == Role.UNTIL:
        return
    delivery = f"The {event['event']!r} delivery {event['delivery_id'] or 'without an id'}"
    message = f"{delivery} met {role}{' for ' * bool(values)}{', '.join(map(repr, values[:20]))}."
    if role == Role.SKIP_ON:
        raise AirflowSkipException(message)
    error = WebhookWaitFailedError(message)
    error.event = event
    raise error


def _fetch_event(operator: BaseOperator, parked: dict[str, Any]) -> dict[str, Any]:
    from airflow_webhooks.sdk.messages import GetWebhookWaitEvent, send

    answer = send(GetWebhookWaitEvent(wait_id=parked["wait_id"]))
    if "refusal" in answer:
        raise WebhookWaitError(f"The wait's event could not be fetched: {answer['refusal']}")
    if "outage" in answer:
        # Failing would waste the delivery. Park again instead: the wait is over, so the task resumes at once.
        operator.log.warning("The wait's event could not be fetched. Parking again: %s", answer["outage"])
        raise TaskAwaitingInput(method_name=RESUME_METHOD, kwargs=parked)
    return answer["event"]


def _check_methods(
    operator: BaseOperator, method_name: str, kwargs: dict[str, Any] | None, on_cancel: str | None
) -> None:
    if on_cancel is not None:
        _check_on_cancel(operator, on_cancel, kwargs or {})
    if not callable(getattr(operator, method_name, None)):
        raise WebhookWaitError(
            f"{type(operator).__name__} has no method {method_name!r} to resume in. "
            f"Define {method_name}(self, context, event), or pass another method_name."
        )


def _check_on_cancel(operator: BaseOperator, name: object, kwargs: dict[str, Any]) -> None:
    """A mistake would otherwise show only after a cancel, in another process's log."""
    method = getattr(operator, name, None) if isinstance(name, str) else None
    if not callable(method):
        raise WebhookWaitError(
            f"on_cancel must be the name of a method of {type(operator).__name__}, not {name!r}."
        )
    try:
        inspect.signature(method).bind(**with_context(method, None, kwargs))
    except TypeError as error:
        raise WebhookWaitError(
            f"The on_cancel method {name!r} cannot take the wait's kwargs: {error}."
        ) from None


def _register(
    operator: BaseOperator,
    webhook: str | None,
    events: object,
    match: object,
    timeout: object,
    gate_arguments: GateArguments,
    *,
    takes_early: bool,
) -> WebhookWait:
    from airflow_webhooks.sdk.messages import RegisterWebhookGate, RegisterWebhookWait

    message: RegisterWebhookGate | RegisterWebhookWait
    with _refusing():
        alike = _in_every_registration(timeout)
        # If a template gave None and we let it pass, the gate would silently be about the run's key.
        if gate_arguments.get("about", "") is None:
            raise MatchError("about came out as None. Give it a key, or leave it out.")
        if gate := make_gate(gate_arguments, webhook=webhook, events=events, match=match):
            _refuse_slips(gate)
            message, subject = RegisterWebhookGate(gate=gate.to_json(), **alike), _describe_gate(gate)
        else:
            pattern = validate_match(events, match)
            message = RegisterWebhookWait(
                webhook=check_webhook_name(webhook),
                events=pattern.to_json()["events"],
                match=_match_to_send(pattern),
                takes_early=takes_early,
                **alike,
            )
            subject = _describe(message.webhook, pattern)
    answer = _send_registration(operator, message, subject)
    return WebhookWait(answer["id"], answer["deadline"], subject, operator)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    require(FEATURE)
    try:
        yield
    except ValueError as error:
        raise WebhookWaitError(f"The wait was refused: {error}") from None


def _in_every_registration(timeout: object) -> dict[str, Any]:
    return {"token": str(uuid.uuid4()), "timeout": check_timeout(timeout)}


def _match_to_send(pattern: Pattern) -> dict[str, list[Any]]:
    return {name: list(map(encode_value, _spellings(name, values))) for name, values in pattern.match}


def _send_registration(operator: BaseOperator, message: Message, subject: str) -> dict[str, Any]:
    from airflow_webhooks.sdk.messages import send

    answer = send(message)
    if "refusal" in answer:
        kind = WebhookWaitFailedError if answer.get("is_final") else WebhookWaitError
        raise kind(f"The wait was refused: {answer['refusal']}")
    deadline = datetime.fromisoformat(answer["deadline"])
    operator.log.info("Wait %s is for a %s, until %s", answer["id"], subject, deadline)
    return answer | {"deadline": deadline}


def _refuse_slips(gate: Gate) -> None:
    texts = [
        (role, text) for role, c in gate.conditions for v in c.pattern.plain_values.values() for text in v
    ]
    for where, text in [*texts, *(("for_each", v) for v in (gate.for_each.values if gate.for_each else ()))]:
        if "{{" in text and "}}" in text:
            raise MatchError(
                f"{where} holds the template {text!r}, which nothing has rendered. A gate is about its run's "
                "key, or about=. To work a condition out, return it from a @task.webhook_wait function."
            )
    for text in gate.about or ():
        _refuse_unrendered("about", text)
        if text == "None":
            raise MatchError("about was rendered as the text 'None'. Give the template a value.")


def _refuse_unrendered(where: str, text: str) -> None:
    if "{{" in text and "}}" in text:
        raise MatchError(
            f"{where} holds the template {text!r}, which nothing has rendered. "
            "Pass it through one of the operator's template_fields, or as an argument of the task."
        )


def _describe_gate(gate: Gate) -> str:
    ways = ", or ".join(_describe(condition.webhook, condition.pattern) for condition in gate.of(Role.UNTIL))
    key = ", ".join(map(repr, gate.about)) if gate.about else "the run's key"
    return f"{'further ' * bool(gate.for_each)}{ways} about {key}"


def _spellings(name: str, values: tuple[Wanted, ...]) -> list[Wanted]:
    """Add ``"true"`` for a rendered ``"True"``, and refuse empty values and unrendered templates."""
    texts = [value for value in values if isinstance(value, str)]
    for value in (*texts, *(glob.pattern for glob in values if isinstance(glob, Glob))):
        if not value:
            raise MatchError(f"match[{name!r}] is empty, so nothing could match. Check where it comes from.")
        _refuse_unrendered(f"match[{name!r}]", value)
    # A template spells a boolean as Python does, and a delivery as JSON does.
    as_json = [text.lower() for text in texts if text in ("True", "False")]
    return [*(Not(_spellings(name, v.values)) if isinstance(v, Not) else v for v in values), *as_json]


def _describe(webhook: str, pattern: Pattern) -> str:
    return f"delivery to {webhook!r}{_terms(pattern)}"


def _terms(pattern: Pattern) -> str:
    tested = [*([("event", pattern.events)] if pattern.events else []), *pattern.match]
    terms = ", ".join(f"{name} {' or '.join(map(repr, values))}" for name, values in tested)
    return terms and f" with {terms}"

"""``WaitForWebhookOperator``, and the base class that it shares with ``@task.webhook_callback``."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import BaseOperator
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.exceptions import AirflowSkipException

from airflow_webhooks.sdk.waits.errors import WebhookWaitError, WebhookWaitTimeoutError
from airflow_webhooks.sdk.waits.gates import ARGUMENTS, About, Conditions, ForEach, make_gate
from airflow_webhooks.sdk.waits.registering import wait_for_webhook
from airflow_webhooks.shared import waits
from airflow_webhooks.shared.gates import RENDERED_LATER, SERIALIZED_KEY
from airflow_webhooks.shared.matching import Match, validate_match
from airflow_webhooks.shared.naming import check_webhook_name
from airflow_webhooks.shared.predicates import Glob, Not, Present, Range
from airflow_webhooks.shared.seams import require
from airflow_webhooks.shared.waits import FEATURE, check_callback_match, check_timeout

if TYPE_CHECKING:
    from airflow.sdk import Context

_NONE_OR_LIST = re.compile(r"None|\[('.*'|[\d, ]*)\]")


class WaitingOperator(BaseOperator):
    """What the tasks that wait have in common: a templated ``match``, and a deadline."""

    is_callback = False
    ui_color = "#e6f1f2"

    def __init__(
        self,
        *,
        match: Match | str | None = None,
        timeout: timedelta | float | None = None,
        soft_fail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(FEATURE)
        pattern = validate_match(None, _with_stand_ins(match))
        if self.is_callback:
            check_callback_match(pattern)
        check_timeout(timeout)
        self.match: Any = match
        self.timeout = timeout
        self.soft_fail = soft_fail
        self._has_match = match is not None
        given = match.items() if isinstance(match, Mapping) else ()
        self._templated = [name for name, value in given if _is_template(value)]

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        render = super().render_template
        if isinstance(content, Glob):
            return Glob(str(render(content.pattern, context, *args, **kwargs)))
        if isinstance(content, Not):
            rendered = [self.render_template(value, context, *args, **kwargs) for value in content.values]
            values = [item for value in rendered for item in (value if isinstance(value, list) else [value])]
            for value in set(values).difference(content.values):
                _refuse_misrendered("A Not", value)
            return Not(values)
        return render(content, context, *args, **kwargs)

    def _check_rendered_match(self) -> None:
        if self._has_match and self.match is None:
            raise WebhookWaitError("The wait was refused: match came out as None, which any delivery meets.")
        for name in self._templated:
            _refuse_misrendered(f"match[{name!r}]", self.match[name])

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if "error" in event:
            raise (AirflowSkipException if self.soft_fail else WebhookWaitTimeoutError)(event["error"])
        return event


class WaitForWebhookOperator(WaitingOperator):
    """
    Wait for a delivery without holding a worker, a pool slot or a trigger, and return it. Experimental.

    Give either ``until`` or ``webhook``. With ``until`` the task is a gate: it counts only deliveries about
    the run's key, such as the run's own pull request. With ``webhook`` it takes the first delivery that fits
    ``events`` and ``match``.

    :param until: A ``WebhookMatch`` or a list of them. A delivery that meets any of them opens the gate.
    :param fail_on: Conditions that fail the task instead, with no retry.
    :param skip_on: Conditions that skip the task instead.
    :param for_each: Wait for several deliveries. ``{"workflow": ["lint", "test"]}`` needs a delivery for each
        workflow, and ``{"sender": 2}`` needs two different senders. Templated.
    :param lookback: Also count the run's own delivery, and the deliveries from this long before it.
    :param keep_approvals: Count approvals of any commit, and not only approvals of the run's commit.
    :param about: The key that the gate is about, in place of the run's key. Templated.
    :param webhook: The webhook's name, as in its URL.
    :param events: The events to take, or None for any.
    :param match: What the delivery must have, as in ``WebhookMatch``. Templated.
    :param timeout: A ``timedelta`` or seconds, up to 365 days. Default: ``[webhooks] default_wait_timeout``.
    :param soft_fail: Skip at the deadline, rather than raise ``WebhookWaitTimeoutError``.
    """

    template_fields: Sequence[str] = ("match", "for_each", "about")
    template_fields_renderers = {"match": "json", "for_each": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        until: Conditions | None = None,
        fail_on: Conditions | None = None,
        skip_on: Conditions | None = None,
        for_each: ForEach | Any | None = None,
        lookback: timedelta | float | None = None,
        keep_approvals: bool | None = None,
        about: About | Any | None = None,
        webhook: str | None = None,
        events: Collection[str] | None = None,
        match: Match | str | None = None,
        timeout: timedelta | float | None = None,
        soft_fail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(match=match, timeout=timeout, soft_fail=soft_fail, **kwargs)
        validate_match(events, None)
        self.until, self.fail_on, self.skip_on, self.lookback = until, fail_on, skip_on, lookback
        self.keep_approvals = keep_approvals
        self.for_each: Any = for_each
        self.about: Any = about
        self._given = [name for name, value in self._gate_arguments().items() if value is not None]
        # ``default_args`` may name a webhook for the Dag's other waits.
        self.webhook = None if webhook is None or until is not None else check_webhook_name(webhook)
        self._check_gate(webhook=self.webhook, events=events, match=match)
        self.events = events

    def _gate_arguments(self) -> Any:
        return {name: getattr(self, name) for name in ARGUMENTS}

    def _check_gate(self, **others: object) -> None:
        make_gate(_as_parsed(self._gate_arguments()), **others)

    def execute(self, context: Context) -> Any:
        self._wait(self.match)

    def _wait(self, match: Match | None) -> NoReturn:
        self._check_rendered_match()
        for name in ("for_each", "about"):
            if name in self._given and getattr(self, name) is None:
                raise WebhookWaitError(f"The wait was refused: {name} came out as None.")
        for wanted in self.for_each.values() if isinstance(self.for_each, Mapping) else ():
            for value in wanted if isinstance(wanted, list | tuple) else [wanted]:
                _refuse_misrendered("for_each", value)
        _refuse_misrendered("about", self.about)
        gate: Any = {name: value for name, value in self._gate_arguments().items() if value is not None}
        plain: Any = {"webhook": self.webhook, "events": self.events, "match": match}
        wait_for_webhook(self, timeout=self.timeout, **plain, **gate)


def add_to_serialized(dag: Any, serialized: dict[str, Any]) -> None:
    """
    Serialize the Dag's waits and gates.

    The Dag processor can then warn of mistakes in a gate, and have deliveries kept for the gate before any
    task runs.
    """
    for task_id, task in sorted(dag.task_dict.items()):
        if given := _declared_arguments(task):
            serialized.setdefault(waits.SERIALIZED_KEY, []).append({"task_id": task_id, **_to_show(given)})
        if given and given["until"] is not None:
            gate = make_gate(_as_parsed({name: given[name] for name in ARGUMENTS}))
            entry = {"task_id": task_id, "gate": gate and gate.to_json()}
            serialized.setdefault(SERIALIZED_KEY, []).append(entry)


def _declared_arguments(task: Any) -> dict[str, Any] | None:
    """
    Return the arguments of a task's wait that are known at parse time. A mapped task may get more later.
    """
    is_mapped = not isinstance(task, BaseOperator)
    kind = getattr(task, "operator_class", None) if is_mapped else type(task)
    if not isinstance(kind, type) or not issubclass(kind, WaitingOperator):
        return None
    given = task.partial_kwargs if is_mapped else vars(task)
    names = (*ARGUMENTS, "webhook", "events", "match", "timeout", "python_callable")
    arguments = {name: given.get(name) for name in names} | {"is_callback": kind.is_callback}
    return arguments | {"about": RENDERED_LATER} if is_mapped and _expands("about", task) else arguments


def _expands(name: str, task: Any) -> bool:
    expanded = getattr(task.expand_input, "value", None)
    return isinstance(expanded, Mapping) and name in expanded


def _to_show(given: dict[str, Any]) -> dict[str, Any]:
    """A mapped task's arguments have not been checked yet, so they can be anything."""

    def text(value: object, joint: str) -> str:
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        if isinstance(value, list | tuple):
            return joint.join(text(item, joint) for item in value)
        return str(value) if isinstance(value, str | int | float | Glob | Not | Present | Range) else "…"

    def by_name(value: object, joint: str) -> dict[str, str]:
        named = value if isinstance(value, Mapping) else {} if value is None else {"": value}
        return {str(name): text(wanted, joint) for name, wanted in named.items()}

    timeout = (
        given["timeout"].total_seconds() if isinstance(given["timeout"], timedelta) else given["timeout"]
    )
    return {
        "webhook": given["webhook"] if isinstance(given["webhook"], str) and not given["until"] else None,
        "events": text(given["events"], " or ") if given["events"] is not None else None,
        "match": by_name(given["match"], " or "),
        "for_each": by_name(given["for_each"], ", "),
        "timeout": timeout if isinstance(timeout, int | float) and abs(timeout) < 10**9 else None,
        "is_decorated": given["python_callable"] is not None,
        # These two are left out where they do not apply, so that Dags without them keep their Dag versions.
        **({"about": text(given["about"], ", ")} if given["about"] is not None else {}),
        **({"is_callback": True} if given["is_callback"] else {}),
    }


def _as_parsed(given: dict[str, Any]) -> dict[str, Any]:
    """Stand in for ``about``, and the parts of ``for_each``, that have a value only when the task runs."""
    for_each: Any = _with_stand_ins(given["for_each"])
    if isinstance(for_each, Mapping):
        is_later = [isinstance(v, ResolveMixin) or _is_template(v) for v in given["for_each"].values()]
        for_each = dict.fromkeys(for_each, 1) if any(is_later) else for_each
    about = given["about"]
    parts = about if isinstance(about, list | tuple) else [about]
    is_rendered_later = any(isinstance(part, ResolveMixin) or _is_template(part) for part in parts)
    return given | {"for_each": for_each, "about": RENDERED_LATER if is_rendered_later else about}


def _refuse_misrendered(where: str, value: object) -> None:
    if isinstance(value, str) and _NONE_OR_LIST.fullmatch(value):
        raise WebhookWaitError(
            f"The wait was refused: {where} was rendered as the text {value!r}. Give the template a value. "
            "For a list, set render_template_as_native_obj=True on the Dag."
        )


def _is_template(value: object) -> bool:
    return isinstance(value, str) and "{{" in value


def _with_stand_ins(given: object) -> object:
    """Replace what has a value only when the task runs, so that the rest can be checked now."""
    if isinstance(given, ResolveMixin) or _is_template(given):
        return None
    if not isinstance(given, Mapping):
        return given

    def stand_in(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(stand_in, value))
        return "later" if isinstance(value, ResolveMixin) else value

    return {name: stand_in(value) for name, value in given.items()}

"""The task that does nothing but wait for a delivery."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import BaseOperator
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.exceptions import AirflowSkipException

from airflow_webhooks.sdk.waits.errors import WebhookWaitError, WebhookWaitTimeoutError
from airflow_webhooks.sdk.waits.registering import wait_for_webhook
from airflow_webhooks.shared.matching import Match, validate_match
from airflow_webhooks.shared.naming import check_webhook_name
from airflow_webhooks.shared.predicates import Glob, Not
from airflow_webhooks.shared.seams import require
from airflow_webhooks.shared.waits import FEATURE, check_timeout

if TYPE_CHECKING:
    from airflow.sdk import Context

_NONE_OR_LIST = re.compile(r"None|\[('.*'|[\d, ]*)\]")


class WaitForWebhookOperator(BaseOperator):
    """
    Wait for a delivery without holding a worker, a pool slot or a trigger, and return it. Experimental.

    :param webhook: A name listed in ``[webhooks] names``.
    :param events: The events to take, or None for any.
    :param match: What the delivery must have, as in ``WebhookMatch``. Templated.
    :param timeout: A ``timedelta`` or seconds, up to 365 days. Default: ``[webhooks] default_wait_timeout``.
    :param soft_fail: Skip at the deadline, rather than raise ``WebhookWaitTimeoutError``.
    """

    template_fields: Sequence[str] = ("match",)
    template_fields_renderers = {"match": "json"}  # noqa: RUF012
    ui_color = "#e6f1f2"

    def __init__(
        self,
        *,
        webhook: str,
        events: Collection[str] | None = None,
        match: Match | str | None = None,
        timeout: timedelta | float | None = None,
        soft_fail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(FEATURE)
        validate_match(events, _with_stand_ins(match))
        check_timeout(timeout)
        self.webhook = check_webhook_name(webhook)
        self.events = events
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

    def execute(self, context: Context) -> Any:
        self._wait(self.match)

    def _wait(self, match: Match | None) -> NoReturn:
        if self._has_match and self.match is None:
            raise WebhookWaitError("The wait was refused: match came out as None, which any delivery meets.")
        for name in self._templated:
            _refuse_misrendered(f"match[{name!r}]", self.match[name])
        wait_for_webhook(self, webhook=self.webhook, events=self.events, match=match, timeout=self.timeout)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if "error" in event:
            raise (AirflowSkipException if self.soft_fail else WebhookWaitTimeoutError)(event["error"])
        return event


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

"""
``webhook_delivery`` in templates, and keeping what a sender wrote from being rendered as a template itself.

Every task loads this, so it imports the rest of the package only once a template names the variable.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2.runtime import Context, missing

from airflow_webhooks.shared.features import TEMPLATES
from airflow_webhooks.shared.seams import require

VARIABLE = "webhook_delivery"

# Where an operator or a notifier keeps what its templates made of the delivery.
_RENDERED = "_rendered_from_webhook_delivery"

_reads: ContextVar[int] = ContextVar("reads", default=0)


class TemplateContext(Context):
    """Supplies ``webhook_delivery`` when a template names it. A lazy proxy could never be None."""

    def resolve_or_missing(self, key: str) -> Any:
        found = super().resolve_or_missing(key)
        if key != VARIABLE or found is not missing or "run_id" not in self.parent:
            return found
        from airflow_webhooks.sdk.delivery import get_webhook_delivery, in_callback_of

        require(TEMPLATES)
        _reads.set(_reads.get() + 1)
        with in_callback_of(self.parent.get("dag_run")):
            return get_webhook_delivery()


def render_once(owner: Any, content: Any, render: Callable[[], Any], *, is_field: bool) -> Any:
    """
    Render ``content`` for an operator or a notifier, unless it can hold a sender's text.

    Airflow renders some text twice, which would run a sender's text as a template. A notifier renders its
    fields in place at each call, and ``@task.bash`` renders what its function has built from its rendered
    arguments.
    """
    earlier = vars(owner).get(_RENDERED, ())
    if any(content is result for result in earlier):
        return content
    if earlier and not is_field:
        _refuse_markup(str(content), earlier, owner.get_template_env())
    if not isinstance(content, str):
        return render()
    reads = _reads.get()
    result = render()
    if _reads.get() != reads:
        vars(owner)[_RENDERED] = (*earlier, result)
    return result


def _refuse_markup(content: str, earlier: tuple[Any, ...], env: jinja2.Environment) -> None:
    """
    Refuse to render if both ``content`` and the sender's text hold Jinja markup.

    The task may have cut or quoted the sender's text, so we cannot tell whose markup is in ``content``.
    """
    marks = (env.variable_start_string, env.block_start_string, env.comment_start_string)
    sent = " ".join(map(str, earlier))
    if any(mark in sent for mark in marks) and any(mark in content for mark in marks):
        raise jinja2.TemplateError(
            f"The task got text with Jinja's markup from {VARIABLE}, and is about to render a template that "
            "it made while running, as @task.bash does. That could run the sender's text. Leave markup out "
            "of what the task returns, and pass values another way, such as env=."
        )

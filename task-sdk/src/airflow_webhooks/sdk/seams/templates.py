"""Seams into the rendering of templates, for tasks and notifiers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import TEMPLATES
from airflow_webhooks.shared.seams import extend, wrap

_TEMPLATER = "airflow.sdk.definitions._internal.templater"


@wrap(
    f"{_TEMPLATER}:Templater.render_template",
    feature=TEMPLATES,
    reason="Keeps what a template took from a delivery from being rendered again.",
)
def render(
    original: Callable[..., Any],
    self: Any,
    content: Any,
    context: Any,
    jinja_env: Any = None,
    seen_oids: Any = None,
) -> Any:
    from airflow_webhooks.sdk.templates import render_once

    return render_once(
        self,
        content,
        lambda: original(self, content, context, jinja_env, seen_oids),
        is_field=seen_oids is not None,
    )


@extend(
    f"{_TEMPLATER}:_AirflowEnvironmentMixin",
    feature=TEMPLATES,
    reason="Gives templates webhook_delivery, when they name it.",
)
def environment(environment_class: Any) -> None:
    from airflow_webhooks.sdk.templates import TemplateContext

    environment_class.context_class = TemplateContext

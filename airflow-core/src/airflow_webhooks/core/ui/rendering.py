"""Turning a template into a response. Every value is escaped, and a page may load only from this server."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_webhooks.core.ui import wording
from airflow_webhooks.core.ui.links import Links

VERSION = version("airflow-webhooks")

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'self'; base-uri 'none'"
    ),
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}

_templates = Environment(
    loader=PackageLoader("airflow_webhooks.core.ui"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(version=VERSION, wording=wording)


def render(
    request: Request, template: str, *, status: int = 200, in_tab: bool = False, **values: Any
) -> HTMLResponse:
    links = Links(request.scope["root_path"], in_tab)
    page = _templates.get_template(template).render(links=links, status=status, **values)
    return HTMLResponse(page, status, _HEADERS)

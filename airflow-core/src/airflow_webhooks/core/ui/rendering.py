"""Turning a template into a response. Every value is escaped, and a page may load only from this server."""

from __future__ import annotations

import re
from importlib.metadata import version
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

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

# Messages give users' text as ``repr`` does, so whatever is in quotes stays as it is.
_MESSAGE_PART = re.compile(
    r"""(?<!\w)(?P<quote>['"])(?:\\.|(?!(?P=quote))[^\\])*+(?P=quote)"""
    r"|`(?P<code>[^`]+)`"
    r"|(?<!\S)(?P<time>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[+-]\d\d:\d\d| UTC))"
    r"|record:(?P<record>[0-9]+)"
    r"|\w+|.",
    re.DOTALL,
)


def prose(message: object, links: Links | None = None) -> Markup:
    """Show a message that was written for a terminal: its commands as code, its times in the user's zone."""

    def show(part: re.Match[str]) -> Markup:
        if part["code"]:
            return Markup("<code>{}</code>").format(part["code"])
        if part["time"]:
            moment = part["time"].replace(" UTC", "+00:00").replace(" ", "T")
            return Markup('<time datetime="{}">{}</time>').format(moment, part["time"])
        if part["record"] and links:
            address = links.page(f"deliveries/{part['record']}")
            return Markup('<a href="{}" target="{}">{}</a>').format(address, links.target, part[0])
        return escape(part[0])

    return Markup().join(map(show, _MESSAGE_PART.finditer(str(message))))


_templates = Environment(
    loader=PackageLoader("airflow_webhooks.core.ui"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(version=VERSION, wording=wording)
_templates.filters.update(prose=prose)


def render(
    request: Request, template: str, *, status: int = 200, in_tab: bool = False, **values: Any
) -> HTMLResponse:
    links = Links(request.scope["root_path"], in_tab)
    page = _templates.get_template(template).render(links=links, status=status, **values)
    return HTMLResponse(page, status, _HEADERS)

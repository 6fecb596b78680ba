"""From a webhook's connection to its hooks at the sender, each with its API address and credential."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote, urlsplit

from airflow_webhooks.core.connections.hosts import HOST, TOKEN, app_token, hosted_github_api
from airflow_webhooks.core.connections.loading import BadOptionError
from airflow_webhooks.core.sources.base import from_list_text
from airflow_webhooks.core.sources.code_hosts import HookOptions
from airflow_webhooks.core.sources.fields import MASK
from airflow_webhooks.core.sources.github import GitHubOptions
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.naming import connection_id

if TYPE_CHECKING:
    from airflow_webhooks.core.connections.webhook import Webhook

Sender = Literal["GitHub", "GitLab"]

_NAME, _ID = r"[\w.-]+", "[0-9]+"
_GITHUB_API = re.compile(rf"(?:/api/v3)?(/(?:repos/{_NAME}/{_NAME}|orgs/{_NAME})/hooks/{_ID}|/app/hook)")
_GITHUB_PAGES = {
    re.compile(rf"(?:/organizations/{_NAME})?/settings/apps/{_NAME}(?:/\w+)?"): "/app/hook",
    re.compile(rf"/organizations/({_NAME})/settings/hooks/({_ID})"): r"/orgs/\1/hooks/\2",
    re.compile(rf"/({_NAME}/{_NAME})/settings/hooks/({_ID})"): r"/repos/\1/hooks/\2",
}
_GITLAB_API = re.compile(rf"([\w./-]*/api/v4)/(projects|groups)/([\w.%/-]+)/hooks/({_ID})")
_GITLAB_PAGE = re.compile(rf"/(groups/)?([\w./-]+)/-/hooks/({_ID})(?:/edit)?")
_EXAMPLES = {
    "GitHub": "https://github.com/my-org/web/settings/hooks/12",
    "GitLab": "https://gitlab.com/my-group/web/-/hooks/12/edit",
}


@dataclass(frozen=True)
class Hook:
    webhook: str
    sender: Sender
    url: str
    """The hook's address in the sender's API."""
    token: Callable[[], str] = field(repr=False)

    @property
    def id(self) -> str:
        return digest(self.webhook, self.url)


def has_hooks(webhook: Webhook) -> bool:
    return isinstance(options := webhook.source.options, HookOptions) and bool(options.hook_url)


def hooks_of(webhook: Webhook) -> list[Hook]:
    """Empty unless recovery is set up. Raises ``BadOptionError``, whose message quotes no extra."""
    options = webhook.source.options
    if not isinstance(options, HookOptions):
        return []
    try:
        urls = from_list_text(options.hook_url or [])
        if not isinstance(urls, list):
            raise ValueError("hook_url must be an address, or several")
        if not urls and any(options.model_dump().values()):
            raise ValueError("hook_url is empty, so missed deliveries are not recovered")
        return list(
            {hook.url: hook for hook in (_hook(webhook.name, str(u), options) for u in urls)}.values()
        )
    except ValueError as error:
        raise BadOptionError(f"In the connection {connection_id(webhook.name)}, {error}.") from None


def _hook(webhook: str, typed: str, options: HookOptions) -> Hook:
    sender: Sender = "GitHub" if isinstance(options, GitHubOptions) else "GitLab"
    if not (url := _api_url(sender, typed.strip())):
        raise ValueError(
            f"hook_url is not the address of a hook at {sender}. Copy that of the hook's settings page, "
            f"such as {_EXAMPLES[sender]}"
        )
    if isinstance(options, GitHubOptions) and url.endswith("/app/hook"):
        return Hook(webhook, sender, url, _app_token(options))
    token = str(options.hook_token or "").strip()
    if not token or token == MASK:
        raise ValueError(f"hook_token is empty. Set it to a token that may manage the hook at {sender}")
    if not TOKEN.fullmatch(token):
        raise ValueError("hook_token has characters that no token has. Give the token alone")
    return Hook(webhook, sender, url, lambda: token)


def _api_url(sender: Sender, typed: str) -> str | None:
    """Take the address of a hook's settings page, or that of the hook in the API."""
    try:
        url = urlsplit(typed if "://" in typed else f"https://{typed}")
        _ = url.port
    except ValueError:
        return None
    host, path = url.netloc.lower(), url.path.rstrip("/").removesuffix("/deliveries").removesuffix("/events")
    if url.scheme not in ("http", "https") or not HOST.fullmatch(host):
        return None
    if sender == "GitLab":
        root = "https://gitlab.com" if host in ("gitlab.com", "www.gitlab.com") else f"{url.scheme}://{host}"
        if found := _GITLAB_API.fullmatch(path):
            return f"{root}{found[1]}/{found[2]}/{quote(found[3], safe='%')}/hooks/{found[4]}"
        if found := _GITLAB_PAGE.fullmatch(path):
            owner = f"{'groups' if found[1] else 'projects'}/{quote(found[2], safe='')}"
            return f"{root}/api/v4/{owner}/hooks/{found[3]}"
        return None
    root = hosted_github_api(host) or f"{url.scheme}://{host}/api/v3"
    for pattern, template in {_GITHUB_API: r"\1", **_GITHUB_PAGES}.items():
        if found := pattern.fullmatch(path):
            return root + found.expand(template)
    return None


def _app_token(options: GitHubOptions) -> Callable[[], str]:
    app_id = str(options.app_id or "").strip()
    if not app_id or not options.app_private_key:
        raise ValueError("hook_url is an App's, which takes app_id and app_private_key, and no token")
    return app_token(app_id, options.app_private_key)

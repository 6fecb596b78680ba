"""
From a ``CommitStatus``'s connection to an API's address and a credential.

No payload can influence either.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE
from airflow_webhooks.core.connections.hosts import HOST, TOKEN, app_token, hosted_github_api
from airflow_webhooks.core.connections.loading import (
    BadOptionError,
    NoConnectionError,
    find_any_connection,
    team_in_extra,
)
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.core.sources.fields import MASK
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from airflow.models import Connection

    from airflow_webhooks.core.statuses.targets import Host

PUBLIC_SITES = {"github": "https://github.com", "gitlab": "https://gitlab.com"}
"""By connection type, what an empty host means. For other types, a guess could give the token away."""

_API_PATHS = {"GitHub": "/api/v3", "GitLab": "/api/v4", "Gitea": "/api/v1"}


@dataclass(frozen=True)
class Access:
    conn_id: str
    site: str
    only_for: str | None
    """The connection's type, if the site is that type's default."""
    app_id: str | None
    secret_digest: str = field(repr=False)
    token: Callable[[], str] = field(repr=False, compare=False)
    """Returns the token. With ``app_id`` that is the App's own, which is exchanged for an installation's."""

    def api(self, host: Host) -> str:
        """Raises ``BadOptionError`` if the connection is not one to this kind of host."""
        if self.only_for not in (None, host.lower()) or (self.app_id and host != "GitHub"):
            raise BadOptionError(f"The connection {self.conn_id} is not one to {host}, where the commit is.")
        if host == "GitHub" and (hosted := hosted_github_api(urlsplit(self.site).netloc)):
            return hosted
        return self.site.removesuffix(_API_PATHS[host]) + _API_PATHS[host]


def read_access(conn_id: str, team: str | None = None) -> Access:
    """Read a connection that the team may use. A ``WebhookError``'s message quotes nothing of it."""
    connection = find_any_connection(conn_id, team)
    # Airflow knows nothing of the extra by which a webhook's connection can belong to a team.
    if not connection or team_in_extra(connection) not in (None, team):
        whose = f" that the team {team!r} may use" if team else " without a team" if has_teams() else ""
        raise NoConnectionError(
            f"There is no connection {conn_id}{whose}. Create it, with the API's address as its host and a "
            "token as its password."
        )
    try:
        return _access(conn_id, connection)
    except ValueError as error:
        raise BadOptionError(f"In the connection {conn_id}, {error}.") from None


def _access(conn_id: str, connection: Connection) -> Access:
    site, only_for = _site(connection), None if connection.host else connection.conn_type
    try:
        extra = json.loads(connection.extra or "{}")
        app_id, key = str(extra.get("app_id") or "").strip(), extra.get("app_private_key")
    except (ValueError, AttributeError):
        raise ValueError("the extra must be a JSON object") from None
    token = (connection.password or "").strip()
    if key or (app_id and not token):
        if not (key and TOKEN.fullmatch(app_id) and len(app_id) < 100):
            raise ValueError("an App takes both app_id and app_private_key")
        return Access(conn_id, site, only_for, app_id, digest(str(key)), app_token(app_id, key))
    if connection.conn_type == CONNECTION_TYPE:
        raise ValueError("the password is a webhook's secret. Name a connection whose password is a token")
    if not token or token == MASK:
        raise ValueError("the password is empty. Set it to a token that may write commit statuses")
    if not TOKEN.fullmatch(token):
        raise ValueError("the password has characters that no token has. Give the token alone")
    return Access(conn_id, site, only_for, None, digest(token), lambda: token)


def _site(connection: Connection) -> str:
    if not (typed := (connection.host or "").strip() or PUBLIC_SITES.get(connection.conn_type or "")):
        raise ValueError("the host is empty. Set it to the API's address, such as https://git.example.com")
    scheme = "http" if connection.schema == "http" else "https"
    try:
        url = urlsplit(typed if "://" in typed else f"{scheme}://{typed}")
        port = f":{connection.port}" if connection.port and not url.port else ""
        is_usable = url.scheme in ("http", "https") and HOST.fullmatch(url.netloc.lower() + port)
    except ValueError:
        is_usable = False
    if not is_usable or url.query or url.fragment or (url.path and not TOKEN.fullmatch(url.path)):
        raise ValueError("the host is no address. Give one such as https://git.example.com")
    return f"{url.scheme}://{url.netloc.lower()}{port}{url.path.rstrip('/')}"

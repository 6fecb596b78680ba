"""Where a delivery's status goes: a name on a commit of a repository."""

from __future__ import annotations

import functools
import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

from airflow_webhooks.core.sources.fields import text_at
from airflow_webhooks.core.sources.gitea import Gitea
from airflow_webhooks.core.sources.github import GitHub
from airflow_webhooks.core.sources.gitlab import GitLab
from airflow_webhooks.core.sources.registry import SourceLookupError, source_class
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from airflow_webhooks.core.sources.description import Description

Host = Literal["GitHub", "GitLab", "Gitea"]

_HOSTS: dict[type, Host] = {GitHub: "GitHub", GitLab: "GitLab", Gitea: "Gitea"}
_EVENTS_WITH_COMMITS = re.compile(
    "pull_request.*|issue_comment|push|check_run|check_suite|workflow_run|workflow_job|status|merge_group"
    "|commit_comment|deployment_.+|merge_request|note|emoji|tag_push|pipeline|build"
)
# These become parts of an address to which a token is sent.
_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_REPOSITORY = re.compile(r"(?!\.+/)[\w.-]+(/(?!\.+(/|$))[\w.-]+)+", re.ASCII)
_NUMBER = re.compile("[1-9][0-9]{0,18}")


@dataclass(frozen=True)
class Target:
    """This form is stored."""

    host: Host
    repository: str
    repository_id: str | None
    head_sha: str
    name: str
    ref: str | None = None
    """On GitLab, the branch or tag whose pipeline takes the status."""
    fork_id: str | None = None
    """On GitLab, the project that a merge request comes from, if that is another."""
    number: str | None = None
    team: str | None = None
    """The Dag's team when the delivery came. The status is written with that team's connection."""

    @property
    def status_id(self) -> str:
        """
        A team's Dags that report under one name share the status, as the host would not tell them apart.

        Two teams never share a status, or one team's token would write the other team's result.
        """
        place = (self.host, self.repository_id or self.repository.lower(), self.head_sha, self.name.lower())
        return digest(*place, self.team) if self.team else digest(*place)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name != "team"}


def name_digest(name: str) -> str:
    return digest(name.lower())


@functools.cache
def host_of(source_type: str) -> Host | None:
    try:
        source = source_class(source_type)
    except SourceLookupError:
        return None
    return next((host for kind, host in _HOSTS.items() if issubclass(source, kind)), None)


def may_have_commit(host: Host, event: str) -> bool:
    return bool(_EVENTS_WITH_COMMITS.fullmatch(event)) or (host, event) == ("GitHub", "deployment")


def commit_in(about: Description) -> str | None:
    sha = (text_at(about.attributes, "head_sha") or "").lower()
    return sha if _COMMIT.fullmatch(sha) and sha.strip("0") else None


def target_of(source_type: str, about: Description, name: str, team: str | None = None) -> Target | None:
    """Return None unless the delivery names a commit at a host that takes statuses."""
    host, sha, held = host_of(source_type), commit_in(about), about.attributes
    repository = text_at(held, "repository") or ""
    if not host or not sha or not _REPOSITORY.fullmatch(repository):
        return None
    repository_id, payload = _number(text_at(held, "repository_id")), about.read_payload()
    if "tag" in held and about.event in ("push", "tag_push"):  # An annotated tag has an id of its own.
        tagged = (text_at(payload, "checkout_sha", "head_commit.id") or "").lower()
        sha = tagged if _COMMIT.fullmatch(tagged) else sha
    if host != "GitLab":
        return Target(host, repository, repository_id, sha, name, team=team)
    source = _number(
        text_at(payload, "object_attributes.source_project_id", "merge_request.source_project_id")
    )
    is_from_fork = text_at(held, "fork") == "true" and about.event not in ("pipeline", "build")
    ref, number = text_at(held, "branch", "tag"), _number(text_at(held, "number"))
    return Target(
        host, repository, repository_id, sha, name, ref, source if is_from_fork else None, number, team
    )


def _number(text: str | None) -> str | None:
    return text if text and _NUMBER.fullmatch(text) else None

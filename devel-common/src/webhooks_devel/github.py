"""Payloads shaped like GitHub's, and a sender that signs them as GitHub does, without the product's code."""

from __future__ import annotations

import hashlib
import hmac
import itertools
import json
import uuid
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import httpx

from webhooks_devel.waiting import TIMEOUT

Json = dict[str, Any]
Time = datetime | str | None

SECRET = "a secret for tests and the demo"
REPOSITORY = "my-org/web"

_API = "https://api.github.com"
_USER_LINKS = "followers following gists starred subscriptions organizations repos events received_events"
_REPOSITORY_LINKS = (
    "archive assignees blobs branches collaborators comments commits compare contents contributors "
    "deployments downloads events forks git_commits git_refs git_tags hooks issue_comment issue_events "
    "issues keys labels languages merges milestones notifications pulls releases stargazers statuses "
    "subscribers subscription tags teams trees"
)
_PULL_REQUEST_LINKS = "comments commits diff issue patch review_comment review_comments statuses"
_rising = itertools.count(1)


def _id(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _sha(*parts: object) -> str:
    return hashlib.sha1(repr(parts).encode()).hexdigest()


def _moment(time: Time) -> datetime:
    return datetime.fromisoformat(time) if isinstance(time, str) else time or datetime.now(UTC)


def _stamp(time: Time) -> str:
    return _moment(time).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _links(url: str, names: str, padded: bool) -> Json:
    return {"url": url} | {f"{name}_url": f"{url}/{name}{{/id}}" for name in names.split() if padded}


def _user(login: str, padded: bool) -> Json:
    user_type = "Bot" if login.endswith("[bot]") else "User"
    user = {"login": login, "id": _id(login), "type": user_type, "site_admin": False}
    return (
        user
        | {"html_url": f"https://github.com/{login}"}
        | _links(f"{_API}/users/{login}", _USER_LINKS, padded)
    )


def _repository(full_name: str, padded: bool, repository_id: int | None = None) -> Json:
    owner, name = full_name.split("/")
    return {
        "id": repository_id or _id(full_name.lower()),
        "name": name,
        "full_name": full_name,
        "private": True,
        "fork": False,
        "owner": _user(owner, padded),
        "html_url": f"https://github.com/{full_name}",
        "default_branch": "main",
        **_links(f"{_API}/repos/{full_name}", _REPOSITORY_LINKS, padded),
    }


def _label(name: str) -> Json:
    return {"id": _id(name), "name": name, "color": "0e8a16", "default": False, "description": None}


def pull_request(
    action: str = "opened",
    number: int = 1,
    *,
    repository: str = REPOSITORY,
    repository_id: int | None = None,
    label: str | None = None,
    labels: Sequence[str] = (),
    draft: bool = False,
    fork: bool = False,
    association: str = "MEMBER",
    sha: str | None = None,
    merged: bool = False,
    updated_at: Time = None,
    title: str = "Add a search box",
    sender: str = "octocat",
    padded: bool = False,
) -> Json:
    """``updated_at`` is now by default, in whole seconds. ``padded`` gives a real size, about 26 KB."""
    time = _stamp(updated_at)
    sha = sha or _sha(repository, number)
    repo, user = _repository(repository, padded, repository_id), _user(sender, padded)
    head = _repository(f"a-stranger/{repo['name']}", padded) if fork else repo
    names = dict.fromkeys([*labels, label] if label and action != "unlabeled" else labels)
    reviewers = [_user(f"reviewer-{n}", padded) for n in range(8 if padded else 0)]
    closed = action == "closed"
    event: Json = {
        "action": action,
        "number": number,
        "pull_request": {
            "id": _id(repo["id"], number),
            "number": number,
            "state": "closed" if closed else "open",
            "title": title,
            "body": "Readers can now search the manual from any page.\r\n" * (88 if padded else 1),
            "user": user,
            "author_association": association,
            "draft": draft,
            "labels": list(map(_label, names)),
            "requested_reviewers": reviewers,
            "created_at": "2024-01-15T09:00:00Z",
            "updated_at": time,
            "closed_at": time if closed else None,
            "merged": merged,
            "merged_at": time if merged else None,
            "merge_commit_sha": _sha(sha, "merge") if merged else None,
            "head": {"ref": f"change-{number}", "sha": sha, "user": head["owner"], "repo": head},
            "base": {"ref": "main", "sha": _sha(repository), "user": repo["owner"], "repo": repo},
            "html_url": f"{repo['html_url']}/pull/{number}",
            **_links(f"{repo['url']}/pulls/{number}", _PULL_REQUEST_LINKS, padded),
        },
        "repository": repo,
        "sender": user,
    }
    if label and action in ("labeled", "unlabeled"):
        event["label"] = _label(label)
    if action == "synchronize":
        event |= {"before": _sha(sha, "parent"), "after": sha}
    return event


def review(state: str = "approved", number: int = 1, *, submitted_at: Time = None, **fields: Any) -> Json:
    """A ``pull_request_review`` event. ``fields`` are those of ``pull_request``."""
    time = _stamp(submitted_at)
    event = pull_request("submitted", number, updated_at=time, **fields)
    del event["number"], event["pull_request"]["merged"]
    event["review"] = {
        "id": next(_rising),
        "user": event["sender"],
        "author_association": event["pull_request"]["author_association"],
        "body": None,
        "state": state,
        "commit_id": event["pull_request"]["head"]["sha"],
        "submitted_at": time,
    }
    return event


def comment(
    body: str = "Looks good",
    number: int = 1,
    *,
    action: str = "created",
    association: str = "MEMBER",
    updated_at: Time = None,
    **fields: Any,
) -> Json:
    """An ``issue_comment`` event on a pull request. ``fields`` are those of ``pull_request``."""
    time = _stamp(updated_at)
    event = pull_request(action, number, updated_at=time, **fields)
    pull = event.pop("pull_request")
    del event["number"]
    shared = ("number", "state", "title", "user", "author_association", "draft", "labels", "updated_at")
    event["issue"] = {name: pull[name] for name in shared} | {"pull_request": {"url": pull["url"]}}
    event["comment"] = {
        "id": _id(pull["id"], body, time),
        "user": event["sender"],
        "author_association": association,
        "body": body,
        "created_at": time,
        "updated_at": time,
    }
    return event


def check_run(
    name: str = "test",
    conclusion: str | None = "success",
    number: int | None = 1,
    *,
    completed_at: Time = None,
    **fields: Any,
) -> Json:
    """Without a conclusion it has only begun. ``fields`` are those of ``pull_request``."""
    event = pull_request("completed" if conclusion else "created", number or 0, **fields)
    pull = event.pop("pull_request")
    del event["number"]
    event["check_run"] = {
        "id": _id(uuid.uuid4()),
        "name": name,
        "head_sha": pull["head"]["sha"],
        "conclusion": conclusion,
        "completed_at": conclusion and _stamp(completed_at),
        "pull_requests": [{part: pull[part] for part in ("number", "head", "base")}] if number else [],
    }
    return event


def push(
    branch: str = "main",
    *,
    repository: str = REPOSITORY,
    repository_id: int | None = None,
    files: Sequence[str] = ("search.py",),
    forced: bool = False,
    sha: str | None = None,
    deleted: bool = False,
    pushed_at: Time = None,
    sender: str = "octocat",
    padded: bool = False,
) -> Json:
    moment = _moment(pushed_at)
    sha = sha or _sha(repository, branch, moment)
    author = {"name": sender, "email": f"{sender}@example.com"}
    commit = {"id": sha, "message": "Mend the search box", "timestamp": _stamp(moment), "author": author}
    commit |= {"added": [], "modified": list(files), "removed": []}
    return {
        "ref": f"refs/heads/{branch}",
        "before": _sha(sha, "parent"),
        "after": "0" * 40 if deleted else sha,
        "created": False,
        "deleted": deleted,
        "forced": forced,
        "commits": [] if deleted else [commit],
        "head_commit": None if deleted else commit,
        "pusher": author,
        "repository": _repository(repository, padded, repository_id) | {"pushed_at": int(moment.timestamp())},
        "sender": _user(sender, padded),
    }


def _event_of(payload: Json | bytes) -> str:
    fields = json.loads(payload) if isinstance(payload, bytes) else payload
    events = {"review": "pull_request_review", "number": "pull_request", "pusher": "push"}
    for field, event in (events | {"comment": "issue_comment", "check_run": "check_run"}).items():
        if field in fields:
            return event
    raise ValueError("Name the event of a payload that is no pull request, review, comment, check or push")


def sign(
    payload: Json | bytes,
    event: str | None = None,
    *,
    secret: str = SECRET,
    form: bool = False,
    delivery_id: str | None = None,
) -> tuple[bytes, dict[str, str]]:
    """Return a delivery's body and headers. Bytes are sent unchanged."""
    body = payload if isinstance(payload, bytes) else json.dumps(payload, separators=(",", ":")).encode()
    if form:
        body = urlencode({"payload": body}).encode()
    return body, {
        "Content-Type": "application/x-www-form-urlencoded" if form else "application/json",
        "User-Agent": "GitHub-Hookshot/0000000",
        "X-GitHub-Delivery": delivery_id or str(uuid.uuid4()),
        "X-GitHub-Event": event or _event_of(payload),
        "X-Hub-Signature-256": f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}",
    }


class GitHubSender:
    """Posts to ``/webhooks/<name>`` of a base URL, or through a client such as FastAPI's ``TestClient``."""

    def __init__(self, target: str | httpx.Client, name: str = "github", secret: str = SECRET) -> None:
        if isinstance(target, str):
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            target = httpx.Client(base_url=target, timeout=TIMEOUT, trust_env=False, limits=limits)
        self.http = target
        self._path = f"/webhooks/{name}"
        self._secret = secret

    def send(
        self,
        payload: Json | bytes,
        event: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        **signing: Any,
    ) -> httpx.Response:
        """``signing`` goes to ``sign``, and ``headers`` replace the ones that it gives."""
        body, signed = sign(payload, event, **{"secret": self._secret, **signing})
        merged = httpx.Headers(signed)
        merged.update(headers)
        return self.http.post(self._path, content=body, headers=dict(merged))

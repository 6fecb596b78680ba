"""Having GitHub, GitLab or Gitea show one state on one commit. Nothing here touches the database."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import quote, urlencode

from airflow_webhooks.core.connections.hosts import TOKEN, HostClient, SenderError, whole_number
from airflow_webhooks.core.sources.fields import list_at, text_at
from airflow_webhooks.core.statuses.echoes import EXTERNAL_ID_PREFIX
from airflow_webhooks.core.statuses.states import Phase, State

if TYPE_CHECKING:
    from airflow_webhooks.core.statuses.access import Access
    from airflow_webhooks.core.statuses.targets import Host, Target

TIMEOUT_SECONDS = 15.0
_TOKEN_SECONDS = 50 * 60  # An installation's token lasts an hour.
_GITLAB_LENGTH = 255

Handle = dict[str, Any]
"""What the next write must know about the last, such as a check run's id. It is stored with the status."""


@dataclass(frozen=True)
class Write:
    target: Target
    state: State
    links: list[str]
    """Where the status may link to, the best link first."""
    handle: Handle
    is_in_doubt: bool
    """An earlier write got no answer, so the host may have more than ``handle`` says."""


class StatusApi(ABC):
    needs: ClassVar[str]

    def __init__(self, host: Host, access: Access) -> None:
        self._access, self._root = access, access.api(host)
        address = f"the host of the connection {access.conn_id}"
        self._client = HostClient(host, address=address, needs=self.needs, timeout=TIMEOUT_SECONDS)

    def close(self) -> None:
        self._client.close()

    @abstractmethod
    def write(self, write: Write) -> Handle:
        """Raises ``SenderError``."""

    def _call(self, method: str, path: str, json: dict[str, Any] | None = None, token: str = "") -> Any:
        body = json and {name: value for name, value in json.items() if value is not None}
        content = self._client.request(method, self._root + path, token or self._access.token(), body)[0]
        if not isinstance(content, dict | list):  # Such as a proxy's page for logging in.
            raise self._not_the_api()
        return content

    def _id_in(self, content: object, name: str = "id") -> int:
        if (number := whole_number(text_at(content, name))) is None:
            raise self._not_the_api()
        return number

    def _not_the_api(self) -> SenderError:
        conn_id = self._access.conn_id
        return SenderError(
            f"The answer is not the API's. Check the host of the connection {conn_id}.", pause=30
        )


_STATUS_STATES = {Phase.SUCCESS: "success", Phase.FAILURE: "failure", Phase.CANCELLED: "error"}


def _status_request(write: Write) -> tuple[str, dict[str, Any]]:
    target, state = write.target, write.state
    return f"/repos/{target.repository}/statuses/{target.head_sha}", {
        "state": _STATUS_STATES.get(state.phase, "pending"),
        "context": target.name,
        "description": state.description,
        "target_url": next(iter(write.links), None),
    }


class Statuses(StatusApi):
    """GitHub with a token, and Gitea. The newest status of a name is shown, so writing twice does no harm."""

    needs = "The token needs write access to the repository's commit statuses."

    def write(self, write: Write) -> Handle:
        self._call("POST", *_status_request(write))
        return {"has_open_status": True} if write.state.phase.is_open else {}


class CheckRuns(StatusApi):
    needs = "The App must be installed on the repository, with write access to checks."

    def __init__(self, host: Host, access: Access) -> None:
        super().__init__(host, access)
        self._installations: dict[str, int] = {}
        self._tokens: dict[int, tuple[str, float]] = {}

    def write(self, write: Write) -> Handle:
        # An earlier write used a token rather than the App, and left a status open.
        if write.handle.get("has_open_status"):
            self._close_status(write)
        runs = self._runs_at_host(write) if write.is_in_doubt else self._known_runs(write)
        newest, is_open = max(runs, default=None), write.state.phase.is_open
        for twin in (run_id for run_id in runs if runs[run_id] and run_id != newest):
            self._update(twin, write, State.REPLACED)
        # A completed check run cannot be opened again. A new one of its name is shown in its place.
        if newest is None or (is_open and not runs[newest]) or not self._update(newest, write, write.state):
            fields = {"head_sha": write.target.head_sha, "external_id": _external_id(write.target)}
            path = f"/repos/{write.target.repository}/check-runs"
            newest = self._id_in(
                self._as_app(write, "POST", path, fields | _check_fields(write, write.state))
            )
        return {"check_run": newest, "is_open": is_open, "app_id": self._access.app_id}

    def _known_runs(self, write: Write) -> dict[int, bool]:
        """Return our check runs by id, and whether each is open."""
        handle = write.handle
        return {handle["check_run"]: handle["is_open"]} if handle.get("app_id") == self._access.app_id else {}

    def _runs_at_host(self, write: Write) -> dict[int, bool]:
        target = write.target
        query = urlencode({"check_name": target.name, "filter": "all", "per_page": 100})
        listed = self._as_app(
            write, "GET", f"/repos/{target.repository}/commits/{target.head_sha}/check-runs?{query}"
        )
        return {
            self._id_in(run): text_at(run, "status") != "completed"
            for run in list_at(listed, "check_runs")
            if text_at(run, "external_id") == _external_id(target)
            and self._access.app_id in (text_at(run, "app.id"), text_at(run, "app.client_id"))
        }

    def _update(self, run_id: int, write: Write, state: State) -> bool:
        """Return False if GitHub no longer has the check run."""
        try:
            path = f"/repos/{write.target.repository}/check-runs/{run_id}"
            self._as_app(write, "PATCH", path, _check_fields(write, state))
        except SenderError as error:
            if error.status != 404:
                raise
            return False
        return True

    def _close_status(self, write: Write) -> None:
        path, fields = _status_request(write)
        if write.state.phase.is_open:
            fields |= {"state": "error", "description": "See the check run of this name"}
        try:
            self._as_app(write, "POST", path, fields)
        except SenderError as error:
            if error.status != 403:  # The App need not have the right to write statuses.
                raise

    def _as_app(self, write: Write, method: str, path: str, json: dict[str, Any] | None = None) -> Any:
        repository = write.target.repository
        if repository in self._installations:
            try:
                return self._call(method, path, json, self._token(repository))
            except SenderError as error:
                if error.status not in (401, 403, 404):
                    raise
                # The App may have been installed anew, or been given a permission that the token lacks.
                self._tokens.pop(self._installations.pop(repository), None)
        self._installations[repository] = self._id_in(self._call("GET", f"/repos/{repository}/installation"))
        return self._call(method, path, json, self._token(repository))

    def _token(self, repository: str) -> str:
        installation = self._installations[repository]
        token, renew_at = self._tokens.get(installation, ("", 0.0))
        if time.time() >= renew_at:
            token = (
                text_at(self._call("POST", f"/app/installations/{installation}/access_tokens"), "token") or ""
            )
            if not TOKEN.fullmatch(token):
                raise self._not_the_api()
            self._tokens[installation] = token, time.time() + _TOKEN_SECONDS
        return token


def _external_id(target: Target) -> str:
    return EXTERNAL_ID_PREFIX + target.status_id


def _check_fields(write: Write, state: State) -> dict[str, Any]:
    phase = state.phase
    return {
        "name": write.target.name,
        "status": {Phase.QUEUED: "queued", Phase.RUNNING: "in_progress"}.get(phase, "completed"),
        "conclusion": None if phase.is_open else phase.value,
        "details_url": next(iter(write.links), None),
        "output": {"title": state.description, "summary": f"{state.description}."},
    }


_GITLAB_STATES = {
    Phase.QUEUED: "pending",
    Phase.RUNNING: "running",
    Phase.SUCCESS: "success",
    Phase.FAILURE: "failed",
    Phase.CANCELLED: "canceled",
}
_GITLAB_OPEN = ("pending", "running")


class GitLabStatuses(StatusApi):
    """A status is a job in a pipeline. While that job is open, every write goes to the same pipeline."""

    needs = "The token needs the scope api, and the role Developer, or more for a protected branch."

    def write(self, write: Write) -> Handle:
        target = write.target
        project = target.repository_id or quote(target.repository, safe="")
        places: list[Handle] = [{"project": project, "ref": target.ref}]
        if target.fork_id:  # The token often may not write to a fork.
            ref = target.number and f"refs/merge-requests/{target.number}/head"
            places = [{"project": target.fork_id, "ref": target.ref}, {"project": project, "ref": ref}]
        *others, last = [write.handle, *places] if "project" in write.handle else places
        for place in others:
            try:
                return self._write_at(place, write)
            except SenderError as error:
                # A job that is open must be closed where it is, unless its pipeline has gone.
                if error.status not in ((404, 422) if place is write.handle else (403, 404)):
                    raise
        return self._write_at(last, write)

    def _write_at(self, job: Handle, write: Write) -> Handle:
        if write.is_in_doubt:
            *twins, job = self._open_jobs(job["project"], write.target) or [job | {"state": None}]
            for twin in twins:
                self._post(twin, write, State.REPLACED)
        wanted = _GITLAB_STATES[write.state.phase]
        # GitLab refuses to move a job from running back to pending, or to update an open job in the same
        # state.
        if wanted not in _GITLAB_OPEN or job.get("state") not in (wanted, "running"):
            job = self._post(job, write, write.state)
        return job if wanted in _GITLAB_OPEN else {}

    def _open_jobs(self, project: str, target: Target) -> list[Handle]:
        query = urlencode({"name": target.name, "all": "true", "per_page": 100, "sort": "desc"})
        listed = self._call(
            "GET", f"/projects/{project}/repository/commits/{target.head_sha}/statuses?{query}"
        )
        return [
            {
                "project": project,
                "ref": text_at(job, "ref"),
                "pipeline_id": whole_number(text_at(job, "pipeline_id")),
                "state": text_at(job, "status"),
            }
            for job in sorted(listed, key=self._id_in)
            if text_at(job, "name") == target.name and text_at(job, "status") in _GITLAB_OPEN
        ]

    def _post(self, job: Handle, write: Write, state: State) -> Handle:
        ref, wanted = job["ref"], _GITLAB_STATES[state.phase]
        fields = {
            "state": wanted,
            "name": write.target.name,
            "description": state.description,
            "target_url": next((link for link in write.links if len(link) <= _GITLAB_LENGTH), None),
            "ref": ref if len(ref or "") <= _GITLAB_LENGTH else None,
            "pipeline_id": job.get("pipeline_id"),
        }
        try:
            answer = self._call(
                "POST", f"/projects/{job['project']}/statuses/{write.target.head_sha}", fields
            )
        except SenderError as error:
            if error.status != 400 or "Cannot transition status" not in str(error):
                raise
            return job  # The job is open already.
        return job | {"pipeline_id": whole_number(text_at(answer, "pipeline_id")), "state": wanted}


def open_api(host: Host, access: Access) -> StatusApi:
    """Raises ``BadOptionError``."""
    kind = GitLabStatuses if host == "GitLab" else CheckRuns if access.app_id else Statuses
    return kind(host, access)

"""GitHub, GitLab and Gitea on loopback, as far as statuses go. They hold writes to each host's rules."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import json
import re
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import jwt

from webhooks_devel import github
from webhooks_devel.code_hosts import NOT_FOUND, TOKEN, Reply
from webhooks_devel.github import Json
from webhooks_devel.processes import HOST
from webhooks_devel.waiting import TIMEOUT

APP_ID = 4711

Fault = Reply | Literal["forget", "late"] | threading.Event | float | None
"""
What becomes of a request. A reply is given in its place. With ``forget`` it is carried out and gets no
answer. With ``late`` it gets no answer, and is carried out by ``land``. An event, or seconds, delay it.
"""


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    token: str
    body: Json


class Shown(NamedTuple):
    state: str
    """In the host's words. For a completed check run, its conclusion."""
    description: str | None
    link: str | None


@functools.cache
def _app_key() -> tuple[str, Any]:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form).decode(), key.public_key()


class StatusHost(abc.ABC):
    """A context manager."""

    prefix: str
    poll_seconds = 0.01
    """How long stopping it can take."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.refused: list[Reply] = []
        """The answers to requests that broke a rule."""
        self.faults: list[Fault] = []
        """For the next requests."""
        self.usual_fault: Callable[[], Fault] = lambda: None
        self.history: list[tuple[str, str, Shown, float]] = []
        """Each write that took effect: its commit, its name, what it said, and ``time.monotonic()``."""
        self.is_held_up = threading.Event()
        self._late: list[Request] = []
        self._ids = itertools.count(2**40)
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer((HOST, 0), self._handler())
        self.url = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(self.poll_seconds,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def connection(self) -> Json:
        return {"conn_type": "generic", "host": self.url, "password": TOKEN}

    def states(self, sha: str) -> list[str]:
        return [shown.state for of_commit, _, shown, _ in self.history if of_commit == sha]

    def land(self) -> None:
        while self._late:
            self._act(self._late.pop(0))

    @abc.abstractmethod
    def shows(self, sha: str, name: str = "airflow/preview") -> Shown | None: ...

    @abc.abstractmethod
    def open_ones(self) -> list[tuple[str, str]]:
        """Return the commit and the name of all that a person would find unfinished, twins included."""

    @abc.abstractmethod
    def _route(self, request: Request, parts: list[str]) -> Reply: ...

    def _note(self, sha: str, name: str, shown: Shown) -> None:
        self.history.append((sha, name, shown, time.monotonic()))

    def _refuse(self, status: int, message: str) -> Reply:
        self.refused.append(reply := Reply(status, {"message": message}))
        return reply

    def _act(self, request: Request) -> Reply:
        if not request.path.startswith(f"{self.prefix}/"):
            return NOT_FOUND
        with self._lock:
            return self._route(request, list(map(unquote, request.path[len(self.prefix) + 1 :].split("/"))))

    def _answer(self, request: Request) -> Reply | None:
        self.requests.append(request)
        fault = self.faults.pop(0) if self.faults else self.usual_fault()
        if isinstance(fault, Reply):
            return fault
        if fault == "late":
            self._late.append(request)
            return None
        if isinstance(fault, threading.Event):
            self.is_held_up.set()
            fault.wait(TIMEOUT)
        elif isinstance(fault, float):
            time.sleep(fault)
        reply = self._act(request)
        return None if fault == "forget" else reply

    def _handler(self) -> type[BaseHTTPRequestHandler]:
        host = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                request = Request(
                    self.command, url.path, dict(parse_qsl(url.query)), token, json.loads(sent or "{}")
                )
                has_agent = self.headers.get("User-Agent")
                if not (reply := host._answer(request) if has_agent else host._refuse(403, "No User-Agent")):
                    return
                body = (
                    reply.content if isinstance(reply.content, bytes) else json.dumps(reply.content).encode()
                )
                self.send_response_only(reply.status)
                for name, value in {"Content-Length": str(len(body)), **(reply.headers or {})}.items():
                    self.send_header(name, value)
                with contextlib.suppress(OSError):  # The client has given up.
                    self.end_headers()
                    self.wfile.write(body)

            do_POST = do_PATCH = do_GET

        return Handler


_BAD_CREDENTIALS = Reply(401, {"message": "Bad credentials"})
_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class GiteaStatuses(StatusHost):
    prefix = "/api/v1"
    _STATES: tuple[str, ...] = ("pending", "success", "failure", "error", "warning", "skipped")
    _UNKNOWN_COMMIT = 500

    def __init__(self) -> None:
        super().__init__()
        self.statuses: dict[tuple[str, str], list[Shown]] = {}
        self.unknown_commits: set[str] = set()
        self.closed_repositories: set[str] = set()
        self.echoes: list[tuple[Json, str]] = []
        """The deliveries that its writes have caused, each with its event."""

    def shows(self, sha: str, name: str = "airflow/preview") -> Shown | None:
        return next(reversed(self.statuses.get((sha, name.lower()), [])), None)

    def open_ones(self) -> list[tuple[str, str]]:
        return [which for which, shown in list(self.statuses.items()) if shown[-1].state == "pending"]

    def _route(self, request: Request, parts: list[str]) -> Reply:
        match request.method, parts:
            case _ if request.token != TOKEN:
                return _BAD_CREDENTIALS
            case "POST", ["repos", owner, name, "statuses", sha]:
                return self._add_status(f"{owner}/{name}", sha, request.body)
        return NOT_FOUND

    def _add_status(self, repository: str, sha: str, body: Json) -> Reply:
        if repository in self.closed_repositories:
            return NOT_FOUND
        if sha in self.unknown_commits:
            return Reply(self._UNKNOWN_COMMIT, {"message": f"No commit found for SHA: {sha}"})
        if body.get("state") not in self._STATES or not _COMMIT.fullmatch(sha):
            return self._refuse(422, "Validation Failed")
        name, shown = (
            body.get("context", "default"),
            Shown(body["state"], body.get("description"), body.get("target_url")),
        )
        self.statuses.setdefault((sha, name.lower()), []).append(shown)
        self._note(sha, name, shown)
        status = {"id": next(self._ids), "sha": sha, **body}
        self.echoes.append((status | _sent_from(repository), "status"))
        return Reply(
            201, status if self._UNKNOWN_COMMIT == 422 else {"id": status["id"], "status": shown.state}
        )


def _sent_from(repository: str) -> Json:
    event = github.pull_request(repository=repository)
    return {"repository": event["repository"], "sender": event["sender"]}


@dataclass
class CheckRun:
    id: int
    repository: str
    fields: Json = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return bool(self.fields["status"] != "completed")

    @property
    def shown(self) -> Shown:
        title = self.fields.get("output", {}).get("title")
        return Shown(
            self.fields.get("conclusion") or self.fields["status"], title, self.fields.get("details_url")
        )

    def to_json(self) -> Json:
        return self.fields | {"id": self.id, "app": {"id": APP_ID}, "pull_requests": []}


class GitHubStatuses(GiteaStatuses):
    """Enterprise Server, with one App."""

    prefix = "/api/v3"
    _STATES = ("pending", "success", "failure", "error")
    _UNKNOWN_COMMIT = 422
    _CONCLUSIONS = ("success", "neutral", "skipped", "failure", "cancelled", "timed_out", "action_required")

    def __init__(self) -> None:
        super().__init__()
        self.check_runs: dict[int, CheckRun] = {}
        self.app_may_write = True
        self.installation_tokens: dict[str, float] = {}
        """Each with the time at which it expires."""

    @property
    def app_connection(self) -> Json:
        extra = {"app_id": APP_ID, "app_private_key": _app_key()[0]}
        return {"conn_type": "generic", "host": self.url, "extra": extra}

    def checks_of(self, sha: str, name: str = "airflow/preview") -> list[CheckRun]:
        runs = list(self.check_runs.values())
        return [run for run in runs if (run.fields["head_sha"], run.fields["name"]) == (sha, name)]

    def shows(self, sha: str, name: str = "airflow/preview") -> Shown | None:
        runs = self.checks_of(sha, name)
        return runs[-1].shown if runs else super().shows(sha, name)

    def open_ones(self) -> list[tuple[str, str]]:
        runs = (run.fields for run in list(self.check_runs.values()) if run.is_open)
        return [*super().open_ones(), *((run["head_sha"], run["name"]) for run in runs)]

    def press_rerun(
        self, sha: str, name: str = "airflow/preview", *, whole_suite: bool = False
    ) -> tuple[Json, str]:
        """Return the delivery that the press causes, and its event."""
        run = self.checks_of(sha, name)[-1]
        return self._suite_event(run, "rerequested") if whole_suite else self._run_event(run, "rerequested")

    def _run_event(self, run: CheckRun, action: str) -> tuple[Json, str]:
        return {"action": action, "check_run": run.to_json(), **_sent_from(run.repository)}, "check_run"

    def _suite_event(self, run: CheckRun, action: str) -> tuple[Json, str]:
        suite = {name: run.to_json().get(name) for name in ("head_sha", "conclusion", "app", "pull_requests")}
        return {
            "action": action,
            "check_suite": suite | {"id": 1},
            **_sent_from(run.repository),
        }, "check_suite"

    def _is_app(self, token: str) -> bool:
        try:
            claims = jwt.decode(token, _app_key()[1], ["RS256"], issuer=str(APP_ID))
        except jwt.PyJWTError:
            return False
        return bool(claims["exp"] - time.time() <= 600)

    def _route(self, request: Request, parts: list[str]) -> Reply:
        is_installation = self.installation_tokens.get(request.token, 0) > time.time()
        match request.method, parts:
            case "GET", ["repos", owner, name, "installation"] if self._is_app(request.token):
                is_closed = f"{owner}/{name}" in self.closed_repositories
                return NOT_FOUND if is_closed else Reply(200, {"id": 99, "app_id": APP_ID})
            case "POST", ["app", "installations", "99", "access_tokens"] if self._is_app(request.token):
                self.installation_tokens[token := f"stand-in-{uuid.uuid4().hex}"] = time.time() + 3600
                return Reply(201, {"token": token})
            case _ if request.token != TOKEN and not is_installation:
                return _BAD_CREDENTIALS
            case "POST", ["repos", owner, name, "statuses", sha]:
                return self._add_status(f"{owner}/{name}", sha, request.body)
            case _ if not (is_installation and self.app_may_write):
                return Reply(403, {"message": "Resource not accessible by integration"})
            case "GET", ["repos", _, _, "commits", sha, "check-runs"]:
                runs = self.checks_of(sha, request.query["check_name"])[::-1]
                listed = runs if request.query.get("filter") == "all" else runs[:1]
                return Reply(
                    200, {"total_count": len(listed), "check_runs": [run.to_json() for run in listed]}
                )
            case "POST", ["repos", owner, name, "check-runs"]:
                return self._write_check(CheckRun(next(self._ids), f"{owner}/{name}"), request.body)
            case "PATCH", ["repos", _, _, "check-runs", run_id] if int(run_id) in self.check_runs:
                return self._write_check(self.check_runs[int(run_id)], request.body)
        return NOT_FOUND

    def _add_status(self, repository: str, sha: str, body: Json) -> Reply:
        description, name = body.get("description", ""), body.get("context", "default")
        is_full = len(self.statuses.get((sha, name.lower()), ())) >= 1000
        if is_full or len(description) > 140 or max(description, default="") > "\uffff" or len(name) > 255:
            return self._refuse(422, "Validation Failed")
        return super()._add_status(repository, sha, body)

    def _write_check(self, run: CheckRun, body: Json) -> Reply:
        is_new, fields = not run.fields, {"status": "queued", **run.fields, **body}
        if fields.get("conclusion"):  # So a run that has completed stays so.
            fields["status"] = "completed"
        output = fields.get("output", {"title": "", "summary": ""})
        if (
            not fields.get("name")
            or not _COMMIT.fullmatch(fields.get("head_sha", ""))
            or fields["status"] not in ("queued", "in_progress", "completed")
            or (fields["status"] == "completed" and fields.get("conclusion") not in self._CONCLUSIONS)
            or not output.keys() >= {"title", "summary"}
            or len(output["summary"]) > 65535
        ):
            return self._refuse(422, "Validation Failed")
        run.fields, self.check_runs[run.id] = fields, run
        self._note(fields["head_sha"], fields["name"], run.shown)
        self.echoes += [self._run_event(run, "created")] * is_new
        if not run.is_open:
            self.echoes += [self._run_event(run, "completed"), self._suite_event(run, "completed")]
        return Reply(201 if is_new else 200, run.to_json())


@dataclass
class Job:
    id: int
    pipeline_id: int
    name: str
    shown: Shown


class Pipeline(NamedTuple):
    project: str
    sha: str
    ref: str


class GitLabStatuses(StatusHost):
    prefix = "/api/v4"
    _EVENTS = (("pending", "enqueue"), ("running", "run"), ("skipped", "skip"))
    _ILLEGAL = (
        ("pending", "pending"),
        ("running", "pending"),
        ("running", "running"),
        ("running", "skipped"),
    )

    def __init__(self) -> None:
        super().__init__()
        self.pipelines: dict[int, Pipeline] = {}
        self.jobs: list[Job] = []
        self.closed_projects: set[str] = set()

    def add_pipeline(self, project: str, sha: str, ref: str) -> int:
        self.pipelines[pipeline_id := next(self._ids)] = Pipeline(project, sha, ref)
        return pipeline_id

    def _jobs_of(self, sha: str, name: str) -> list[Job]:
        return [job for job in self.jobs if (self.pipelines[job.pipeline_id].sha, job.name) == (sha, name)]

    def shows(self, sha: str, name: str = "airflow/preview") -> Shown | None:
        return next((job.shown for job in reversed(self._jobs_of(sha, name))), None)

    def open_ones(self) -> list[tuple[str, str]]:
        jobs = (job for job in self.jobs if job.shown.state in ("pending", "running"))
        return [(self.pipelines[job.pipeline_id].sha, job.name) for job in jobs]

    def _route(self, request: Request, parts: list[str]) -> Reply:
        match request.method, parts:
            case _ if request.token != TOKEN:
                return Reply(401, {"message": "401 Unauthorized"})
            case "POST", ["projects", project, "statuses", sha]:
                is_closed = project in self.closed_projects
                return (
                    Reply(403, {"message": "403 Forbidden"})
                    if is_closed
                    else self._post(project, sha, request.body)
                )
            case "GET", ["projects", project, "repository", "commits", sha, "statuses"]:
                jobs = self._jobs_of(sha, request.query["name"])
                return Reply(
                    200, [self._to_json(j) for j in jobs if self.pipelines[j.pipeline_id].project == project]
                )
        return NOT_FOUND

    def _to_json(self, job: Job) -> Json:
        place = {"pipeline_id": job.pipeline_id, "ref": self.pipelines[job.pipeline_id].ref}
        return place | {"id": job.id, "name": job.name, "status": job.shown.state}

    def _post(self, project: str, sha: str, body: Json) -> Reply:
        state, name, ref = body.get("state"), body.get("name", "default"), body.get("ref")
        if state not in ("pending", "running", "skipped", "success", "failed", "canceled"):
            return self._refuse(400, "state does not have a valid value")
        if any(len(body.get(text, "")) > 255 for text in ("ref", "target_url", "description")):
            return self._refuse(400, "A field is too long")
        fitting = [i for i, one in self.pipelines.items() if one == (project, sha, ref or one.ref)]
        if "pipeline_id" in body and body["pipeline_id"] not in fitting:
            return Reply(404, {"message": "404 Pipeline for pipeline_id, sha and ref Not Found"})
        pipeline_id = (
            body.get("pipeline_id")
            or max(fitting, default=0)
            or self.add_pipeline(project, sha, ref or "main")
        )
        shown = Shown(state, body.get("description"), body.get("target_url"))
        same = (job for job in self._jobs_of(sha, name) if job.pipeline_id == pipeline_id)
        if not (job := next((job for job in same if job.shown.state in ("pending", "running")), None)):
            self.jobs.append(job := Job(next(self._ids), pipeline_id, name, shown))
        elif (job.shown.state, state) in self._ILLEGAL:
            event = dict(self._EVENTS)[state]
            return self._refuse(400, f"Cannot transition status via :{event} from :{job.shown.state}")
        job.shown = shown
        self._note(sha, name, shown)
        return Reply(201, self._to_json(job))

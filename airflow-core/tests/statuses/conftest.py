import contextlib
import itertools
import json
from datetime import UTC, datetime, timedelta

import pytest

from airflow_webhooks.core.connections.loading import build_webhook
from airflow_webhooks.core.connections.webhook import read_delivery
from airflow_webhooks.sdk import CommitStatus
from webhooks_devel import dags, github
from webhooks_devel.reporting import SteppedReporter
from webhooks_devel.status_hosts import GiteaStatuses, GitHubStatuses, GitLabStatuses


@pytest.fixture(autouse=True)
def served(conf_vars, connect):
    names = ("github", "gitlab", "gitea")
    conf_vars({("webhooks", "names"): ",".join(names), ("api", "base_url"): "http://127.0.0.1:8080/airflow"})
    for name in names:
        connect({"conn_type": "inbound_webhook", "password": github.SECRET}, f"webhook_{name}")


@pytest.fixture
def connect(monkeypatch):
    return lambda fields, conn_id="host": monkeypatch.setenv(
        f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(fields)
    )


def hold_to_githubs_schemas(request):
    from githubkit_schemas.v2026_03_10 import models
    from pydantic import TypeAdapter

    if "/statuses/" in request.path:
        choices = [models.ReposOwnerRepoStatusesShaPostBody]
    elif request.method == "PATCH":
        choices = [getattr(models, f"ReposOwnerRepoCheckRunsCheckRunIdPatchBodyAnyof{n}") for n in (0, 1)]
    else:
        choices = [getattr(models, f"ReposOwnerRepoCheckRunsPostBodyOneof{n}") for n in (0, 1)]
    model = choices[0 if request.body.get("status", "completed") == "completed" else 1]
    TypeAdapter(model).validate_python(request.body)
    assert request.body.keys() <= model.model_fields.keys()


@pytest.fixture
def make_host(connect):
    """A stand-in, and the connection ``host`` to it. No request may break its rules."""
    hosts = []
    with contextlib.ExitStack() as stack:

        def make(kind, conn_id="host"):
            made = {"gitlab": GitLabStatuses, "gitea": GiteaStatuses}.get(kind, GitHubStatuses)
            hosts.append(host := stack.enter_context(made()))
            connect(host.app_connection if kind == "app" else host.connection, conn_id)
            return host

        yield make
    for host in hosts:
        assert host.refused == []
        for request in host.requests if isinstance(host, GitHubStatuses) else ():
            if request.body:
                hold_to_githubs_schemas(request)


@pytest.fixture
def hub(make_host):
    return make_host("github")


@pytest.fixture
def app(make_host):
    return make_host("app")


@pytest.fixture
def lab(make_host):
    return make_host("gitlab")


@pytest.fixture
def reporter(session):
    made = SteppedReporter(session)
    yield made
    made.real.close()


class Play:
    """Pull requests, runs and the job, one step at a time. A letter stands for a commit."""

    def __init__(self, stage, scheduler, sync_dags, reporter):
        self.stage, self.scheduler, self.sync_dags, self.reporter = stage, scheduler, sync_dags, reporter
        began = datetime.now(UTC) - timedelta(hours=1)
        self.times = (began + timedelta(seconds=10 * n) for n in itertools.count())

    def dag(self, dag_id="preview", *, conn_id="host", name=None, **arguments):
        defaults = {
            "schedule": dags.LABELED | dags.SYNCHRONIZED,
            "webhook_status": CommitStatus(conn_id, name),
        }
        self.sync_dags(made := dags.preview(dag_id, **defaults | arguments))
        return made

    def send(self, action="labeled", commit="a", number=7, **fields):
        fields = {"updated_at": next(self.times), "label": "preview", "sha": commit * 40} | fields
        return self.stage.send(github.pull_request(action, number, **fields)).inbound_delivery_id

    def send_to(self, name, payload, event=None):
        webhook = build_webhook(name, github.SECRET, {})
        request = webhook.signed_request(json.dumps(payload).encode(), event=event)
        return self.stage.send(read_delivery(webhook, request, datetime.now(UTC))).inbound_delivery_id

    def merge_request(self, action="open", commit="a", source_project_id=5):
        request = {"iid": 7, "action": action, "source_branch": "change", "last_commit": {"id": commit * 40}}
        request |= {"source_project_id": source_project_id, "target_project_id": 5}
        request["updated_at"] = next(self.times).isoformat()
        project = {"id": 5, "path_with_namespace": "my-group/web"}
        return self.send_to(
            "gitlab", {"object_kind": "merge_request", "project": project, "object_attributes": request}
        )

    def go(self):
        self.scheduler.step()
        self.reporter.step()

    def start(self, *args, **fields):
        """Return the delivery's run, which its commit shows as running."""
        self.send(*args, **fields)
        self.go()
        return self.stage.runs()[-1]

    def end(self, run, state="success", *, reports=True):
        self.stage.put(run, {"deploy": "success", "e2e": state})
        self.scheduler.step()
        if reports:
            self.reporter.step()


@pytest.fixture
def play(stage, scheduler, sync_dags, reporter):
    return Play(stage, scheduler, sync_dags, reporter)


@pytest.fixture
def explain(session):
    """Returns a record's findings of one kind, by reason."""
    from airflow_webhooks.core.diagnostics.explain import explain_stored

    def explain(record_id, kind="status"):
        session.rollback()
        return {f.reason: f.message for f in explain_stored(record_id, session=session) if f.kind == kind}

    return explain

"""
The alerts and the dashboard in ``deploy/`` name only what Airflow's own StatsD client sends.

This file is among the tests of statuses because it needs their fixtures, besides those that all tests share.
"""

import json
import re
import socket
import threading
from collections import defaultdict
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
import yaml
from airflow._shared.observability.metrics import stats
from airflow.observability.metrics.stats_utils import get_stats_factory

from airflow_webhooks.core import background
from airflow_webhooks.core.db.tables import StartOutcome
from airflow_webhooks.core.ingress import refusals
from airflow_webhooks.core.ingress.endpoint import Endpoint
from airflow_webhooks.sdk import PerKey
from webhooks_devel import dags, github
from webhooks_devel.environment import ROOT

DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "prometheus" / "rules.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]


class Exporter:
    """Names datagrams as Prometheus's StatsD exporter does when no mapping applies to them."""

    def __init__(self, listening):
        self._socket = listening
        self._series = defaultdict(dict)

    def scrape(self):
        """Return each metric's values by their labels."""
        self._socket.sendto(b"end", self._socket.getsockname())
        datagrams = iter(lambda: self._socket.recv(4096).decode(), "end")
        for line in "\n".join(datagrams).splitlines():
            # Some of Airflow's own gauges are sampled, and have the rate as a last field.
            tagged, value, kind = re.fullmatch(r"(.+):(.+?)\|(\w+)(?:\|@[\d.]+)?", line).groups()
            name, *tags = tagged.split(",")
            name, labels = re.sub(r"\W", "_", name), frozenset(tuple(tag.split("=")) for tag in tags)
            if kind == "g":
                self._series[name][labels] = float(value)
            elif kind == "c":
                self._add(name, labels, float(value))
            else:
                self._series[name][labels | {("quantile", "0.99")}] = float(value) / 1000
                self._add(f"{name}_count", labels, 1)
        return dict(self._series)

    def _add(self, name, labels, value):
        self._series[name][labels] = self._series[name].get(labels, 0) + value

    def total(self, name):
        return sum(self.scrape().get(name, {}).values())


@pytest.fixture
def exporter(conf_vars, monkeypatch):
    """Has Airflow send its metrics here, with the settings of the Helm values."""
    configured = yaml.safe_load((DEPLOY / "helm" / "values.yaml").read_text())["config"]["metrics"]
    with socket.socket(type=socket.SOCK_DGRAM) as listening:
        listening.bind(("127.0.0.1", 0))
        listening.settimeout(30)
        host, port = listening.getsockname()
        options = configured | {"statsd_on": "True", "statsd_host": host, "statsd_port": str(port)}
        conf_vars({("metrics", name): value for name, value in options.items()})
        backend = get_stats_factory()()
        # Sampled metrics are always sent, so that no test depends on chance.
        monkeypatch.setattr("statsd.client.base.random", SimpleNamespace(random=lambda: 0))
        monkeypatch.setattr(stats, "_get_backend", lambda: backend)
        yield Exporter(listening)
        backend.statsd.close()


def send_gauges(session):
    session.commit()
    for job in background.configured_jobs():
        if job.on_every_scheduler:
            background.JobRunner(job, threading.Event()).run_if_due()


def wanted_labels(expression, legend):
    """Return the labels that a query selects or groups by, or that its text shows."""
    grouped = ",".join(re.findall(r"by \((.*?)\)", expression))
    selected = re.findall(r'(\w+)(?:=~?|!=)"', expression)
    return {*re.findall(r"\w+", grouped), *selected, *re.findall(r"{{ ?(?:\$labels\.)?(\w+)", legend)}


async def test_every_metric_and_label_that_a_rule_or_a_panel_names_is_sent(
    exporter, hub, play, scheduler, session, monkeypatch
):
    monkeypatch.setattr(refusals, "WRITE_INTERVAL_SECONDS", 3600)
    play.dag()
    play.sync_dags(dags.preview("debounced", webhook_runs=PerKey(debounce=timedelta(hours=1))))
    play.start()
    send_gauges(session)
    exporter.scrape()
    transport = httpx.ASGITransport(Endpoint(None))
    async with httpx.AsyncClient(transport=transport, base_url="http://airflow.test") as client:
        body, headers = github.sign(github.pull_request("closed", 7), "pull_request")
        assert (await client.post("/webhooks/github", content=body)).status_code == 401
        assert (await client.post("/webhooks/github", content=body, headers=headers)).status_code == 202
    scheduler.step(timers=True)
    scheduler.step()

    labels_of = {
        name: set.intersection(*({label for label, _ in labels} for labels in series))
        for name, series in exporter.scrape().items()
    }
    queries = [(rule["expr"], str(rule.get("annotations")), rule.get("record")) for rule in RULES]
    queries += [(one["expr"], one["legendFormat"], None) for panel in PANELS for one in panel["targets"]]
    for expression, legend, recorded in queries:
        names, wanted = re.findall(r"[\w:]*airflow_[\w:]+", expression), wanted_labels(expression, legend)
        assert names
        for name in names:
            assert wanted <= labels_of[name], expression
        if recorded:
            labels_of[recorded] = wanted or labels_of[names[0]]
    [reasons] = re.findall(r'reason=~"(.+?)"', str([rule["expr"] for rule in RULES]))
    assert set(reasons.split("|")) <= set(StartOutcome)


def test_failures_less_cancels_leaves_the_real_failures_while_a_teardown_runs(exporter, play, scheduler):
    def counts():
        names = ("webhooks_cancels", "webhooks_failed_by_cancel", "dagrun_duration_failed_count")
        return [exporter.total(f"airflow_{name}") for name in names]

    dag = dags.preview()
    dag.get_task("e2e").as_teardown(setups=dag.get_task("deploy"))
    dag.get_task("deploy") >> dags.Work(task_id="work", dag=dag) >> dag.get_task("e2e")
    play.sync_dags(dag)
    cancelled, failing = (play.start(number=number) for number in (7, 8))
    play.stage.put(cancelled, {"deploy": "success"})
    play.send("closed", number=7)
    scheduler.step(2)
    assert counts() == [1, 0, 0]
    play.stage.put(cancelled, {"e2e": "success"})
    scheduler.step(2)
    assert counts() == [1, 1, 1]
    play.stage.put(failing, {"deploy": "success", "work": "failed", "e2e": "success"})
    scheduler.step(2)
    assert counts() == [1, 1, 2]


def test_a_status_counts_as_failing_until_it_is_written(exporter, hub, play, session):
    def failing():
        send_gauges(session)
        return exporter.total("airflow_webhooks_failing_statuses")

    hub.unknown_commits.add("a" * 40)
    play.dag()
    play.start()
    assert failing() == 1
    hub.unknown_commits.clear()
    play.reporter.step(1000)
    assert failing() == 0

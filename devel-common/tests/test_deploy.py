"""What can be checked of ``deploy/`` without a cluster. ``test_metrics.py`` checks the metrics' names."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from webhooks_devel.environment import ROOT

DEPLOY = ROOT / "deploy"
VALUES = yaml.safe_load((DEPLOY / "helm" / "values.yaml").read_text())
OBJECTS = {one["kind"]: one for one in yaml.safe_load_all((DEPLOY / "helm" / "webhooks.yaml").read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]


def promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.ci_only
def test_each_alert_fires_when_it_should_and_is_explained():
    rules, cases = DEPLOY / "prometheus" / "rules.yaml", DEPLOY / "prometheus" / "rules.test.yaml"
    promtool("check", "rules", rules)
    promtool("test", "rules", cases)
    alerts = set(re.findall(r"alert: (\w+)", rules.read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", cases.read_text()))
    assert alerts == set(re.findall(r"(?m)^\| `([A-Z]\w+)`", (ROOT / "docs" / "monitoring.md").read_text()))


@pytest.mark.ci_only
def test_prometheus_can_parse_the_dashboards_queries(tmp_path):
    panels = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [one["expr"].replace("$__rate_interval", "5m") for panel in panels for one in panel["targets"]]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (file := tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", file)


def test_the_values_give_only_settings_that_exist():
    from airflow.configuration import conf

    from airflow_webhooks.core.provider import get_provider_info

    known = conf.configuration_description | get_provider_info()["config"]
    for section, options in VALUES["config"].items():
        assert options.keys() <= known[section]["options"].keys()


def test_the_values_name_an_airflow_that_the_package_supports():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [airflow] = [one for one in needs if one.name == "apache-airflow"]
    assert VALUES["airflowVersion"] in airflow.specifier
    assert VALUES["images"]["airflow"]["tag"].startswith(VALUES["airflowVersion"])


def test_the_ingress_leads_only_from_the_endpoints_path_to_the_webhook_process():
    from airflow.cli.cli_parser import get_parser

    command = get_parser().parse_args(CONTAINER["args"][1:])
    assert command.apps == "webhooks"
    [rule] = OBJECTS["Ingress"]["spec"]["rules"]
    [path] = rule["http"]["paths"]
    assert f"https://{rule['host']}" == VALUES["config"]["webhooks"]["public_url"]
    assert path["path"] == "/webhooks/"
    service = OBJECTS["Service"]
    [port] = service["spec"]["ports"]
    assert path["backend"]["service"] == {"name": service["metadata"]["name"], "port": {"name": port["name"]}}
    assert service["spec"]["selector"] == POD["metadata"]["labels"]
    assert CONTAINER["ports"] == [{"name": port["targetPort"], "containerPort": command.port}]


def test_the_webhook_process_has_the_charts_image_and_secrets_by_reference():
    assert CONTAINER["image"] == "{repository}:{tag}".format(**VALUES["images"]["airflow"])
    secrets = {one["name"]: one["valueFrom"]["secretKeyRef"]["name"] for one in CONTAINER["env"]}
    assert secrets["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] == VALUES["data"]["metadataSecretName"]
    assert secrets["AIRFLOW__CORE__FERNET_KEY"] == VALUES["fernetKeySecretName"]
    connections = [one for one in CONTAINER["env"] if one["name"].startswith("AIRFLOW_CONN_")]
    assert connections == VALUES["apiServer"]["env"] == VALUES["scheduler"]["env"]
    served = VALUES["config"]["webhooks"]["names"].upper().split(",")
    assert [one["name"] for one in connections] == [f"AIRFLOW_CONN_WEBHOOK_{name}" for name in served]

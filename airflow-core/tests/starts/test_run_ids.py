"""A run's id says what the run is about."""

import re

import pytest
from airflow.sdk import WebhookTopic
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_webhooks.core.starts.run_ids import LABEL_LENGTH, label_of
from webhooks_devel.dags import LABELED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request


def labels(stage):
    form = r"asset_triggered__(?:([\w.-]+):)?\d{4}-\d\d-\d\dT[\d:.]+\+00:00_\w{8}"
    return [re.fullmatch(form, run.run_id)[1] for run in stage.runs()]


@pytest.mark.parametrize(
    ("key", "label"),
    [
        ("my-org/web#41", "web-41"),
        ("group/subgroup/web!41", "web-41"),
        ("my-org/web:feature/login", "web-feature-login"),
        ("my-org/web@" + "0123456789" * 4, "web-012345678901"),
        ("my-org/web:v1.2..3", "web-v1.2-3"),
        ("my-org/café:größe", "cafe-gro-e"),
        ("my-org/a-repository-with-a-very-long-name#41", "with-a-very-long-name-41"),
        ("2027/01/04", "2027-01-04"),
        ("pi_3Mtw", "pi_3Mtw"),
        ("x" * 1000 + "#41", "x" * 21 + "-41"),
        ("注文", ""),
    ],
    ids=lambda value: value[:30],
)
def test_a_label_keeps_the_end_of_the_key(key, label):
    assert label_of(key) == label


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text() | st.text("a.-/#é\n", max_size=60))
def test_any_key_gives_a_short_label_that_airflow_takes(key):
    label = label_of(key)
    assert re.fullmatch(rf"[A-Za-z0-9_.-]{{0,{LABEL_LENGTH}}}", label)
    assert ".." not in label


def test_runs_about_one_key_have_its_label_and_ids_of_their_own(sync_dags, stage, scheduler):
    sync_dags(preview())
    for number, label in [(41, "a"), (41, "b"), (42, "a")]:
        stage.send(pull_request("labeled", number, label=label))
    scheduler.step()
    assert labels(stage) == ["web-41", "web-41", "web-42"]


@pytest.mark.parametrize(
    ("key", "label"),
    [(["sender", "number"], "ada-41"), (["sender", "$.action"], "ada"), ("$.action", "web-41")],
    ids=["attributes", "and a path", "a path alone"],
)
def test_a_topics_key_is_shown_but_for_what_is_read_from_the_payload(key, label, sync_dags, stage, scheduler):
    sync_dags(preview(schedule=WebhookTopic("github/*/pull_request/labeled", key=key)))
    stage.send(pull_request("labeled", 41, label="a", sender="ada"))
    scheduler.step()
    assert labels(stage) == [label]


@pytest.mark.parametrize("number", [42, pytest.param(41, marks=pytest.mark.airflow("3.3"))])
def test_a_shared_run_has_a_label_only_for_one_key(number, sync_dags, stage, scheduler):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    stage.send(pull_request("labeled", 41, label="a"))
    stage.send(pull_request("synchronize", number))
    scheduler.step(3)
    assert labels(stage) == ["web-41" if number == 41 else None]


def test_a_pattern_that_refuses_the_label_costs_no_run(sync_dags, stage, scheduler, conf_vars):
    conf_vars({("scheduler", "allowed_run_id_pattern"): r"^asset_triggered__\d{4}-"})
    sync_dags(preview())
    stage.send(pull_request("labeled", 41, label="a"))
    scheduler.step()
    assert labels(stage) == [None]

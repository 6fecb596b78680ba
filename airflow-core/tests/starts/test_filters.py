"""A topic's ``match`` belongs to the Dag, and a delivery that it turns away starts no run."""

import copy
from datetime import UTC, datetime
from unittest import mock

import pytest
from airflow.models.dagwarning import DagWarning
from airflow.sdk import Asset
from airflow.serialization.decoders import decode_asset_like
from airflow.serialization.encoders import encode_asset_like
from airflow.settings import dag_policy
from airflow.timetables.assets import AssetOrTimeSchedule
from airflow.timetables.simple import AssetTriggeredTimetable
from airflow.timetables.trigger import CronTriggerTimetable
from sqlalchemy import select

from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.sdk import Glob, Not, Range, WebhookMatch, WebhookTopic
from airflow_webhooks.shared.matching import Pattern
from webhooks_devel.dags import LABELED, preview
from webhooks_devel.github import pull_request, push
from webhooks_devel.stage import github_delivery


def labeled(**match):
    return WebhookTopic(LABELED.name, match=match)


def label(stage, number, **fields):
    return stage.send(pull_request("labeled", number, label="preview", **fields))


def numbers(stage, dag_id):
    return [int(run.consumed_asset_events[0].extra["attributes"]["number"]) for run in stage.runs(dag_id)]


def test_dags_filter_one_topic_each_in_their_way(sync_dags, stage, scheduler):
    schedules = {
        "ours": labeled(draft=False, fork=False, sender=Not(Glob("*[bot]"))),
        "either": labeled(draft=True) | labeled(**{"$.number": Range(min=4)}),
        "copied": copy.deepcopy(labeled(fork=True)),
        "all": LABELED,
        "by_name": Asset.ref(name=LABELED.name),
    }
    sync_dags(*(preview(dag_id, schedule=schedule) for dag_id, schedule in schedules.items()))
    scheduler.step(timers=True)
    for number, fields in enumerate(
        [{}, {"draft": True}, {"fork": True}, {"sender": "a[bot]", "draft": True}], 1
    ):
        label(stage, number, **fields)
    scheduler.step(2)
    every = [1, 2, 3, 4]
    assert [numbers(stage, dag_id) for dag_id in schedules] == [[1], [2, 4], [3], every, every]


def test_a_filter_holds_in_the_timetables_of_airflows_core(sync_dags, stage, scheduler):
    never = CronTriggerTimetable("0 0 29 2 *", timezone="UTC")
    schedules = {
        "or_time": AssetOrTimeSchedule(timetable=never, assets=[labeled(draft=False)]),
        "copied": copy.deepcopy(AssetTriggeredTimetable(labeled(draft=True) | labeled(number=3))),
        "either": AssetTriggeredTimetable(labeled(draft=True) | LABELED),
    }
    sync_dags(*(preview(dag_id, schedule=schedule) for dag_id, schedule in schedules.items()))
    for number in (1, 2, 3):
        label(stage, number, draft=number == 2)
    scheduler.step(2)
    assert [numbers(stage, dag_id) for dag_id in schedules] == [[1, 3], [2, 3], [1, 2, 3]]
    with pytest.raises(ValueError, match="two different filters"):
        dag_policy(preview(schedule=AssetTriggeredTimetable([labeled(draft=True), LABELED])))


class OwnTimetable(AssetTriggeredTimetable):
    def serialize(self):
        return {"on": encode_asset_like(self.asset_condition)}

    @classmethod
    def deserialize(cls, data):
        return cls(decode_asset_like(data["on"]))


def test_another_dags_filter_takes_nothing_from_a_plugins_timetable(sync_dags, stage, scheduler):
    plugins = {f"{__name__}.OwnTimetable": OwnTimetable}
    with mock.patch("airflow.plugins_manager.get_timetables_plugins", return_value=plugins):
        sync_dags(preview(schedule=OwnTimetable(LABELED)), preview("drafts", schedule=labeled(draft=True)))
        label(stage, 1)
        scheduler.step(2)
    assert numbers(stage, "preview") == [1]


@pytest.mark.parametrize("catchup", [False, True])
def test_what_a_filter_turned_away_joins_no_later_run(catchup, sync_dags, stage, scheduler):
    both = labeled(draft=False) & WebhookTopic("github/*/pull_request/opened")
    sync_dags(
        preview(schedule=both, catchup=catchup, start_date=datetime(2020, 1, 1, tzinfo=UTC)), preview("all")
    )
    label(stage, 1, draft=True)
    stage.send(pull_request("opened", 1))
    scheduler.step(2)
    assert stage.runs("preview") == []
    label(stage, 1)
    scheduler.step(2)
    [run] = stage.runs("preview")
    assert [event.extra["attributes"]["draft"] for event in run.consumed_asset_events] == ["false"] * 2


def test_a_changed_filter_counts_from_the_next_delivery(sync_dags, stage, scheduler):
    for number, schedule in enumerate([LABELED, labeled(draft=False), labeled(number=3), LABELED], 1):
        sync_dags(preview(schedule=schedule))
        label(stage, number, draft=True)
        scheduler.step()
    assert numbers(stage, "preview") == [1, 3, 4]


@pytest.mark.parametrize(("files", "outcome"), [(["dbt/a/b.sql"], "accepted"), (["docs/dbt/a"], "early")])
@pytest.mark.parametrize("store_payload", ["full", "none"])
def test_files_and_paths_are_tested_whatever_is_stored(files, outcome, store_payload, sync_dags, stage):
    match = {"files": Glob("dbt/**"), "$.commits[*].author.email": Glob("*@example.com")}
    sync_dags(preview(schedule=WebhookTopic("github/*/push", match=match)))
    assert stage.send(push(files=files), store_payload=store_payload).outcome == outcome


def test_only_filters_whose_equalities_hold_are_tested(sync_dags, stage):
    sync_dags(*(preview(f"d{n}", schedule=labeled(number=n), cancel_on=None) for n in range(1, 9)))
    with mock.patch.object(Pattern, "matches", autospec=True, side_effect=Pattern.matches) as tested:
        assert label(stage, 3).outcome == "accepted"
    assert tested.call_count == 1


def test_one_topic_cannot_be_joined_with_itself():
    with pytest.raises(ValueError, match="two different filters"):
        dag_policy(preview(schedule=labeled(draft=True) & labeled(draft=False)))


def test_explain_names_the_test_that_failed(sync_dags, stage, session):
    sync_dags(preview(schedule=labeled(draft=False, **{"$.pull_request.title": Glob("Fix*")})))
    delivery = github_delivery(pull_request("labeled", draft=True, title="Add a box"))
    predicted = explain_dry_run(delivery, session=session).findings
    recorded = explain_stored(stage.send(delivery).inbound_delivery_id, session=session)
    for findings in (predicted, recorded):
        [message] = [finding.message for finding in findings if finding.reason == "filter_differs"]
        for part in ("draft to be 'false'", "'true'", "title to be Glob('Fix*')", "'Add a box'"):
            assert part in message


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"schedule": WebhookTopic("github/my-org/web/pull_request/synchronise")}, "'synchronize'?"),
        ({"schedule": labeled(drafts=False)}, "'draft'?"),
        ({"schedule": labeled(files=Glob("dbt/**"))}, "not known to send any files"),
        ({"schedule": labeled(**{"pull_request.draft": False})}, "write '$.pull_request.draft'"),
        ({"schedule": WebhookTopic(LABELED.name, key="head_shaa")}, "'head_sha'?"),
        ({"cancel_on": WebhookMatch("github", match={"action": "close"})}, "'closed'?"),
        ({"cancel_on": WebhookMatch("github", match={"action": Not("close")})}, "'closed'?"),
        (
            {
                "schedule": WebhookTopic(LABELED.name, key="head_sha"),
                "cancel_on": WebhookMatch("github", key=["repository", "$.after"]),
            },
            "as many parts",
        ),
        (
            {
                "schedule": WebhookTopic("gitlab/my-org/web/push", key="repository"),
                "cancel_on": WebhookMatch("github", key="head_sha"),
            },
            "of the same kind",
        ),
    ],
)
def test_a_likely_mistake_is_a_warning_and_shows_in_check(
    arguments, advice, sync_dags, session, settings, monkeypatch
):
    settings(names="github")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    sync_dags(preview(**arguments))
    assert advice in session.scalars(select(DagWarning.message)).one()
    assert any(advice in result.message for result in check_installation(session=session))

"""A gate opens on what is true now, on every code host, in every order of arrival and without the payload."""

import itertools
import json
import random
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import pytest
from airflow.sdk import DAG
from sqlalchemy import delete, select, update

from airflow_webhooks.core.db.tables import inbound_delivery, inbound_wait, inbound_wait_count
from airflow_webhooks.core.deliveries.order import BEGINNING, Position, sender_time
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.sources.reports import reports_from_json, reports_to_json
from airflow_webhooks.core.waits.counting import Anchor, AnchoredGate
from airflow_webhooks.core.waits.standing import Count
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.core.waits.tallies import tally
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from airflow_webhooks.sdk.waits.gates import make_gate
from airflow_webhooks.shared.keys import Key
from webhooks_devel.dags import Work
from webhooks_devel.pull_requests import (
    BITBUCKET,
    BITBUCKET_SERVER,
    FIRST,
    GITEA,
    GITHUB,
    GITLAB,
    SECOND,
    START,
)
from webhooks_devel.senders import make_webhook, read, secret_of
from webhooks_devel.waits import Try

HOSTS = [GITHUB, GITEA, GITLAB, BITBUCKET, BITBUCKET_SERVER]
OPENS, FAILS, HOLDS = "until", "fail_on", None


class Story(NamedTuple):
    host: object
    gate: dict
    sent: list
    end: str | None
    has_commit: bool = True
    """Whether the run's own delivery names one."""


def checks(host, event, passed="success", failed=("failure", "timed_out"), key="head_sha", **more):
    def ending(conclusion):
        match = {"workflow": "test", "conclusion": conclusion}
        return WebhookMatch(host.source, events=[event], match=match, key=key)

    return {"until": ending(passed), "fail_on": ending(failed)} | more


def reviews(host, state="approved"):
    """The condition names only the one event that meets it."""
    event = read(host.source, *reversed(host.review("ana", state, 1)[1:])).description.event
    return WebhookMatch(host.source, events=[event], match={"review_state": state})


def check_stories():
    for name, for_each in (("", None), (" for each", {"workflow": ["test"]})):
        for title, story in check_stories_with(for_each=for_each).items():
            yield title + name, story


def check_stories_with(**more):
    def test(*given, **fields):
        return GITHUB.check("test", *given, **fields)

    def on(host, event, sent, end, **arguments):
        return Story(host, checks(host, event, **arguments, **more), sent, end)

    def runs(sent, end, **arguments):
        return on(GITHUB, "check_run", sent, end, **arguments)

    flow, pipeline, job, status = GITHUB.workflow, GITLAB.pipeline, GITLAB.job, BITBUCKET.status
    lab = {"failed": "failed"}
    bucket = {"passed": "SUCCESSFUL", "failed": "FAILED"}
    updated = "repo:commit_status_updated"
    return {
        "a namesake is under way": runs([test("success", 9, 1), test(None, 2, 2, suite=2)], HOLDS),
        "a namesake failed first": runs([test("success", 9, 2), test("failure", 5, 1, suite=2)], FAILS),
        "a namesake timed out": runs([test("success", 9, 2), test("timed_out", 5, 1, suite=2)], FAILS),
        "both namesakes pass": runs(
            [
                test(None, 2, 1),
                test("success", 9, 1),
                test(None, 2, 2, suite=2),
                test("success", 8, 2, suite=2),
            ],
            OPENS,
        ),
        "a rerun is under way": runs([test("success", 5, 1), test(None, 9, 2, sender="ben")], HOLDS),
        "a rerun is requested": runs(
            [test("success", 5, 1), test("success", 5, 1, action="rerequested")], HOLDS
        ),
        "a failure is to be rerun": runs(
            [test("failure", 5, 1), test("failure", 5, 1, action="rerequested")], HOLDS
        ),
        "a rerun passes": runs([test("failure", 5, 1), test(None, 6, 2), test("success", 9, 2)], OPENS),
        "the first attempt ends last": runs([test("success", 5, 2), test("timed_out", 9, 1)], OPENS),
        **{
            f"a superseded suite is {end}": runs(
                [test("success", 8, 2, 2, set_off=4), test(end, 9, 1)], OPENS
            )
            for end in ("cancelled", "timed_out")
        },
        "a later commit mends a pull request": runs(
            [test("failure", 9, 1), test("success", 8, 2, 2, set_off=4, sha=SECOND)], OPENS, key=None
        ),
        "two workflows share a name": on(
            GITHUB, "workflow_run", [flow("failure", 5, 1), flow("success", 9, 2, workflow_id=2)], FAILS
        ),
        "another workflow does not supersede": on(
            GITHUB,
            "workflow_run",
            [flow("timed_out", 9, 1), flow("success", 8, 2, workflow_id=2, set_off=5)],
            FAILS,
        ),
        "a workflow is rerun": on(
            GITHUB, "workflow_run", [flow("success", 5, 1), flow(None, 9, 1, 2)], HOLDS
        ),
        "a superseded workflow ends last": on(
            GITHUB, "workflow_run", [flow("success", 5, 2, set_off=3), flow("timed_out", 9, 1)], OPENS
        ),
        **{
            f"a status is pending again on {host.source}": on(
                host, "status", [host.status("success", 5), host.status("pending", 9)], HOLDS
            )
            for host in (GITHUB, GITEA)
        },
        "Gitea reruns a job": on(
            GITEA, "workflow_job", [GITEA.job("success", 2, 5), GITEA.job(None, 9)], HOLDS
        ),
        "Gitea's rerun passes": on(
            GITEA,
            "workflow_job",
            [GITEA.job("failure", 2, 5), GITEA.job(None, 7), GITEA.job("success", 7, 9)],
            OPENS,
        ),
        "a pipeline passes": on(
            GITLAB, "pipeline", [pipeline("running", 2, 1), pipeline("success", 5, 1)], OPENS, **lab
        ),
        "a pipeline is retried": on(
            GITLAB, "pipeline", [pipeline("success", 5, 1), pipeline("running", 9, 1, job=2)], HOLDS, **lab
        ),
        "a superseded pipeline ends last": on(
            GITLAB,
            "pipeline",
            [pipeline("success", 5, 2, set_off=3), pipeline("canceled", 9, 1)],
            OPENS,
            **lab,
        ),
        "two pipelines have the job": on(
            GITLAB, "build", [job("failed", 5, 1), job("success", 9, 2, 2)], FAILS, **lab
        ),
        "a job is retried": on(GITLAB, "build", [job("success", 5, 1), job("running", 9, 2)], HOLDS, **lab),
        "a superseded job ends last": on(
            GITLAB, "build", [job("success", 5, 2, 2, set_off=4), job("canceled", 9, 1)], OPENS, **lab
        ),
        "Bitbucket builds again": on(
            BITBUCKET, updated, [status("SUCCESSFUL", 5), status("INPROGRESS", 9, set_off=9)], HOLDS, **bucket
        ),
    }


def review_stories():
    for host in HOSTS:
        one, two = {"until": reviews(host)}, {"until": reviews(host), "for_each": {"sender": 2}}
        kept = two | {"keep_approvals": True}
        ana, ben, pushed = (
            host.review("ana", "approved", 10),
            host.review("ben", "approved", 12),
            host.new_commit(20),
        )
        later = [host.review(who, "approved", 30, SECOND) for who in ("ben", "ana")]
        withdrawn = host.withdrawal("ana", "approved", 10, 15)
        stories = {
            "two approve": Story(host, two, [ana, ben], OPENS),
            "approvals of two commits": Story(host, two, [ana, pushed, later[0]], HOLDS),
            "approvals are kept": Story(host, kept, [ana, pushed, later[0]], OPENS),
            "the run's commit stays approved": Story(host, two, [ana, ben, pushed, later[1]], OPENS),
            "a run without a commit goes by the newest": Story(host, one, [ana, pushed], HOLDS, False),
            "the newest is approved": Story(host, two, [ana, pushed, *later], OPENS, False),
            "one of two is withdrawn": Story(host, two, [ana, withdrawn, ben], HOLDS),
            "the only one is withdrawn": Story(host, one, [ana, withdrawn], HOLDS),
            "it is given again": Story(
                host, one, [ana, withdrawn, host.review("ana", "approved", 18)], OPENS
            ),
        }
        if host is not GITLAB:
            strict = two | {"fail_on": reviews(host, "changes_requested")}
            objection = host.review("cy", "changes_requested", 5)
            dropped = host.withdrawal("cy", "changes_requested", 5, 8)
            stories |= {
                "an objection was withdrawn": Story(host, strict, [objection, dropped], HOLDS),
                "the same without for_each": Story(
                    host, strict | {"for_each": None}, [objection, dropped], OPENS if host is GITEA else HOLDS
                ),
                "an objection stands": Story(host, strict | {"for_each": None}, [objection, ana], FAILS),
                "an approver objects": Story(
                    host, one, [ana, host.review("ana", "changes_requested", 15)], HOLDS
                ),
            }
        yield from ((f"{title} on {host.source}", story) for title, story in stories.items())
    kept = {"until": reviews(GITLAB), "for_each": {"sender": 2}, "keep_approvals": True}
    ana, ben, cy = (GITLAB.review(who, "approved", n) for who, n in (("ana", 10), ("ben", 30), ("cy", 31)))
    yield "GitLab resets", Story(GITLAB, kept, [ana, GITLAB.reset(20), ben], HOLDS)
    yield "two approve after a reset", Story(GITLAB, kept, [ana, GITLAB.reset(20), ben, cy], OPENS)
    for host in (GITHUB, BITBUCKET):
        changed_mind = [host.review("ana", "changes_requested", 5), host.review("ana", "approved", 10)]
        sent = [*changed_mind, host.withdrawal("ana", "changes_requested", 5, 15)]
        yield (
            f"an old objection is withdrawn on {host.source}",
            Story(host, {"until": reviews(host)}, sent, OPENS),
        )


def label_stories():
    for host in (GITHUB, GITEA, GITLAB):
        changes = [
            host.labels(*change) for change in (("", "a", 5), ("a", "", 10), ("", "b", 15), ("b", "ab", 20))
        ]
        for name in ("label", "labels"):
            gates = {
                "one": {"until": WebhookMatch(host.source, match={name: "a"})},
                "each": {"until": WebhookMatch(host.source), "for_each": {name: ["a", "b"]}},
            }
            for form, gate in gates.items():
                yield f"{form} {name} is removed on {host.source}", Story(host, gate, changes[:3], HOLDS)
                yield f"{form} {name} is put back on {host.source}", Story(host, gate, changes, OPENS)
    removal = WebhookMatch("github", match={"action": "unlabeled", "label": "a"})
    yield "a gate waits for a removal", Story(GITHUB, {"until": removal}, [GITHUB.labels("a", "", 5)], OPENS)


STORIES = dict([*check_stories(), *review_stories(), *label_stories()])


def described(sent):
    """As a record has it that keeps no payload."""
    about = read(sent.source, sent.payload, sent.event).description
    reports = reports_from_json(json.loads(json.dumps(reports_to_json(about.reports))))
    return replace(about, reports=reports, read_payload=lambda: None)


def judge(story, own, arrivals):
    """Return how a gate stands that registers after these arrivals."""
    gate, webhook, newest = make_gate(story.gate), story.host.source, BEGINNING
    places = []
    for number, about in enumerate(arrivals, 1):
        received_at = START + timedelta(hours=1, seconds=number)
        time = sender_time(about, received_at)
        newest = max(newest, time or newest)
        places.append(Position(time or newest, received_at, number, received_at))
    place, names = places[arrivals.index(own)], gate.conditions[0][1].key
    key = Key.of(own.facts, names) if names else own.correlation_key
    anchor = Anchor(key, place, webhook, place.happened_at, FIRST if story.has_commit else None)
    anchored = AnchoredGate(gate, (anchor,) * len(gate.conditions))
    said = [anchored.count(webhook, about, place) for about, place in zip(arrivals, places, strict=True)]
    stand = tally(gate, [count for count in said if isinstance(count, Count)])
    return stand.end, stand.has


@pytest.mark.parametrize("title", STORIES)
def test_a_story_ends_alike_in_every_order(title):
    story = STORIES[title]
    own, sent = described(story.host.opened()), list(map(described, story.sent))
    assert {judge(story, own, [own, *order])[0] for order in itertools.permutations(sent)} == {story.end}


def random_story(chance):
    """Return anything that a host could send in a minute, no two deliveries in one second."""
    host, seconds = chance.choice(HOSTS), sorted(chance.sample(range(2, 60), chance.randint(2, 8)))
    sent, more = [], {"lookback": chance.choice([0, 600])}
    if host in (GITHUB, GITLAB) and chance.random() < 0.6:
        for number, second in enumerate(seconds):
            suite, name = chance.randint(1, 3), chance.choice(["test", "test", "lint"])
            if host is GITHUB:
                ends = [None, chance.choice(["success"] * 5 + ["failure", "cancelled", "timed_out"])]
                attempt = [
                    host.check(name, end, 62 - second, number, suite, set_off=suite**2) for end in ends
                ]
            else:
                ends = ["running", chance.choice(["success"] * 5 + ["failed", "canceled"])]
                attempt = [host.job(end, 62 - second, number, suite, set_off=second) for end in ends]
            sent += attempt[: chance.choice([1, 2, 2, 2])]
        more["for_each"] = chance.choice([None, {"workflow": ["test"]}])
        event, failed = ("check_run", "failure") if host is GITHUB else ("build", "failed")
        return Story(host, checks(host, event, failed=failed, **more), sent, None)
    sha, given = FIRST, {}
    for second in seconds:
        who, step = chance.choice(["ana", "ben", "cy"]), chance.random()
        if step < 0.15 and sha == FIRST:
            sha = SECOND
            sent += [host.new_commit(second), *([host.reset(second)] if host is GITLAB else [])]
        elif step < 0.4 and who in given and sha == FIRST:
            sent.append(host.withdrawal(who, *given.pop(who), second))
        else:
            given[who] = chance.choice(["approved"] * 4 + ["changes_requested"]), second
            sent.append(host.review(who, *given[who], sha))
    more |= {"for_each": chance.choice([None, {"sender": 2}]), "keep_approvals": chance.random() < 0.3}
    gate = {"until": reviews(host), "fail_on": reviews(host, "changes_requested"), **more}
    return Story(host, gate, sent, None, chance.random() < 0.5)


def test_any_set_of_deliveries_is_judged_alike_in_every_order():
    ends = set()
    for seed in range(200):
        chance = random.Random(seed)
        story = random_story(chance)
        own, sent = described(story.host.opened()), list(map(described, story.sent))
        # With a lookback, the run's own delivery can arrive anywhere too.
        first, rest = ([], [own, *sent]) if story.gate["lookback"] else ([own], sent)
        found = {judge(story, own, first + chance.sample(rest, len(rest))) for _ in range(10)}
        assert len(found) == 1, seed
        ends.add(found.pop()[0])
    assert ends == {OPENS, FAILS, HOLDS}


@pytest.fixture
def play(sync_dags, stage, scheduler, settings, monkeypatch):
    """Starts a run for a story, and returns its task with a function that sends the deliveries."""

    def play(story, store_payload="none"):
        name = story.host.source
        settings(names=name)
        connection = {"conn_type": "inbound_webhook", "password": secret_of(name)}
        monkeypatch.setenv(f"AIRFLOW_CONN_WEBHOOK_{name.upper()}", json.dumps(connection))
        webhook = make_webhook(name, store_payload=store_payload)

        def send(*sent):
            return [stage.send(read(webhook, one.payload, one.event)) for one in sent]

        own = story.host.opened()
        with DAG("gated", schedule=WebhookTopic(max(described(own).topics(name), key=len))) as dag:
            Work(task_id="gate")
        sync_dags(dag)
        send(own)
        scheduler.step()
        stage.put(run := stage.runs()[0], {"gate": "running"})
        task = Try(stage.task_instances(run)[0].id)
        stage.session.commit()
        return task, send

    return play


def end_of(task):
    return task.event["ended_by"] if task.state == "scheduled" else None


def reasons(receipts, session):
    found = (explain_stored(receipt.inbound_delivery_id, session=session) for receipt in receipts)
    return [finding.reason for findings in found for finding in findings if finding.kind == "wait"]


@pytest.mark.parametrize(
    ("title", "said"),
    [
        ("a namesake is under way", ["gate_awaits_namesake", "gate_held"]),
        ("approvals of two commits on github", ["gate_counted", "wait_differs", "gate_other_commit"]),
        ("one of two is withdrawn on bitbucket", ["gate_superseded", "gate_withdrawn", "gate_counted"]),
        ("GitLab resets", ["gate_superseded", "gate_withdrawn", "gate_counted"]),
        ("each labels is removed on gitea", ["gate_label_removed", "gate_withdrawn", "gate_counted"]),
    ],
)
def test_records_without_payloads_hold_a_gate_and_explain_says_why(title, said, play, session):
    task, send = play(story := STORIES[title])
    receipts = send(*story.sent)
    assert end_of(task.register_gate(**story.gate).park()) is HOLDS
    assert reasons(receipts, session) == said


@pytest.mark.parametrize("host", [GITEA, BITBUCKET, BITBUCKET_SERVER], ids=lambda host: host.source)
def test_an_open_gate_hears_a_withdrawal_in_another_event(host, play):
    task, send = play(story := STORIES[f"one of two is withdrawn on {host.source}"])
    task.register_gate(**story.gate).park()
    send(*story.sent)
    assert end_of(task) is HOLDS
    send(host.review("cy", "approved", 40))
    assert [delivery["attributes"]["sender"] for delivery in task.event["deliveries"]] == ["ben", "cy"]


def test_a_check_that_began_before_the_run_is_waited_for(play, session):
    story = STORIES["a namesake is under way"]
    task, send = play(story)
    passed, begun = story.sent
    [receipt] = send(begun)
    earlier = dict.fromkeys(("received_at", "tiebreak_at", "happened_at"), START - timedelta(minutes=5))
    session.execute(update(inbound_delivery).filter_by(id=receipt.inbound_delivery_id).values(earlier))
    session.commit()
    task.register_gate(**story.gate).park()
    send(passed)
    assert end_of(task) is HOLDS
    assert send(GITHUB.check("test", "success", 20, 2, suite=2))[0].outcome == "resumed_wait"


def drop_reports(session):
    """Leave the records as they were stored before sources gave reports."""
    for row in session.execute(select(inbound_delivery.c.id, inbound_delivery.c.description)).all():
        earlier = {name: value for name, value in row.description.items() if name != "reports"}
        session.execute(update(inbound_delivery).filter_by(id=row.id).values(description=earlier))
    session.commit()


@pytest.mark.parametrize(
    ("title", "store_payload", "old"),
    [
        ("a namesake failed first", "full", 2),
        ("GitLab resets", "full", 3),
        ("a rerun passes", "none", 1),
        ("a rerun passes for each", "none", 3),
        ("a rerun is under way", "none", 1),
        ("approvals of two commits on github", "none", 3),
        ("the only one is withdrawn on github", "none", 1),
    ],
)
def test_records_from_before_reports_count(title, store_payload, old, play, session):
    task, send = play(story := STORIES[title], store_payload)
    send(*story.sent[:old])
    drop_reports(session)
    send(*story.sent[old:])
    assert end_of(task.register_gate(**story.gate).park()) == story.end


def outdate(session, counted):
    """Leave an open gate as it was stored before reports, and as the migration then marks it."""
    drop_reports(session)
    wait = session.execute(select(inbound_wait)).one()
    for anchor in wait.gate["anchors"]:
        del anchor["commit"]
    session.execute(update(inbound_wait).values(gate=wait.gate, recheck_at=wait.created_at))
    ids = [receipt.inbound_delivery_id for receipt in counted]
    session.execute(delete(inbound_wait_count).where(inbound_wait_count.c.inbound_delivery_id.not_in(ids)))
    session.execute(update(inbound_wait_count).values(bearing=None))
    session.commit()


def test_a_gate_that_was_open_across_the_upgrade_counts_only_its_commits_approvals(play, session):
    task, send = play(story := STORIES["two approve on github"], "full")
    task.register_gate(**story.gate).park()
    outdate(session, send(GITHUB.review("cy", "approved", 30, SECOND)))
    send(story.sent[0])
    assert end_of(task) is HOLDS
    assert send(story.sent[1])[0].outcome == "resumed_wait"
    assert [delivery["attributes"]["sender"] for delivery in task.event["deliveries"]] == ["ana", "ben"]


def test_the_sweep_opens_a_gate_that_a_superseded_attempt_held_before_the_upgrade(play, session):
    task, send = play(STORIES["a rerun passes"], "full")
    task.register_gate(**checks(GITHUB, "check_run", for_each={"workflow": ["test"]})).park()
    # Today's code would open the gate on these, so they are recorded while it does not listen.
    session.execute(update(inbound_wait).values(state="ended"))
    session.commit()
    send(GITHUB.check("test", "success", 5, 2), GITHUB.check("test", "cancelled", 9, 1))
    session.execute(update(inbound_wait).values(state="registered"))
    outdate(session, [])
    sweep_waits()
    assert end_of(task) == OPENS

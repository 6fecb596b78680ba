"""
Gates against a statement of their rules that shares no code with them, for any order of arrival.

These checks name no suite, so only their times tell attempts apart. See also ``test_gate_reports``.
"""

import random
from datetime import timedelta
from typing import NamedTuple

import pytest
from airflow._shared.timezones import timezone
from airflow.sdk import DAG

from airflow_webhooks.core.deliveries.order import Position, sender_time
from airflow_webhooks.core.runs.about import About
from airflow_webhooks.core.waits.anchors import anchor_in
from airflow_webhooks.core.waits.counting import Anchor, AnchoredGate
from airflow_webhooks.core.waits.standing import Count
from airflow_webhooks.core.waits.tallies import tally
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from airflow_webhooks.sdk.waits.gates import make_gate
from airflow_webhooks.shared.keys import Key
from webhooks_devel.dags import Work
from webhooks_devel.github import check_run, pull_request
from webhooks_devel.stage import github_delivery
from webhooks_devel.waits import Try

NAMES = ["lint", "test", "docs"]
CONCLUSIONS = ["success"] * 7 + ["failure", "skipped", "cancelled", None]
START = timezone.utcnow().replace(microsecond=0) - timedelta(hours=1)


class Sent(NamedTuple):
    name: str
    conclusion: str | None
    second: int
    """The run's own delivery happened in second 0."""
    is_ours: bool = True


OWN = Sent("own", None, 0)


class Story(NamedTuple):
    arrivals: list[Sent]
    registered_after: int
    for_each: list[str] | int | None
    ends: dict[str, str]
    lookback: int
    key: str | None
    has_about: bool
    """Then the gate counts by receipt from its run's queueing, which comes with the arrival of ``OWN``."""

    @classmethod
    def of(cls, seed):
        chance = random.Random(seed)
        arrivals = [
            Sent(
                chance.choice(NAMES),
                chance.choice(CONCLUSIONS),
                chance.randint(-3, 5),
                chance.random() < 0.85,
            )
            for _ in range(chance.randint(1, 9))
        ]
        arrivals.insert(own := chance.randint(0, min(3, len(arrivals))), OWN)
        enders = chance.sample([("failure", "fail_on"), ("skipped", "skip_on")], chance.randint(0, 2))
        return cls(
            arrivals,
            chance.randint(own + 1, len(arrivals)),
            chance.choice([None, ["lint", "test"], ["lint", "test"], 2]),
            dict([("success", "until"), *enders]),
            chance.choice([0, 0, 2]),
            chance.choice([None, "head_sha"]),
            seed % 3 == 2,
        )

    def arguments(self, number=1):
        conditions = {
            role: WebhookMatch("github", events=["check_run"], match={"conclusion": conclusion}, key=self.key)
            for conclusion, role in self.ends.items()
        }
        about = next(
            d.description
            for d, sent in zip(self.deliveries(number), self.arrivals, strict=True)
            if sent is OWN
        )
        key = about.attributes[self.key] if self.key else about.correlation_key.text
        return conditions | {
            "about": key if self.has_about else None,
            "for_each": self.for_each and {"workflow": self.for_each},
            "lookback": self.lookback * (600 if self.has_about else 1),
        }

    def deliveries(self, number):
        for n, sent in enumerate(self.arrivals):
            time, about = START + timedelta(seconds=sent.second), number + 10_000 * (not sent.is_ours)
            payload = check_run(sent.name, sent.conclusion, about, completed_at=time)
            if sent is OWN:
                payload = pull_request("labeled", about, label="go", updated_at=time)
            yield github_delivery(payload, delivery_id=f"{number} {n}")

    def expected(self):
        """Return after how many arrivals the gate ends, how, and the arrivals that stand then."""
        own = self.arrivals.index(OWN)
        for seen in range(self.registered_after, len(self.arrivals) + 1):
            newest = {}
            for n, sent in sorted(enumerate(self.arrivals[:seen]), key=lambda pair: pair[1].second):
                in_time = (sent.second, n) > (0, own) or 0 < self.lookback >= -sent.second
                if self.has_about:
                    in_time = n > own or self.lookback > 0
                # One that came too early meets nothing, and still outranks those that it overtook.
                if sent.is_ours and sent.conclusion:
                    newest.pop(sent.name, None)
                    newest[sent.name] = (n, self.ends.get(sent.conclusion) if in_time else None)
            if not self.for_each:
                newest = dict(zip([None], [said for said in newest.values() if said[1]][::-1], strict=False))
            wanted = self.for_each if isinstance(self.for_each, list) else [*NAMES, None]
            stand = {
                n: role for name, (n, role) in newest.items() if role and (role != "until" or name in wanted)
            }
            roles = list(stand.values())
            for end, needed in (("fail_on", 1), ("skip_on", 1), ("until", 2 if self.for_each else 1)):
                if roles.count(end) >= needed:
                    return seen, end, sorted(stand)
        return None


def by_the_rule(story):
    deliveries = list(story.deliveries(1))

    def position(n):
        received_at = START + timedelta(minutes=1, seconds=n)
        return Position(sender_time(deliveries[n].description, START) or START, received_at, n, received_at)

    own = story.arrivals.index(OWN)
    about, gate = deliveries[own].description, make_gate(story.arguments())
    key = Key.of(about.facts, (story.key,)) if story.key else about.correlation_key
    anchor = Anchor(key, position(own), "github", position(own).happened_at)
    anchored = AnchoredGate(gate, (anchor,) * len(gate.conditions))
    if story.has_about:
        anchored = anchor_in(About(()), gate, position(own).received_at, session=None)
    anchored = AnchoredGate.from_json(anchored.to_json())
    said = [anchored.count("github", d.description, position(n)) for n, d in enumerate(deliveries)]
    for seen in range(story.registered_after, len(said) + 1):
        stand = tally(gate, reversed([count for count in said[:seen] if isinstance(count, Count)]))
        if stand.end:
            return seen, stand.end, [count.position.inbound_delivery_id for count in stand.deciding]
    return None


def test_the_rule():
    stories = [Story.of(seed) for seed in range(400)]
    for story in stories:
        assert by_the_rule(story) == story.expected(), story
    assert {(s.expected() or [0, None])[1] for s in stories} == {None, "until", "fail_on", "skip_on"}


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.ci_only)])
def test_the_database(seeds, sync_dags, stage, scheduler):
    with DAG("gated", schedule=WebhookTopic("github/*/pull_request/labeled"), max_active_runs=100) as dag:
        Work(task_id="gate")
    sync_dags(dag)
    for seed in seeds:
        story, found, gate = Story.of(seed), None, None
        for seen, delivery in enumerate(story.deliveries(seed + 1), 1):
            stage.send(delivery)
            if story.has_about and story.arrivals[seen - 1] is OWN:
                scheduler.step()
            if seen == story.registered_after:
                scheduler.step()
                run = stage.runs()[-1]
                stage.put(run, {"gate": "running"})
                gate = Try(stage.task_instances(run)[0].id)
                stage.session.commit()
                gate.register_gate(**story.arguments(seed + 1)).park()
            if gate and not found and gate.state == "scheduled":
                event = gate.event
                found = (
                    seen,
                    event["ended_by"],
                    [int(d["delivery_id"].split()[1]) for d in event["deliveries"]],
                )
        assert found == story.expected(), story

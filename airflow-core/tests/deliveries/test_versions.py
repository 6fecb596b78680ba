"""Removing a version of an object cancels that version's run, and not the current one's."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest

from airflow_webhooks.core.deliveries.order import in_sequence
from airflow_webhooks.core.deliveries.versions import Numbered, renumber
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.senders import read, s3_record, sns_message, storage_message

PUT, DELETE, MARKER = "ObjectCreated:Put", "ObjectRemoved:Delete", "ObjectRemoved:DeleteMarkerCreated"
EXPIRE = "LifecycleExpiration:Delete"
START = datetime.now(UTC)


def change(second, name, version, source="s3"):
    record = s3_record("in/a.csv", name, f"{second:02X}", (START + timedelta(seconds=second)).isoformat())
    record["s3"]["object"]["versionId"] = version
    return read(source, {"Records": [record]} if source == "s3" else sns_message({"Records": [record]}))


def through_event_bridge(second, name, version):
    about = {"key": "in/a.csv", "version-id": version, "sequencer": f"{second:02X}"}
    detail = {"bucket": {"name": "lake"}, "object": about, "reason": "PutObject"}
    if name != PUT:
        detail["deletion-type"] = "Delete Marker Created" if name == MARKER else "Permanently Deleted"
    event = {"id": str(second), "source": "aws.s3", "time": (START + timedelta(seconds=second)).isoformat()}
    kind = "Object Created" if name == PUT else "Object Deleted"
    return read("s3", event | {"detail-type": kind, "detail": detail})


@pytest.mark.parametrize(
    ("make", "changes", "states"),
    [
        (change, [(2, PUT, "new"), (3, DELETE, "old")], ["running"]),
        (change, [(3, EXPIRE, "old"), (2, PUT, "new")], ["running"]),
        (change, [(2, PUT, "new"), (3, DELETE, "null")], ["running"]),
        (change, [(1, PUT, "old"), (2, PUT, "new"), (3, DELETE, "old")], ["failed", "running"]),
        (change, [(2, PUT, "new"), (3, DELETE, "new")], ["failed"]),
        (change, [(2, PUT, "new"), (3, MARKER, "marker")], ["failed"]),
        (change, [(2, PUT, None), (3, DELETE, None)], ["failed"]),
        (change, [(2, PUT, None), (3, DELETE, "null")], ["failed"]),
        (through_event_bridge, [(2, PUT, "new"), (3, DELETE, "old")], ["running"]),
        (through_event_bridge, [(2, PUT, "new"), (3, DELETE, "new")], ["failed"]),
        (lambda *what: change(*what, "sns"), [(2, PUT, "new"), (3, DELETE, "old")], ["running"]),
    ],
)
@pytest.mark.parametrize("key", [None, "object"])
def test_what_a_removal_cancels(settings, sync_dags, stage, scheduler, make, changes, states, key):
    deliveries = [make(*one) for one in changes]
    settings(names=(name := deliveries[0].webhook))
    removed = WebhookMatch(name, events=["ObjectRemoved", "LifecycleExpiration"], key=key)
    sync_dags(preview(schedule=WebhookTopic(f"{name}/lake/*/ObjectCreated"), cancel_on=removed))
    for delivery in deliveries:
        stage.send(delivery)
        scheduler.step(2)
    assert stage.run_states() == states


def test_cloud_storage_prunes_an_old_generation_alike(settings, sync_dags, stage, scheduler):
    settings(names="pubsub")
    removed = WebhookMatch("pubsub", events=["OBJECT_DELETE"])
    sync_dags(preview(schedule=WebhookTopic("pubsub/lake/*/OBJECT_FINALIZE"), cancel_on=removed))
    for event, generation, state in [
        ("FINALIZE", 5, "running"),
        ("DELETE", 4, "running"),
        ("DELETE", 5, "failed"),
    ]:
        stage.send(read("pubsub", storage_message(f"OBJECT_{event}", generation)))
        scheduler.step(2)
        assert stage.run_states() == [state]


def places_after(arrivals):
    known = []
    for number, about in enumerate(arrivals):
        new = Numbered(
            about.sequence, about.attributes, (about.occurred_at, START + timedelta(minutes=number))
        )
        known.append(new._replace(place=in_sequence(new.place, *renumber(new, known))))
    return {(one.version, one.is_removal): one.place for one in known}


@pytest.mark.parametrize("removed", ["a", "b", "c", "ab", "az"])
def test_in_any_order_of_arrival_a_removal_follows_its_version_and_precedes_the_current(removed):
    changes = [(PUT, version) for version in "abc"] + [(DELETE, version) for version in removed]
    abouts = [change(second, *one).description for second, one in enumerate(changes, 1)]
    for arrivals in itertools.permutations(abouts):
        places = places_after(arrivals)
        for version in removed:
            assert version == "z" or places[version, False] < places[version, True]
            assert version == "c" or places[version, True] < places["c", False]

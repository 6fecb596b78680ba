"""``Prefix``, and the arguments of ``PerKey`` for markers and groups."""

from datetime import timedelta

import pytest

from airflow_webhooks.shared.keys import Key, check_key
from airflow_webhooks.shared.matching import Facts
from airflow_webhooks.shared.per_key import PerKey, Schedule, WebhookRuns
from airflow_webhooks.shared.predicates import Glob, Not
from airflow_webhooks.shared.prefixes import Prefix


@pytest.mark.parametrize(
    ("value", "segments", "part"),
    [("a/b/c.csv", 2, "a/b"), ("a/b", 2, "a/b"), ("a", 2, None), ("a/", 2, None), ("/", 1, None)],
)
@pytest.mark.parametrize("name", ["object", "$.name"])
def test_a_prefix_is_the_first_segments(name, value, segments, part):
    names = check_key(["bucket", Prefix(name, segments)])
    facts = Facts("e", {"bucket": "lake", "object": value}, read_payload=lambda: {"name": value})
    key = Key.of(facts, names)
    assert (key and key.parts) == (part and ("lake", part))
    assert check_key(list(names)) == names
    assert not key or (part in key.text) == (name == "object")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Prefix("object", 0), "from 1 to 32"),
        (lambda: Prefix(2, "object"), "such as Prefix"),
        (lambda: check_key(Prefix("$..a", 1)), "Use only names"),
        (lambda: PerKey(until={}), "Give a match"),
        (lambda: PerKey(until=Glob("**/_SUCCESS")), "Give a match"),
        (lambda: PerKey(until={"object": None}), "In PerKey's until"),
        (lambda: PerKey(until={"object": "a"}, overlap="latest"), "Use 'allow' or 'queue'"),
        (lambda: PerKey(group=""), "Give a name"),
        (lambda: PerKey(group=["a"]), "Give a name"),
    ],
)
def test_a_mistake_says_how_to_mend_it(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_stored_form_has_until_and_group_only_if_they_are_set():
    schedule = Schedule(False, (("name", "a"),))
    until = {"object": Glob("**/_SUCCESS"), "size": Not(1)}
    runs = WebhookRuns(PerKey(until=until, group="g", max_delay=timedelta(hours=1)), schedule)
    plain = WebhookRuns(PerKey(), schedule)
    assert [WebhookRuns.from_json(one.to_json()) for one in (runs, plain)] == [runs, plain]
    assert runs.to_json().keys() - plain.to_json().keys() == {"until", "group"}

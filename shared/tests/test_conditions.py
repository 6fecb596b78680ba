import copy

import pytest

from airflow_webhooks.shared.conditions import CancelOn, SerializedWebhookMatch
from airflow_webhooks.shared.keys import CorrelationKey
from airflow_webhooks.shared.match_index import file_pattern
from airflow_webhooks.shared.matching import validate_match

CLOSED = SerializedWebhookMatch.checked(
    "github", validate_match(["pull_request"], {"action": "closed"}), "pr", None
)
ANY = SerializedWebhookMatch.checked("github", validate_match(None, None), None, None)
STORED = {
    "conditions": [
        {
            "webhook": "github",
            "events": ["pull_request"],
            "match": {"action": ["closed"]},
            "correlation_key_conf": "pr",
        },
        {"webhook": "github", "events": None, "match": {}, "correlation_key_conf": None},
    ],
    "dag": [0],
    "tasks": [{"task_ids": ["a", "b"], "conditions": [0, 1], "cancel_state": "skipped"}],
}


def test_the_stored_form_is_fixed():
    both = (frozenset({ANY, CLOSED}), "skipped")
    cancel_on = CancelOn(frozenset({CLOSED}), {"b": both, "a": both})
    assert cancel_on.to_json() == STORED
    assert CancelOn.from_json(STORED) == cancel_on


def test_stored_digests_are_fixed():
    assert CLOSED.digest == "1f58c071a64effaa30606b92a4e1f2d5"
    assert file_pattern("github", CLOSED.pattern) == (
        ("action", "event"),
        {"89a09d4c764860f678c2018fdc21d364"},
    )
    assert CorrelationKey("My-Org/Web#7").digest == "6fbf48fe36f3cc28708d4fddb69c919f"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data.update(unless=[1]),
        lambda data: data["conditions"][0].update(unless={"merged": ["true"]}),
        lambda data: data["conditions"][0].pop("match"),
        lambda data: data["conditions"][0].update(events="push"),
        lambda data: data["tasks"][0].update(cancel_state="success"),
        lambda data: data["tasks"][0].update(task_ids=[""]),
        lambda data: data.update(dag=[-1]),
        lambda data: data.update(tasks=None),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(spoil):
    data = copy.deepcopy(STORED)
    spoil(data)
    with pytest.raises(ValueError, match=r"cancel_on|events"):
        CancelOn.from_json(data)


def test_a_key_ignores_letter_case_in_its_path_alone():
    key = CorrelationKey("Org/Web:Main", caseless_prefix=len("Org/Web"))
    assert [key.is_in_conf(text) for text in ("org/web:Main", "org/web:main", "Org/Web")] == [
        True,
        False,
        False,
    ]

import enum
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_webhooks.shared import match_index
from airflow_webhooks.shared.match_index import MAX_KEYS_PER_PATTERN, file_pattern, lookup_keys
from airflow_webhooks.shared.matching import Facts, Miss, validate_match
from airflow_webhooks.shared.predicates import MatchError

# Few names and values, so that patterns and deliveries often meet.
names = st.sampled_from(["action", "label", "repository", "event"])
texts = st.sampled_from(["a", "A", "b", "42", "true", "é", ""])
values = texts | st.integers(41, 43) | st.booleans()
events = st.none() | st.lists(st.sampled_from(["a", "A", "b"]), min_size=1)
matches = st.dictionaries(names, values | st.lists(values, min_size=1))
attributes = st.dictionaries(names.filter(lambda name: name != "event"), texts | st.lists(texts))
event = st.sampled_from(["a", "A", "b"])


def listed(value):
    return value if isinstance(value, list) else [value]


def spelled(value):
    return {True: "true", False: "false"}[value] if isinstance(value, bool) else str(value)


@given(events, matches, event, attributes)
def test_a_pattern_matches_when_every_name_has_a_wanted_value(events, match, event, attributes):
    held = attributes | {"event": event}
    expected = (events is None or event in events) and all(
        any(spelled(value) in listed(held.get(name, [])) for value in listed(wanted))
        for name, wanted in match.items()
    )
    assert validate_match(events, match).matches(Facts(event, attributes)) == expected


@given(events, matches, st.randoms())
def test_patterns_written_differently_are_equal(events, match, random):
    def rewritten(items):
        return random.sample(items * 2, len(items) * 2)

    other = {name: rewritten([spelled(v) for v in listed(match[name])]) for name in rewritten(list(match))}
    first, second = validate_match(events, match), validate_match(events and tuple(rewritten(events)), other)
    assert (first, hash(first)) == (second, hash(second))
    assert validate_match(**first.to_json()) == first


@given(events, matches, event, attributes, st.sets(names))
def test_the_index_finds_every_pattern_that_matches(events, match, event, attributes, caseless):
    pattern = validate_match(events, match)
    shape, filed = file_pattern("github", pattern)
    found = bool(filed & lookup_keys("github", [shape], event, attributes, list))
    assert found >= pattern.matches(Facts(event, attributes, caseless))
    assert not filed & lookup_keys("gitlab", [shape], event, attributes, list)


def test_the_index_passes_over_a_pattern_that_differs_in_any_attribute():
    shape, filed = file_pattern("github", validate_match(["x"], {"number": [1, 2], "action": "closed"}))
    assert filed & lookup_keys("github", [shape], "x", {"number": "2", "action": "closed"}, list)
    assert not filed & lookup_keys("github", [shape], "x", {"number": "3", "action": "closed"}, list)


def test_a_pattern_with_many_combinations_is_filed_under_few_keys_and_still_found():
    many = list(range(100))
    shape, filed = file_pattern("github", validate_match(None, {"a": many, "b": many, "c": many}))
    assert len(filed) <= MAX_KEYS_PER_PATTERN
    assert filed & lookup_keys("github", [shape], "x", {"a": "1", "b": "2", "c": "3"}, list)


@given(events, st.lists(matches, max_size=4), event, attributes)
def test_reading_the_patterns_finds_what_trying_every_combination_does(events, matches, event, attributes):
    patterns = [validate_match(events, match) for match in matches]
    filings = [file_pattern("github", pattern) for pattern in patterns]
    shapes, filed = {shape for shape, _ in filings}, {key for _, keys in filings for key in keys}
    tried = lookup_keys("github", shapes, event, attributes, list)
    with mock.patch.object(match_index, "MAX_KEYS_PER_SHAPE", 0):
        assert lookup_keys("github", shapes, event, attributes, lambda: patterns) == tried & filed


def test_letter_case_counts_except_where_the_sender_ignores_it():
    pattern = validate_match(None, {"repository": "my-org/WEB", "label": "Bug"})
    held = {"repository": "My-Org/Web", "label": "bug"}
    assert pattern.misses(Facts("x", held, {"repository"})) == [Miss("label", ("Bug",), ("bug",))]


def test_a_string_enum_stands_for_its_value():
    action = enum.Enum("Action", {"CLOSED": "closed"}, type=str)
    assert validate_match([action.CLOSED], {"action": action.CLOSED}) == validate_match(
        ["closed"], {"action": "closed"}
    )


@pytest.mark.parametrize(
    ("events", "match", "advice"),
    [
        ("push", None, r"Write events=\['push'\]"),
        ([], None, "leave events out"),
        ([""], None, "Give event names"),
        ([1], None, "Give event names"),
        ({"push": 1}, None, "must be a list"),
        (None, "closed", "must be a dict"),
        (None, {1: "a"}, "attribute names"),
        (None, {"a": []}, "leave 'a' out"),
        (None, {"a": None}, "leave 'a' out"),
        (None, {"a": 1.0}, "as an integer or a string"),
        (None, {"a": {"b": 1}}, "Attributes are flat"),
        (None, {"a": [["b"]]}, "Attributes are flat"),
        (None, {"a": "b\0"}, "Remove it"),
        (None, {"a": "\ud83d"}, "Remove it"),
    ],
)
def test_a_mistake_is_refused_with_how_to_mend_it(events, match, advice):
    with pytest.raises(MatchError, match=advice):
        validate_match(events, match)

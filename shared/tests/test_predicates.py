"""Globs, ranges, presence and negation, on attributes and on paths."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_webhooks.shared.match_index import file_pattern, lookup_keys
from airflow_webhooks.shared.matching import Facts, Pattern, validate_match
from airflow_webhooks.shared.predicates import Glob, MatchError, Not, Present, Range

PAYLOAD = {
    "size": 120,
    "ratio": 0.5,
    "draft": False,
    "nothing": None,
    "labels": {"app.kubernetes.io/name": "web"},
    "tags": ["a", "b"],
    "commits": [{"email": "ann@example.com"}, {"email": "bob@example.org"}],
}


def holds(name, wanted, *, for_start=False, **attributes):
    known = {"branch", "files", "sender", "repository"}
    facts = Facts("push", attributes, {"repository"}, attributes.pop("cut", ()), known, lambda: PAYLOAD)
    return validate_match(None, {name: wanted}).matches(facts, for_start=for_start)


@pytest.mark.parametrize(
    ("name", "wanted", "expected"),
    [
        ("$.size", 120, True),
        ("$.size", Range(min=120), True),
        ("$.size", Range(max=119.5), False),
        ("$.ratio", Range(0, 1), True),
        ("$.draft", False, True),
        ("$.draft", Range(0, 1), False),
        ("$.draft", Present(), True),
        ("$.nothing", Present(), False),
        ("$.nothing", Not("x"), True),
        ("$.missing.deeper", Not(Present()), True),
        ("$.labels", Present(), True),
        ("$.labels['app.kubernetes.io/name']", "web", True),
        ("$.tags", "b", True),
        ("$.tags[0]", "b", False),
        ("$.tags", Not(["b", "c"]), False),
        ("$.commits[*].email", Glob("*.org"), True),
        ("$.commits[-1].email", ["x", Glob("ann@*")], False),
    ],
)
def test_a_path_is_tested_on_the_payload(name, wanted, expected):
    assert holds(name, wanted) is expected


def fits(pattern, text):
    """The rule for globs, by plain recursion."""
    if not pattern:
        return not text
    if pattern[0] != "*":
        return bool(text) and pattern[0] in ("?", text[0]) and fits(pattern[1:], text[1:])
    rest = pattern.removeprefix("*").removeprefix("*")
    reach = text if pattern.startswith("**") else text.partition("/")[0]
    return any(fits(rest, text[cut:]) for cut in range(len(reach) + 1))


@given(
    st.text("ab/*?[.é", min_size=1, max_size=6).filter(lambda p: "***" not in p),
    st.text("ab/[.é\n", max_size=6),
)
def test_only_stars_and_the_question_mark_are_special(pattern, text):
    assert holds("branch", Glob(pattern), branch=text) == fits(pattern, text)


def test_a_glob_does_not_backtrack():
    assert not holds("branch", Glob("**a" * 200 + "b"), branch="a" * 100_000)


def test_a_glob_ignores_case_where_the_sender_does():
    assert holds("repository", Glob("my-org/*"), repository="My-Org/Web")
    assert not holds("branch", Glob("release/*"), branch="Release/1")


def test_a_not_holds_without_a_value_but_not_on_what_is_unknown():
    assert holds("sender", Not("bot"))
    assert not holds("sendr", Not("bot"))
    assert not holds("files", Not(Glob("docs/**")), files=["a"], cut={"files"}, for_start=True)
    assert not validate_match(None, {"$.a": Not("x")}).matches(Facts("push", {}))


def test_files_that_are_cut_short_start_a_run_and_cancel_none():
    cut = {"files": ["a"], "cut": {"files"}}
    assert holds("files", Glob("dbt/**"), for_start=True, **cut)
    assert not holds("files", Glob("dbt/**"), **cut)
    assert not holds("files", Glob("dbt/**"), for_start=True, files=["a"])


texts = st.sampled_from(["a", "A", "a/b", "7", "true", "f" * 40, "f" * 12])
positive = (
    texts
    | st.integers(6, 7)
    | st.booleans()
    | st.sampled_from([Glob("a*"), Glob("**b"), Range(min=7), Range(max=6), Present()])
)
value = positive | st.builds(Not, st.lists(positive, min_size=1, max_size=2))
attribute = st.sampled_from(["action", "repository", "head_sha", "files"])
matches = st.dictionaries(
    attribute | st.sampled_from(["event", "$.x", "$.x[*]"]),
    st.lists(value, min_size=1, max_size=3),
    max_size=3,
)
held = texts | st.lists(texts, min_size=1, max_size=3)


@settings(max_examples=400)
@given(matches, texts, st.dictionaries(attribute, held), held, st.sets(attribute), st.booleans())
def test_the_index_agrees_with_the_plain_matcher(match, event, attributes, x, cut, for_start):
    pattern = validate_match(None, match)
    facts = Facts(event, attributes, {"repository"}, cut & {"files"}, None, lambda: {"x": x})
    shape, filed = file_pattern("github", pattern)
    is_found = bool(filed & lookup_keys("github", [shape], event, attributes, list))
    stored = Pattern.from_json(**pattern.to_json())
    plainly = pattern.matches(facts, for_start=for_start)
    assert (is_found and stored.matches(facts, for_start=for_start)) == plainly
    assert bool(pattern.misses(facts, for_start=for_start)) != plainly


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: {"$.a[": 1}, "Write it like"),
        (lambda: {"$..a": 1}, "only names, indexes and"),
        (lambda: {"$.a[?@.b]": 1}, "put the test in the value"),
        (lambda: {"$.a[1:2]": 1}, "a slice"),
        (lambda: {"a": Glob("")}, "such as 'release/"),
        (lambda: {"a": Glob(["a", "b"])}, "list several Globs"),
        (lambda: {"a": Glob("a/***")}, "three stars"),
        (lambda: {"a": Range()}, "needs min= or max="),
        (lambda: {"a": Range(2, 1)}, "Swap"),
        (lambda: {"a": Range("1")}, "takes numbers"),
        (lambda: {"a": Range(float("nan"))}, "takes numbers"),
        (lambda: {"a": Present}, "Call it"),
        (lambda: {"a": Not([])}, "is empty"),
        (lambda: {"a": Not(Not(1))}, "Leave out both"),
    ],
)
def test_a_mistake_is_refused_with_how_to_mend_it(make, advice):
    with pytest.raises(MatchError, match=advice):
        validate_match(None, make())

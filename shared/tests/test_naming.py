import re
import unicodedata
from urllib.parse import unquote

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from airflow_webhooks.shared.naming import (
    check_webhook_name,
    offered_topics,
    readable,
    spell,
    topic_from_name,
    topic_from_parts,
)

segments = st.text("aB1 /é🚀\uff0f\t.", max_size=6)


def test_a_delivery_offers_every_scope_with_every_prefix():
    assert offered_topics("github", "a/b", [("push", "main")]) == [
        "github/a/b/push",
        "github/a/*/push",
        "github/*/push",
        "github/a/b/push/main",
        "github/a/*/push/main",
        "github/*/push/main",
    ]


def test_without_a_path_there_is_no_scope():
    assert offered_topics("jobs", None, [("done",), ("done", "x")]) == ["jobs/done", "jobs/done/x"]


def test_a_blank_segment_ends_the_kind():
    assert offered_topics("w", None, [("dé ", " ", "x")]) == ["w/d%C3%A9"]


def test_a_caseless_path_is_offered_in_lower_case_too_but_not_its_kind():
    offered = offered_topics("github", "Org/Web", [("Go",)], caseless_path=True)
    assert {"github/Org/Web/Go", "github/org/web/Go", "github/org/*/Go"} < set(offered)
    assert "github/org/web/go" not in offered


@given(st.text() | st.text("%2F5C3A9/é"))
def test_spelling_gives_printable_ascii_and_loses_nothing(text):
    spelled = spell(text)
    assert all(" " <= c <= "~" for c in spelled)
    decoded = re.sub("(%([0189A-F][0-9A-F]|2[5F]|7F))+", lambda escapes: unquote(escapes[0]), spelled)
    assert unicodedata.normalize("NFC", decoded) == unicodedata.normalize("NFC", text.strip(" \t\r\n"))


@pytest.mark.parametrize("text", ["100%", "50%20", "a / b", "feature/x", "needs: review"])
def test_a_name_in_ascii_stays_as_it_is(text):
    assert spell(text) == text


@pytest.mark.parametrize(
    ("one", "other"), [("\u212aey", "Key"), ("go/", "go"), ("%C3%A9", "é"), ("a//b", "a/b")]
)
def test_lookalikes_stay_apart(one, other):
    assert spell(one) != spell(other)


@given(st.none() | segments, st.lists(segments, min_size=1, max_size=3))
def test_a_topic_made_of_a_deliverys_parts_is_one_that_it_offers(path, kind):
    assume(all(map(spell, kind)) and (not path or path.strip("/ \t")))
    assert topic_from_parts("w", path, kind) in offered_topics("w", path, [kind])


@given(st.none() | segments, st.lists(segments, min_size=1, max_size=3))
def test_every_offered_name_can_be_copied_into_a_dag(path, kind):
    for name in offered_topics("w", path, [kind]):
        assert topic_from_name(name) == topic_from_name(readable(name)) == name


@pytest.mark.parametrize(
    "typed", [" github/a/b/issues/labeled/café\n", "/github/a/b/issues/labeled/cafe\u0301/"]
)
def test_a_name_as_people_type_it_is_spelled_as_deliveries_do(typed):
    assert topic_from_name(typed) == "github/a/b/issues/labeled/caf%C3%A9"


@pytest.mark.parametrize(
    "name",
    [
        "github",
        "GitHub/a/push",
        "github/a//push",
        "github/a/b/*",
        "github/*/*/push",
        "w/" + "x" * 1500,
    ],
)
def test_a_name_that_no_delivery_offers_is_refused(name):
    with pytest.raises(ValueError, match=r"No delivery offers|not a webhook name|at most 1,300"):
        topic_from_name(name)


@pytest.mark.parametrize(
    ("path", "kind"),
    [("*/web", ["push"]), ("org/w*", ["push"]), ("/", ["push"]), ("*", ["push", "*"]), ("*", [""])],
)
def test_parts_that_no_delivery_offers_are_refused(path, kind):
    with pytest.raises(ValueError, match=r"'\*'|is empty"):
        topic_from_parts("github", path, kind)


@pytest.mark.parametrize("name", ["", "-a", "A", "a b", "a\n", "a" * 65, "other", None])
def test_a_bad_webhook_name_is_refused(name):
    with pytest.raises(ValueError, match="webhook name"):
        check_webhook_name(name)

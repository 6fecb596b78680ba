import json
from urllib.parse import urlencode

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_webhooks.core.sources import payloads
from airflow_webhooks.core.sources.fields import time_at
from airflow_webhooks.core.sources.payloads import KEPT_DEPTH, MAX_DEPTH, parse_json
from airflow_webhooks.core.sources.request import MalformedError, Request
from webhooks_devel import github
from webhooks_devel.senders import MOMENT

awkward_text = st.text('\0\ud83d\udfff"\\[]{}_u05fé😀', max_size=8) | st.sampled_from(
    ["__classname__", "__version__", "__data__", "__id__", "__type", "__var", "__var_", "dict"]
)
awkward_json = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (r'"a\u0000b"', "a\ufffdb"),
        (r'"cut \ud83d"', "cut \ufffd"),
        (r'"\ud83d\ude00 😀"', "😀 😀"),
        (r'"a\\u0000b"', r"a\u0000b"),
        ("9" * 30, "9" * 30),
        ("9" * 5000, "9" * 5000),
        (str(2**64 - 1), 2**64 - 1),
        (str(2**64), str(2**64)),
        (str(-(2**63)), -(2**63)),
        (str(-(2**63) - 1), str(-(2**63) - 1)),
        (
            "[NaN, Infinity, -Infinity, 1e999, 1e30, 1.5e3]",
            ["NaN", "Infinity", "-Infinity", "1e999", "1e30", 1500.0],
        ),
        ("1e30", "1e30"),
        (r'{"a\u0000": 1, "a\ud83d": 2}', {"a\ufffd": 1, "a\ufffd_1": 2}),
        ('{"__type": "dict", "__var": 1}', {"__type": "dict", "__var_": 1}),
        (r'{"_\u005Fclassname__": 1}', {"__classname___": 1}),
        (r'{"\u005f_id__": 1, "__typename": 2}', {"__id___": 1, "__typename": 2}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_carried_is_mended(sent, kept):
    assert parse_json(f'{{"value": {sent}}}'.encode()) == {"value": kept}


@given(awkward_json)
def test_airflows_serializers_carry_any_parsed_payload_unchanged(value):
    from airflow.sdk.serde import deserialize, serialize

    payload = parse_json(json.dumps({"value": value}).encode())
    assert deserialize(serialize(payload)) == payload
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(payload)) == payload
    assert parse_json(json.dumps(payload, allow_nan=False, ensure_ascii=False).encode()) == payload


@given(awkward_json)
def test_the_quick_path_gives_what_the_thorough_one_does(value):
    document = json.dumps({"value": value}).encode()
    assert parse_json(document) == payloads._parse_and_mend(document)


def test_an_ordinary_payload_takes_the_quick_path(monkeypatch):
    monkeypatch.delattr(payloads, "_parse_and_mend")
    payload = github.pull_request(padded=True, title='Quote "[x]" \\ 😀')
    assert parse_json(json.dumps(payload).encode()) == payload


@given(
    st.sampled_from([KEPT_DEPTH, KEPT_DEPTH + 1, MAX_DEPTH, MAX_DEPTH + 1]), st.text('"\\[]{}', max_size=6)
)
def test_depth_is_counted_exactly_whatever_strings_hold(depth, text):
    value = kept = text
    for level in reversed(range(depth)):
        value, kept = ([text, inner] if level % 2 else {text: inner} for inner in (value, kept))
        kept = json.dumps(kept) if level == KEPT_DEPTH else kept
    document = json.dumps(value).encode()
    if depth <= MAX_DEPTH:
        assert parse_json(document) == kept
    else:
        with pytest.raises(MalformedError, match=f"more than {MAX_DEPTH} levels"):
            parse_json(document)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (b"", "empty"),
        (b'{"a": ', "not valid JSON. Expecting value: line 1 column 7"),
        (b'{"a": "\xe9"}', "not valid UTF-8, at byte 7"),
        (b"[]", "not an object"),
        (b"null", "not an object"),
        (b"[" * 200_000, "levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused_with_its_cause(document, cause):
    with pytest.raises(MalformedError, match=cause):
        parse_json(document)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_read(encoding):
    assert parse_json('{"a": "é"}'.encode(encoding)) == {"a": "é"}


@given(st.binary() | st.text("%=+&~ \r\n_3D").map(str.encode), st.sampled_from(["", "=~"]))
def test_a_form_gives_back_its_payload_field(document, unescaped):
    assert Request({}, urlencode({"payload": document, "x": 1}, safe=unescaped).encode()).document == document


@pytest.mark.parametrize("shift", range(3))
def test_a_large_form_keeps_the_escapes_between_its_slices(shift):
    document = b"x" * shift + "é".encode() * 50_000
    assert Request({}, urlencode({"payload": document}).encode()).document == document


def test_a_form_with_a_stray_percent_sign_is_refused():
    with pytest.raises(MalformedError, match="URL-encode"):
        _ = Request({}, b'payload={"a":"100% sure"}').document


@pytest.mark.parametrize(
    "spelling",
    [
        "2026-03-04T05:06:07Z",
        "2026-03-04T14:06:07+09:00",
        "2026-03-04T05:06:07.000+0000",
        "2026-03-04 05:06:07 UTC",
        "2026-03-04 00:06:07 -0500",
        "2026-03-04T05:06:07",
        1772600767,
        1772600767000,
        "1772600767.000000",
    ],
)
def test_times_as_senders_write_them(spelling):
    assert time_at({"at": spelling}, "at") == MOMENT
    assert time_at({"at": spelling}, "at").utcoffset().total_seconds() == 0


@pytest.mark.parametrize(
    "value", [None, "", "soon", True, 0, 10**18, "9" * 400, [], "0001-01-01T00:00:00+09:00"]
)
def test_what_is_no_time_gives_none(value):
    assert time_at({"at": value}, "at") is None


def test_the_deepest_payload_fits_mysql_as_a_resumed_tasks_argument():
    from airflow.serialization.serialized_objects import BaseSerialization

    payload = parse_json(b'{"a":' * MAX_DEPTH + b"1" + b"}" * MAX_DEPTH)
    stored = json.dumps(BaseSerialization.serialize({"event": {"delivery": {"payload": payload}}}))
    assert stored.count("{") < 100

import itertools
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_webhooks.core.ui.drawing import CARD_WIDTH, place_moments
from airflow_webhooks.core.ui.wording import duration

moments = st.timedeltas(timedelta(0), timedelta(days=30)).map(datetime(2026, 1, 1, tzinfo=UTC).__add__)


@given(st.sets(moments, min_size=1, max_size=8).map(sorted), st.sets(moments, max_size=12))
def test_the_axis_keeps_the_order_and_no_cards_overlap(pinned, others):
    pixels = place_moments(pinned, others)
    along = [pixels[moment] for moment in sorted({*pinned, *others})]
    assert along == sorted(along)
    assert along[0] >= CARD_WIDTH / 2
    assert all(pixels[later] - pixels[earlier] > CARD_WIDTH for earlier, later in itertools.pairwise(pinned))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0 ms"), (0.042, "42 ms"), (1, "1 s"), (2.34, "2.3 s"), (750, "12 min"), (259200, "3 d")],
)
def test_durations_are_short(seconds, text):
    assert duration(timedelta(seconds=seconds)) == text

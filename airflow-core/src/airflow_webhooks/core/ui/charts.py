"""A webhook's last day and week as stacked bars, by outcome and refusal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from airflow_webhooks.core.deliveries.counts import counts_by_hour
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.feed import count_deliveries
from airflow_webhooks.core.diagnostics.refusals import refusals_by_hour

if TYPE_CHECKING:
    from airflow_webhooks.core.rest_api.access import Viewer

REFUSED = "refused"
HEIGHT = 64
COUNTED = 1000
"""Up to this, a number in the legend is exact. So its cost does not grow with the week's deliveries."""
_LEAST_HEIGHT = 2  # Or one refusal among thousands of deliveries would not show.
_SERIES = [*map(str, Outcome), REFUSED]


class Segment(NamedTuple):
    series: str
    requests: int
    y: float
    height: float


class Bar(NamedTuple):
    hours_ago: int
    """Of its start, from the start of the present hour."""
    segments: list[Segment]


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    totals: dict[str, int]
    peak: int
    height: int = HEIGHT


class Total(NamedTuple):
    """A number in the legend. Its link lists the deliveries from ``since`` on."""

    text: str
    since: datetime


class Activity(NamedTuple):
    day: Chart
    week: Chart
    legend: dict[str, tuple[Total, Total]]
    """By outcome, for the day and for the week."""


def read_activity(webhooks: Collection[str], viewer: Viewer) -> dict[str, Activity]:
    counted = counts_by_hour(webhooks, teams=viewer.teams, session=viewer.session)
    hours = {name: {hour: Counter(of.get(name, {})) for hour, of in counted.items()} for name in webhooks}
    for refused in refusals_by_hour(
        list(filter(viewer.hears_all_of, webhooks)), min(counted), session=viewer.session
    ):
        if refused.hour in counted:
            hours[refused.webhook][refused.hour][REFUSED] += refused.requests
    starts = sorted(counted)[-24], min(counted)
    activity = {}
    for name, by_hour in hours.items():
        day, week = _chart(list(by_hour.values())[-24:], 1), _chart(list(by_hour.values()), 6)
        activity[name] = Activity(day, week, _legend(name, (day, week), starts, viewer))
    return activity


def _legend(
    webhook: str, charts: tuple[Chart, Chart], starts: tuple[datetime, datetime], viewer: Viewer
) -> dict[str, tuple[Total, Total]]:
    """The bars do not follow replays and cleaning, so the feed is asked for the numbers that link to it."""
    listed = count_deliveries(
        webhook, starts[1], starts[0], limit=COUNTED + 1, teams=viewer.teams, session=viewer.session
    )

    def total(outcome: str, span: int) -> Total:
        count, charted = listed[outcome][span], charts[span].totals.get(outcome, 0)
        estimate = f"about {charted:,}" if charted > COUNTED else f"over {COUNTED:,}"
        return Total(f"{count:,}" if count <= COUNTED else estimate, starts[span])

    shown = (one for one in _SERIES if one in listed and (listed[one][1] or one in charts[1].totals))
    return {outcome: (total(outcome, 0), total(outcome, 1)) for outcome in shown}


def _chart(hours: Sequence[Counter[str]], per_bar: int) -> Chart:
    sums = {
        start: sum(hours[start : start + per_bar], Counter[str]()) for start in range(0, len(hours), per_bar)
    }
    peak, totals = max(counts.total() for counts in sums.values()), sum(hours, Counter[str]())
    return Chart(
        [Bar(len(hours) - 1 - start, _stack(counts, peak)) for start, counts in sums.items()],
        {series: totals[series] for series in _SERIES if totals[series]},
        peak,
    )


def _stack(counts: Counter[str], peak: int) -> list[Segment]:
    heights = {name: max(HEIGHT * counts[name] / peak, _LEAST_HEIGHT) for name in _SERIES if counts[name]}
    scale = HEIGHT / max(HEIGHT, sum(heights.values()))
    segments, y = [], float(HEIGHT)
    for name, height in heights.items():
        y -= height * scale
        segments.append(Segment(name, counts[name], round(y, 2), round(height * scale, 2)))
    return segments

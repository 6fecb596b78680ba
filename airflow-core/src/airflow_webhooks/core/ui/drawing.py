"""
Laying out a timeline. Nothing here touches the database.

A pull request stays open for days and a cancel takes milliseconds, so the axis keeps the order of moments
and shrinks long gaps. Positions along it are percentages, and positions down the page are pixels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_webhooks.core.rest_api.deliveries import Delivery
    from airflow_webhooks.core.rest_api.effects import Effect
    from airflow_webhooks.core.ui.attempts import Span
    from airflow_webhooks.core.ui.lanes import Lane

# The style sheet has the same heights.
HEAD_HEIGHT, RUN_HEIGHT, TASK_HEIGHT = 108, 48, 32
CARD_WIDTH = 148

_PIN_SPACING = (CARD_WIDTH + 12, 300)
_MARGIN = CARD_WIDTH / 2 + 12
_PIXELS_PER_LOG_SECOND = 60


@dataclass(frozen=True)
class Row:
    lane: Lane
    y: int
    """Of its middle."""
    bars: list[tuple[float, float, Span]]
    """From, to, and what the bar stands for."""


@dataclass(frozen=True)
class Mark:
    effect: Effect
    x: float
    y: int


@dataclass(frozen=True)
class Pin:
    delivery: Delivery
    x: float
    marks: list[Mark]


@dataclass(frozen=True)
class Drawing:
    width: int
    """The least at which no cards overlap."""
    height: int
    rows: list[Row]
    pins: list[Pin]
    gaps: list[tuple[float, timedelta]]
    """Between each two pins: the middle, and the time that passed."""
    hidden_runs: int

    axis_y = HEAD_HEIGHT - 14
    card_width = CARD_WIDTH


def draw(
    deliveries: Sequence[Delivery], effects: Sequence[Effect], lanes: Sequence[Lane], now: datetime
) -> Drawing:
    """``deliveries`` are oldest first."""
    spans = [[(s.start, max(s.end or now, s.start), s) for s in lane.spans] for lane in lanes]
    moments = {moment for of_lane in spans for start, end, _ in of_lane for moment in (start, end)}
    moments |= {effect.at for effect in effects}
    pinned = _strictly_rising([delivery.received_at for delivery in deliveries])
    pixels = place_moments(pinned, moments)
    width = max(pixels.values()) + _MARGIN
    x_of = {moment: round(100 * x / width, 2) for moment, x in pixels.items()}

    rows, bottom = [], HEAD_HEIGHT
    for lane, of_lane in zip(lanes, spans, strict=True):
        height = TASK_HEIGHT if lane.task_id else RUN_HEIGHT
        bars = [(x_of[start], x_of[end], span) for start, end, span in of_lane]
        rows.append(Row(lane, bottom + height // 2, bars))
        bottom += height

    marks = [Mark(effect, x_of[effect.at], row.y) for effect in effects if (row := _row_of(effect, rows))]
    pins = [
        Pin(d, x_of[moment], [m for m in marks if m.effect.inbound_delivery_id == d.inbound_delivery_id])
        for d, moment in zip(deliveries, pinned, strict=True)
    ]
    gaps = [((x_of[a] + x_of[b]) / 2, b - a) for a, b in itertools.pairwise(pinned)]
    drawn = {(lane.dag_id, lane.run_id) for lane in lanes}
    hidden = {(e.dag_id, e.run_id) for e in effects if e.run_deleted or (e.dag_id, e.run_id) not in drawn}
    return Drawing(math.ceil(width), bottom + 8, rows, pins, gaps, len(hidden))


def _row_of(effect: Effect, rows: Sequence[Row]) -> Row | None:
    def place(of: Effect | Lane) -> tuple[object, ...]:
        return of.dag_id, of.run_id, of.task_id, of.map_index, of.loop_pass and of.loop_pass.number

    return (
        None if effect.run_deleted else next((row for row in rows if place(row.lane) == place(effect)), None)
    )


def _strictly_rising(times: Sequence[datetime]) -> list[datetime]:
    return list(itertools.accumulate(times, lambda before, t: max(t, before + timedelta(microseconds=1))))


def place_moments(pinned: Sequence[datetime], others: Collection[datetime]) -> dict[datetime, float]:
    """Give each moment a pixel, in order, with room for a card at each pinned one."""
    moments = sorted({*pinned, *others})
    cuts = [0, *(moments.index(moment) for moment in pinned), len(moments) - 1]
    pixels = {moments[0]: _MARGIN}
    for number, (first, last) in enumerate(itertools.pairwise(cuts)):
        stretch = moments[first : last + 1]
        steps = [math.log1p((b - a).total_seconds()) for a, b in itertools.pairwise(stretch)]
        least = _PIN_SPACING[0] if 0 < number < len(pinned) else 0
        length = min(max(sum(steps) * _PIXELS_PER_LOG_SECOND, least), _PIN_SPACING[1])
        for moment, so_far in zip(stretch[1:], itertools.accumulate(steps), strict=True):
            pixels[moment] = pixels[stretch[0]] + length * so_far / sum(steps)
    return pixels

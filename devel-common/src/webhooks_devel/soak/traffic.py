"""What happens to the pull requests, and in which order the deliveries of it are sent."""

from __future__ import annotations

import random
from dataclasses import dataclass

# A word that is no action is a label, and starts the Dag of that name.
CLOSED, PUSHED, APPROVED = "closed", "synchronize", "approved"
ACTIONS = (CLOSED, PUSHED, APPROVED)

# The stories of pull requests, by weight. No story leaves a race between a run's own end and its cancel.
_STORIES = {
    "instant": 6,
    "instant synchronize synchronize closed": 8,
    "instant approved synchronize instant closed": 4,
    "idle closed": 6,
    "idle synchronize synchronize approved closed": 14,
    "idle synchronize idle closed": 3,
    "idle closed idle synchronize closed": 3,
    "idle closed idle": 2,
    "idle synchronize": 2,
    "synchronize idle approved": 2,
    "synchronize synchronize approved closed": 14,
    "work synchronize": 2,
    "closed work": 1,
    "work closed": 3,
    "gate approved": 3,
    "closed gate synchronize approved": 1,
    "gate closed": 2,
    "gate synchronize": 1,
}
_ENDLESS = "work closed"


@dataclass(frozen=True)
class Event:
    """``id`` rises with the event's time. ``endless`` work ends only by a cancel."""

    id: int
    pull_request: int
    what: str
    endless: bool = False


@dataclass(frozen=True)
class Delivery:
    """An ``insistent`` one is sent until it is acknowledged, and any other once."""

    event: Event
    id: str
    server: int
    insistent: bool


def event_of(delivery_id: str) -> int:
    return int(delivery_id.partition(".")[0])


def plan(seed: int, count: int) -> list[Delivery]:
    """Return at least ``count`` deliveries. The first pull requests tell each story once."""
    chance = random.Random(seed)
    placed: list[tuple[float, Delivery]] = []
    stories = [*_STORIES, *chance.choices(list(_STORIES), list(_STORIES.values()), k=count)]
    for number, story in enumerate(stories):
        if len(placed) >= count:
            break
        # Places are counted in deliveries.
        place = chance.uniform(0, count)
        overtaking = chance.random() < 0.25
        for what in story.split():
            event = Event(len(placed), number, what, story == _ENDLESS)
            place += chance.uniform(0, 2) if chance.random() < 0.2 else chance.uniform(0, 250)
            at = place - chance.uniform(0, 400) * overtaking
            # Endless work that nobody cancels would keep its worker for good.
            insistent = event.endless or chance.random() < 0.6
            placed.append((at, Delivery(event, f"{event.id}.0", chance.randrange(2), insistent)))
            while chance.random() < 0.2:
                # A copy comes at the same moment or later, under the same id or as a replay under another.
                copy_id = f"{event.id}.{chance.choice([0, 0, len(placed)])}"
                later = chance.choice([0, chance.uniform(0, 500)])
                placed.append((at + later, Delivery(event, copy_id, chance.randrange(2), False)))
    return [delivery for _, delivery in sorted(placed, key=lambda pair: pair[0])]

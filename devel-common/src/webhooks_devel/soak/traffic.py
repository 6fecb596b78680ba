"""What happens to the pull requests and orders, and in which order the deliveries of it are sent."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

# A word that is no action starts the Dag of that name. At GitHub it is a label.
CLOSED, PUSHED, APPROVED, SECONDED = "closed", "synchronize", "approved", "seconded"
# The shop's. A filter turns away a sample, which is a small order, and a credit, which is a small refund.
ORDER, SAMPLE, REFUNDED, CREDITED = "order", "sample", "refunded", "credited"
OF_THE_SHOP = (ORDER, SAMPLE, REFUNDED, CREDITED)
ACTIONS = (CLOSED, PUSHED, APPROVED, SECONDED, SAMPLE, REFUNDED, CREDITED)
PER_KEY = ("debounce", "queue", "latest", "replace", "skip")
REPORTS_THROUGH = {
    **dict.fromkeys(("instant", "work", "debounce", "replace"), "app"),
    **dict.fromkeys(("gate", "queue", "latest", "skip"), "token"),
}
"""The Dags that write statuses, each with its connection."""

# The stories, by weight. No story leaves a race between a run's own end and its cancel.
# A word after "..." is sent once the run's task is at work.
_STORIES = {
    "instant": 4,
    "instant synchronize synchronize closed": 5,
    "instant approved synchronize instant closed": 3,
    "idle closed": 6,
    "idle synchronize synchronize approved closed": 10,
    "idle synchronize idle closed": 3,
    "idle closed idle synchronize closed": 3,
    "idle closed idle": 1,
    "idle synchronize": 1,
    "synchronize idle approved": 1,
    "synchronize synchronize approved closed": 8,
    "work synchronize": 1,
    "closed work": 0.5,
    "work closed": 1,
    "work ...closed": 1.5,
    "gate approved": 1.5,
    "closed gate synchronize approved": 0.5,
    "gate closed": 1,
    "gate synchronize": 0.5,
    "order credited refunded": 5,
    "sample order order refunded": 3,
    "order refunded order credited": 1,
    "sample credited refunded": 2,
    "debounce debounce debounce debounce debounce": 3,
    "queue queue queue": 3,
    "latest latest latest latest": 3,
    "replace replace replace closed": 3,
    "replace closed replace replace": 1,
    "skip skip skip": 1,
    "skip skip closed": 1,
    "quorum approved seconded": 1,
    "seconded quorum approved approved": 0.5,
    "quorum seconded closed": 0.5,
    "parent closed": 0.5,
    "parent ...closed": 1,
}
_ENDLESS = ("work closed", "work ...closed", "parent closed", "parent ...closed")
_LONGEST_GAP = 250
_LONGEST_ARRAY = 5


@dataclass(frozen=True)
class Event:
    """``id`` rises with the event's time. ``endless`` work ends only by a cancel."""

    id: int
    subject: int  # A pull request or an order.
    what: str
    endless: bool = False


@dataclass(frozen=True)
class Delivery:
    """One request. An ``insistent`` one is sent until it is acknowledged, and any other once."""

    events: tuple[Event, ...]
    id: str
    server: int
    insistent: bool = False
    listed: bool = False  # GitHub lists it, so recovery can ask for it.
    dropped: bool = False  # It never gets to a server.
    cue: int | None = None  # The event whose task has to be at work first.


def commit_of(event: Event) -> str:
    """Under ``PerKey`` each delivery brings a new commit. Otherwise a pull request keeps its first."""
    return f"{event.subject:020x}{event.id + 1 if event.what in PER_KEY else 0:020x}"


def event_of(delivery_id: str) -> int:
    return int(delivery_id.partition(".")[0])


def plan(seed: int, count: int) -> list[Delivery]:
    """Return deliveries of at least ``count`` events and copies. The first subjects tell each story once."""
    chance = random.Random(seed)
    placed: list[tuple[float, Delivery]] = []
    untold, subject = list(_STORIES), 0
    while untold or len(placed) < count:
        place, subject = chance.uniform(0, count), subject + 1  # Places are counted in deliveries.
        story = untold.pop() if untold else chance.choices(list(_STORIES), list(_STORIES.values()))[0]
        placed += _tell(story, subject, len(placed), place, chance)
    placed.sort(key=lambda pair: pair[0])
    return _with_arrays([delivery for _, delivery in placed], chance)


def _tell(
    story: str, subject: int, first_id: int, place: float, chance: random.Random
) -> Iterator[tuple[float, Delivery]]:
    overtaking = chance.random() < 0.25
    for event_id, word in enumerate(story.split(), first_id):
        event = Event(event_id, subject, word.removeprefix("..."), story in _ENDLESS)
        is_close_behind = chance.random() < (0.6 if word in PER_KEY else 0.2)
        place += chance.uniform(0, 2 if is_close_behind else _LONGEST_GAP)
        at = place - chance.uniform(0, 400) * overtaking
        cue = first_id if word != event.what else None
        plain = Delivery((event,), f"{event.id}.0", chance.randrange(2), cue=cue)
        # Endless work that nobody cancels would keep its worker for good.
        if not event.endless and word not in OF_THE_SHOP and chance.random() < 0.06:
            yield at, replace(plain, listed=True, dropped=chance.random() < 0.4)
        else:
            yield at, replace(plain, insistent=event.endless or chance.random() < 0.6)
        while chance.random() < 0.2:
            # A copy comes at the same moment or later, under the same id or as a replay under another.
            copy_id = f"{event.id}.{chance.choice([0, 0, chance.randrange(1, 1000)])}"
            later = chance.choice([0, chance.uniform(0, 500)])
            yield at + later, replace(plain, id=copy_id, server=chance.randrange(2))


def _with_arrays(deliveries: list[Delivery], chance: random.Random) -> list[Delivery]:
    """The shop's events join the array before them, so arrays share copies."""
    joined: list[Delivery] = []
    last = room = 0
    for delivery in deliveries:
        if delivery.events[0].what not in OF_THE_SHOP:
            joined.append(delivery)
        elif room:
            joined[last], room = replace(joined[last], events=joined[last].events + delivery.events), room - 1
        else:
            last, room = len(joined), chance.randrange(_LONGEST_ARRAY)
            joined.append(delivery)
    return joined

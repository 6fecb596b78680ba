"""What happens to the pull requests, orders and folders, and in which order the deliveries of it are sent."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

# A word that is no action starts the Dag of that name. At GitHub it is a label.
CLOSED, PUSHED, APPROVED, SECONDED = "closed", "synchronize", "approved", "seconded"
# The shop's. A filter turns away a sample, which is a small order, and a credit, which is a small refund.
ORDER, SAMPLE, REFUNDED, CREDITED = "order", "sample", "refunded", "credited"
OF_THE_SHOP = (ORDER, SAMPLE, REFUNDED, CREDITED)
# A stale approval is of another commit than the run's. Only the newer Dags cancel on a draft.
STALE, DRAFTED = "stale", "converted_to_draft"
# The object store's. What has landed is the object that a gate is about.
FILE, MARKER, LANDED = "file", "marker", "landed"
OF_THE_LAKE = (FILE, MARKER, LANDED)
# The two sides of an ``&``.
SIDES = ("left", "right")
# These go to the webhook that the teams share. Each team hears one of the two repositories.
TEAM, LOCKED = "team", "locked"
OF_THE_TEAMS, TEAMS = (TEAM, LOCKED), ("red", "blue")
ACTIONS = (CLOSED, PUSHED, APPROVED, SECONDED, SAMPLE, REFUNDED, CREDITED, STALE, DRAFTED, LANDED, LOCKED)
PER_KEY = ("debounce", "queue", "latest", "replace", "skip")
REPORTS_THROUGH = {
    **dict.fromkeys(("instant", "work", "debounce", "replace"), "app"),
    **dict.fromkeys(("gate", "queue", "latest", "skip"), "token"),
}
"""The Dags that write statuses, each with its connection."""

# The stories, by weight. No story leaves a race between a run's own end and its cancel.
# A word after "..." is sent once the task of the first word's run is at work.
# A word after "+" is about a second pull request, in the same milestone.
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
    "work synchronize": 0.5,
    "closed work": 0.5,
    "work closed": 0.5,
    "work ...closed": 1,
    "gate approved": 0.7,
    "closed gate synchronize approved": 0.5,
    "gate closed": 0.5,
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
    "quorum approved seconded": 0.5,
    "seconded quorum approved approved": 0.5,
    "quorum seconded closed": 0.5,
    "parent closed": 0.5,
    "parent ...closed": 0.5,
}
# The last release cannot play these, so they wait for the upgrade.
_NEWER_STORIES = {
    "file file file file file file marker": 0.6,
    "file ...file file marker": 0.5,
    "file marker file file marker file": 0.4,
    "left right": 1,
    "left left right right left": 2,
    "shared +shared converted_to_draft": 2,
    "shared +shared shared +converted_to_draft": 1,
    "shared +shared converted_to_draft +converted_to_draft": 2.5,
    "build destroy build destroy": 2.5,
    "job": 1,
    "job ...converted_to_draft": 0.4,
    "about +landed landed": 0.5,
    "landed about": 0.4,
    "quorum approved stale": 0.5,
}
_TEAMS_STORIES = {"team": 0.3, "team locked": 1, "locked team": 0.3, "team locked team locked": 0.5}
_ENDLESS = ("work closed", "work ...closed", "parent closed", "parent ...closed", "job ...converted_to_draft")
# The chance that a word is sent right behind the word before it.
_CLOSE_BEHIND = dict.fromkeys((*PER_KEY, *SIDES, FILE, MARKER, "build", "destroy"), 0.6) | {"shared": 0.9}
_SECOND = 100_000  # What "+" adds to a subject.
_LONGEST_GAP = 250
_LONGEST_ARRAY = 5


@dataclass(frozen=True)
class Event:
    """``id`` rises with the event's time. ``endless`` work ends only by a cancel."""

    id: int
    subject: int  # A pull request, an order or a folder.
    what: str
    endless: bool = False

    @classmethod
    def of(cls, word: str, event_id: int, subject: int, endless: bool = False) -> Event:
        return cls(event_id, subject + _SECOND * ("+" in word), word.lstrip(".+"), endless)

    @property
    def milestone(self) -> int:
        return self.subject % _SECOND

    @property
    def team(self) -> str:
        return TEAMS[self.subject % 2]

    @property
    def dag_id(self) -> str:
        """The Dag that it starts, unless it is an action."""
        others = {FILE: "folder", MARKER: "folder", TEAM: self.team} | dict.fromkeys(SIDES, "join")
        return others.get(self.what, self.what)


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
    is_newer: bool = False  # Than the last release.


def commit_of(event: Event) -> str:
    """Under ``PerKey`` each delivery brings a new commit. Otherwise a pull request keeps its first."""
    return f"{event.subject:020x}{event.id + 1 if event.what in PER_KEY else 0:020x}"


def webhook_of(event: Event) -> str:
    words = {"shop": OF_THE_SHOP, "lake": OF_THE_LAKE, "teams": OF_THE_TEAMS}
    return next((webhook for webhook in words if event.what in words[webhook]), "github")


def event_of(delivery_id: str) -> int:
    return int(delivery_id.partition(".")[0])


def plan(seed: int, count: int, *, upgrade: bool = False, teams: bool = False) -> list[Delivery]:
    """Return deliveries of at least ``count`` events and copies. The first subjects tell each story once."""
    chance = random.Random(seed)
    stories = _STORIES | _NEWER_STORIES | (_TEAMS_STORIES if teams else {})
    placed: list[tuple[float, Delivery]] = []
    for subject, story in enumerate(_draw(stories, chance), 1):
        if subject > len(stories) and len(placed) >= count:
            break
        placed += _tell(story, subject, len(placed), chance.uniform(0, count), chance)
    placed.sort(key=lambda pair: pair[0])  # Places are counted in deliveries.
    if upgrade:
        placed = _newer_in_the_second_half(placed)
    return _with_arrays([delivery for _, delivery in placed], chance)


def _draw(stories: Mapping[str, float], chance: random.Random) -> Iterator[str]:
    """Yield each story, and then draw by weight. A story's first draw is the telling that it has had."""
    yield from stories
    drawn = set()
    while True:
        [story] = chance.choices(list(stories), list(stories.values()))
        if story in drawn:
            yield story
        drawn.add(story)


def _newer_in_the_second_half(placed: list[tuple[float, Delivery]]) -> list[tuple[float, Delivery]]:
    older = [at for at, delivery in placed if not delivery.is_newer]
    half_way, first, last = older[len(placed) // 2], placed[0][0], placed[-1][0]
    scale = (last - half_way) / (last - first)
    moved = [(half_way + (at - first) * scale if one.is_newer else at, one) for at, one in placed]
    return sorted(moved, key=lambda pair: pair[0])


def _tell(
    story: str, subject: int, first_id: int, place: float, chance: random.Random
) -> Iterator[tuple[float, Delivery]]:
    overtaking = chance.random() < 0.25
    # Endless work that nobody cancels would keep its worker for good, and a cue has to come.
    must_arrive = story in _ENDLESS or "..." in story
    for event_id, word in enumerate(story.split(), first_id):
        event = Event.of(word, event_id, subject, story in _ENDLESS)
        is_close_behind = chance.random() < _CLOSE_BEHIND.get(event.what, 0.2)
        place += chance.uniform(0, 2 if is_close_behind else _LONGEST_GAP)
        at = place - chance.uniform(0, 400) * overtaking
        cue = first_id if "..." in word else None
        plain = Delivery((event,), f"{event.id}.0", chance.randrange(2), cue=cue)
        plain = replace(plain, is_newer=story not in _STORIES)
        if not must_arrive and webhook_of(event) == "github" and chance.random() < 0.06:
            yield at, replace(plain, listed=True, dropped=chance.random() < 0.4)
        else:
            yield at, replace(plain, insistent=must_arrive or chance.random() < 0.6)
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

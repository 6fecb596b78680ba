"""
One recovery of one hook: list the sender's attempts, and ask again for what was missed, oldest first.

The command does all of it at once, and waits out rate limits. The schedulers' job does a little at each
interval.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import structlog
from airflow._shared.timezones import timezone
from sqlalchemy import delete, select

from airflow_webhooks.core.connections.hosts import RateLimitedError, SenderError, is_success
from airflow_webhooks.core.connections.loading import WebhookError, read_webhook
from airflow_webhooks.core.connections.switches import served_names
from airflow_webhooks.core.db.tables import webhook_missed_delivery
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.recovery.hooks import Hook, hooks_of
from airflow_webhooks.core.recovery.missed import (
    Missed,
    MissedState,
    find_missed,
    got_through,
    read_arrivals,
    save_missed,
)
from airflow_webhooks.core.recovery.senders import (
    Api,
    Attempt,
    open_api,
)
from airflow_webhooks.core.recovery.state import read_state, write_state
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

FIRST_LOOKBACK = timedelta(hours=1)
"""How far back the job looks for a new hook. Setting recovery up must not start last week's runs."""
OVERLAP = timedelta(minutes=5)
"""How far each listing overlaps the last, as a sender lists an attempt only some time after it has ended."""
MAX_ATTEMPTS = 50_000
MAX_STRIKES = 5
ANSWER_SECONDS = 15.0
"""How long to wait for GitHub's redelivery, which arrives only after its API has answered."""
TURN_SECONDS = 30.0
"""How long the job works on one hook before the other hooks have their turn."""
RETRY_SECONDS = 30

_LONGEST_SLEEP = 2.0
# Until then the sender can still list a redelivery, which we would take for a newly missed delivery.
_FORGET_AFTER = timedelta(days=15)
_LOOK_SECONDS = 0.2
_LIST_SECONDS = 3.0

_T = TypeVar("_T")
_missed = webhook_missed_delivery.c


def earliest(api: Api) -> datetime:
    """
    Return the time of the oldest delivery that may be recovered.

    An older delivery's record may have been cleaned away, and so may a cancel that followed the delivery.
    """
    return timezone.utcnow() - min(api.keeps, timedelta(seconds=0.9 * get_settings().delivery_retention))


class Recoverer:
    """
    Recovers one hook's deliveries. Its methods raise ``SenderError``.

    :param pause: Called with the seconds to wait for the sender's rate limit, often 0. It may raise instead
        of waiting.
    """

    def __init__(self, api: Api, pause: Callable[[float], None], *, dry_run: bool = False) -> None:
        self.is_disabled = False
        self.seems_up = False
        """Whether the last delivery that is known of got through."""
        self.trouble: str | None = None
        """What went wrong without ending the recovery."""
        self._failures = 0
        """How many of the hook's last attempts the sender counts as failed."""
        self._api, self._hook, self._pause, self._dry_run = api, api.hook, pause, dry_run
        state = _read(lambda session: read_state(self._hook, session=session))
        self.resume_from: datetime = (state and state.resume_from) or timezone.utcnow() - FIRST_LOOKBACK

    def look(self, since: datetime | None) -> list[Missed]:
        """
        Return, oldest first, the deliveries missed since ``since``, and those still missing from before.
        """
        began_at, oldest = timezone.utcnow(), earliest(self._api)
        start = max(since or oldest, oldest)
        self.is_disabled = self._call(self._api.is_disabled)
        attempts = self._attempts(start)
        self.seems_up = bool(attempts) and got_through(attempts[-1].status)
        self._failures = len(list(itertools.takewhile(lambda a: not is_success(a.status), attempts[::-1])))
        lacking, changed = _read(
            lambda session: find_missed(self._hook, attempts, since=start, oldest=oldest, session=session)
        )
        self._save(changed)
        if not self._dry_run:
            forget = delete(webhook_missed_delivery).where(_missed.sent_at < began_at - _FORGET_AFTER)
            in_transaction(lambda session: session.execute(forget))
        values: dict[str, Any] = {"listed_at": began_at, "resume_from": self.resume_from}
        if start <= max(self.resume_from, oldest):  # This listing leaves no gap after the last.
            values["resume_from"] = max(self.resume_from, began_at - OVERLAP)
        self._write(**values, **({"disabled_at": began_at} if self.is_disabled else {}))
        return lacking

    def _attempts(self, since: datetime) -> list[Attempt]:
        found: dict[int, Attempt] = {}
        page, cursor = self._call(self._api.page)
        for _ in range(MAX_ATTEMPTS // 20):
            found |= {attempt.id: attempt for attempt in page}  # New attempts shift GitLab's pages.
            if not cursor or (page and page[-1].sent_at < since):
                break
            if len(found) >= MAX_ATTEMPTS:
                self.trouble = (
                    f"Only the newest {MAX_ATTEMPTS:,} attempts were read. Redeliver at {self._hook.sender} "
                    f"what was missed before {min(a.sent_at for a in found.values()):%Y-%m-%d %H:%M} UTC."
                )
                break
            page, cursor = self._call(self._api.page, cursor)
        return sorted(found.values(), key=lambda attempt: attempt.id)

    def enable(self) -> None:
        self._call(self._api.enable)
        self.is_disabled, self.seems_up, self._failures = False, True, 0

    @property
    def risks_the_hook(self) -> bool:
        """Whether one more failure would make the sender disable the hook."""
        return self._api.disables_after is not None and self._failures + 1 >= self._api.disables_after

    def ask(self, one: Missed) -> int | None:
        """Have a delivery sent again, and return the status that our endpoint answered, if that is known."""
        self._keep_pace()
        was_up, is_under_way, status = self.seems_up, False, None
        try:
            status = self._call(self._api.redeliver, one.attempt_id)
            is_under_way = status is None
        except SenderError as error:
            if error.status not in (404, 410, 422):  # These can be about the one delivery.
                raise
            self.trouble = f"The delivery {one.delivery_id} was not sent again. {error}"
        one.asks, one.asked_at = one.asks + 1, timezone.utcnow()
        if is_under_way:
            self._save([one])
            status = self._await_answer(one)
        if status is not None:
            one.note_answer(status)
            self._failures = 0 if is_success(status) else self._failures + 1
        if self._has_record(one):  # Even if the sender did not wait for the answer.
            one.state = MissedState.RECOVERED
        self.seems_up = one.state == MissedState.RECOVERED or got_through(status)
        if one.state == MissedState.MISSING and was_up:
            one.strikes += 1
            if one.strikes >= MAX_STRIKES:
                one.state = MissedState.GIVEN_UP
        self._save([one])
        return status

    def _keep_pace(self) -> None:
        """
        Wait out the sender's pace. It is read from the database, so schedulers and the command share it.
        """
        count, seconds = self._api.pace
        asked = select(_missed.asked_at).where(_missed.hook == self._hook.id, _missed.asked_at.is_not(None))
        query = asked.order_by(_missed.asked_at.desc()).offset(count - 1).limit(1)
        if at := _read(lambda session: session.scalar(query)):
            self._pause(min(max(seconds - (timezone.utcnow() - at).total_seconds(), 0), seconds))

    def _await_answer(self, one: Missed) -> int | None:
        began = listed = time.monotonic()
        while not self._has_record(one) and time.monotonic() - began < ANSWER_SECONDS:
            self._pause(0)
            time.sleep(_LOOK_SECONDS)
            if time.monotonic() - listed >= _LIST_SECONDS:
                listed = time.monotonic()
                for attempt in self._call(self._api.page)[0]:
                    if attempt.delivery_id == one.delivery_id and attempt.id > one.attempt_id:
                        return attempt.status
        return None

    def _has_record(self, one: Missed) -> bool:
        return bool(_read(lambda session: read_arrivals(one.webhook, [one.delivery_id], session=session)))

    def _call(self, request: Callable[..., _T], *args: Any) -> _T:
        self._pause(0)
        for _ in range(3):
            try:
                return request(*args)
            except RateLimitedError as error:
                self._pause(error.pause)
        return request(*args)

    def finish(self, error: SenderError | None = None) -> None:
        """Store how it ended."""
        now, message = timezone.utcnow(), str(error) if error else self.trouble
        paused_until = now + timedelta(seconds=error.pause) if error and error.pause else None
        self._write(error=message, error_at=now if message else None, paused_until=paused_until)

    def _save(self, missed: list[Missed]) -> None:
        if missed and not self._dry_run:
            in_transaction(lambda session: save_missed(missed, session=session))

    def _write(self, **values: Any) -> None:
        if not self._dry_run:
            in_transaction(lambda session: write_state(self._hook, values, session=session))


def _read(work: Callable[[Session], _T]) -> _T:
    return in_transaction(work, takes_locks=False)


def recover_all(keep_lease: Callable[[], None]) -> float | None:
    """The schedulers' job. Return the seconds after which it has more to do, or infinity without a hook."""
    waits, may_have_hooks = [], False
    for name in _read(lambda session: served_names(session=session)):
        keep_lease()
        try:
            hooks = hooks_of(read_webhook(name))
        except WebhookError:  # ``check`` reports it.
            may_have_hooks = True
            continue
        may_have_hooks |= bool(hooks)
        waits += [seconds for hook in hooks if (seconds := _take_turn(hook, keep_lease)) is not None]
    return min(waits, default=None if may_have_hooks else math.inf)


def _take_turn(hook: Hook, keep_lease: Callable[[], None]) -> float | None:
    def pause(seconds: float) -> None:
        keep_lease()
        if seconds > _LONGEST_SLEEP:
            raise RateLimitedError(f"Waiting for {hook.sender}'s rate limit.", pause=seconds)
        time.sleep(seconds)

    state = _read(lambda session: read_state(hook, session=session))
    if (
        state
        and state.paused_until
        and (left := (state.paused_until - timezone.utcnow()).total_seconds()) > 0
    ):
        return left
    with open_api(hook) as api:
        recoverer = Recoverer(api, pause)
        try:
            lacking = recoverer.look(recoverer.resume_from)
            if recoverer.is_disabled:
                recoverer.enable()
            missing = [one for one in lacking if one.state == MissedState.MISSING]
            seconds = _ask_for_due(recoverer, missing, api.probe_seconds)
        except SenderError as error:
            if not state or state.error != str(error):
                log.warning("Recovering missed deliveries stopped", webhook=hook.webhook, cause=str(error))
            recoverer.finish(error)
            return error.pause or None
    recoverer.finish()
    return seconds


def _ask_for_due(recoverer: Recoverer, missing: list[Missed], probe_seconds: float) -> float | None:
    """Ask for the deliveries that are due. While the endpoint seems down, ask for just one, as a probe."""
    ends_at, unasked = time.monotonic() + TURN_SECONDS, list(missing)
    if probe_seconds and missing and not recoverer.seems_up:
        too_recent = timezone.utcnow() - timedelta(seconds=probe_seconds)
        if any(one.asked_at and one.asked_at > too_recent for one in missing):
            return RETRY_SECONDS
        # Deliveries take turns as the probe. Otherwise a delivery that always fails would use up every try.
        probe = min(missing, key=lambda one: one.asks)
        unasked.sort(key=lambda one: one is not probe)
    while one := next((one for one in unasked if is_due(one, seems_up=recoverer.seems_up)), None):
        if time.monotonic() > ends_at:
            return 0
        unasked.remove(one)
        was_up = recoverer.seems_up
        recoverer.ask(one)
        log.info(
            "Asked for a missed delivery", webhook=one.webhook, delivery_id=one.delivery_id, state=one.state
        )
        if not was_up and not recoverer.seems_up:
            break
    return RETRY_SECONDS if any(one.state == MissedState.MISSING for one in missing) else None


def is_due(one: Missed, *, seems_up: bool) -> bool:
    """Tell whether to ask again now. Failures during an outage are no strikes, however long it lasts."""
    if one.asked_at is None or (seems_up and not one.strikes):
        return True
    seconds = 60 * 4 ** (one.strikes - 1) if seems_up else min(RETRY_SECONDS * 2 ** (one.asks - 1), 900)
    return timezone.utcnow() >= one.asked_at + timedelta(seconds=seconds)

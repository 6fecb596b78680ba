import asyncio
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from airflow_webhooks.core.connections import cache
from airflow_webhooks.core.connections.loading import BackendError, NoConnectionError


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(cache, "time", clock)
    return clock


def cached(*results):
    return cache.CachedWebhook(mock.Mock(side_effect=results), ttl=60)


async def test_concurrent_requests_share_one_lookup_until_it_expires(clock):
    webhook = cached("first", "second")
    assert await asyncio.gather(*(webhook.get() for _ in range(20))) == ["first"] * 20
    clock.now = 59
    assert await webhook.get() == "first"
    clock.now = 61
    assert await webhook.get() == "second"


async def test_failed_signatures_reread_once_per_period(clock):
    webhook = cached("first", "second", "third")
    await webhook.get()
    clock.now = 10
    assert await asyncio.gather(*(webhook.get_after_failed_signature() for _ in range(5))) == ["second"] * 5
    clock.now = 69
    assert await webhook.get_after_failed_signature() == "second"
    clock.now = 71
    assert await webhook.get_after_failed_signature() == "third"


async def test_a_backends_failure_is_not_kept_and_does_not_evict(clock):
    webhook = cached(BackendError(), "first", BackendError())
    with pytest.raises(BackendError):
        await webhook.get()
    assert await webhook.get() == "first"
    with pytest.raises(BackendError):
        await webhook.get_after_failed_signature()
    assert await webhook.get() == "first"


async def test_a_missing_connection_is_kept_only_briefly(clock):
    webhook = cached(NoConnectionError(), "created")
    for _ in range(2):
        with pytest.raises(NoConnectionError):
            await webhook.get()
    clock.now = cache.BROKEN_CONNECTION_TTL
    assert await webhook.get() == "created"


async def test_an_expired_webhook_stands_in_for_an_hour_while_its_backend_fails(clock):
    first = SimpleNamespace(name="github")
    webhook = cached(first, BackendError(), BackendError(), "second")
    await webhook.get()
    clock.now = 60 + cache.STAND_IN_SECONDS
    assert await webhook.get() is first
    clock.now += 1
    with pytest.raises(BackendError):
        await webhook.get()
    assert await webhook.get() == "second"


async def test_it_stands_in_for_a_backend_that_hangs_until_that_answers(clock, monkeypatch):
    first, answer = SimpleNamespace(name="github"), threading.Event()
    answers = iter([lambda: first, lambda: answer.wait(60) and "second"])
    webhook = cache.CachedWebhook(lambda: next(answers)(), ttl=60)
    await webhook.get()
    clock.now = 61
    with monkeypatch.context() as patch:
        patch.setattr(cache, "SLOW_BACKEND_SECONDS", 0.01)
        patch.setattr(cache, "REREAD_SECONDS", 0.01)
        assert await webhook.get() is first
        with pytest.raises(BackendError, match="did not answer"):
            await webhook.get_after_failed_signature()
    answer.set()
    assert await webhook.get_after_failed_signature() == "second"


@pytest.mark.parametrize(("ttl", "error"), [(60, NoConnectionError), (0, BackendError)])
async def test_nothing_stands_in_for_a_deleted_connection_or_with_the_cache_off(ttl, error, clock):
    webhook = cache.CachedWebhook(mock.Mock(side_effect=["first", error(), BackendError()]), ttl)
    await webhook.get()
    for expected in (error, BackendError):
        clock.now += 61
        with pytest.raises(expected):
            await webhook.get()

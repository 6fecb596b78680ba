import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from airflow_webhooks.core.webhooks import cache
from airflow_webhooks.core.webhooks.errors import BackendError, NoConnectionError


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

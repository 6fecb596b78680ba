"""Uploads that stall give way to those that wait for their memory."""

import asyncio
from unittest import mock

import pytest

from airflow_webhooks.core.ingress import bodies
from airflow_webhooks.core.ingress.bodies import MemoryBudget
from airflow_webhooks.core.ingress.refusals import Refusal

MIB = 1024 * 1024
LIMIT = 25 * MIB


@pytest.fixture
async def upload(monkeypatch):
    """Starts reading chunks, which are sizes or something to await, and gives a task with the status."""
    monkeypatch.setattr(bodies, "LAG_SECONDS", 0.05)
    held, tasks = bodies.Bodies(LIMIT), []

    async def read(declared, chunks):
        async def receive():
            while not isinstance(chunk := next(chunks, 0), int):
                await chunk
            return {"type": "http.request", "body": bytes(chunk), "more_body": bool(chunk)}

        try:
            async with held.hold(receive, declared, LIMIT):
                return 202
        except Refusal as refusal:
            return refusal.status

    def upload(declared, chunks):
        tasks.append(asyncio.create_task(read(declared, iter(chunks))))
        return tasks[-1]

    yield upload
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def dripping():
    while True:
        yield 1
        yield asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("count", "declared", "sent", "delivery"),
    [
        (1000, LIMIT, [], 3 * MIB),
        (4, LIMIT, [LIMIT - 1], LIMIT),
        (4, None, [bodies.SMALL_BODY_BYTES + 1], 3 * MIB),
        (128, None, [bodies.SMALL_BODY_BYTES], 26_000),
    ],
    ids=["only headers", "all but a byte", "chunked", "small ones"],
)
async def test_stalled_uploads_give_way(count, declared, sent, delivery, upload):
    stalled = [upload(declared, [*sent, asyncio.Future()]) for _ in range(count)]
    assert await upload(delivery, [delivery]) == 202
    assert 408 in {task.result() for task in stalled if task.done()}


async def test_so_do_uploads_that_drip(upload):
    drips = [upload(LIMIT, dripping()) for _ in range(4)]
    assert await upload(3 * MIB, [3 * MIB]) == 202
    assert 408 in {task.result() for task in drips if task.done()}


async def test_a_slow_upload_whose_room_nobody_wants_may_take_its_time(upload):
    go_on = asyncio.Future()
    slow = upload(26_000, [1, go_on, 25_999])
    stalled = [upload(LIMIT, [asyncio.Future()]) for _ in range(5)]
    await asyncio.wait(stalled, return_when=asyncio.FIRST_COMPLETED)
    go_on.set_result(None)
    assert await slow == 202


async def test_a_wait_for_room_is_not_held_against_the_sender(monkeypatch):
    monkeypatch.setattr(bodies, "LAG_SECONDS", 0.0)
    monkeypatch.setattr(bodies, "SMALL_BODIES_TOTAL_BYTES", 30)
    held = bodies.Bodies(LIMIT)

    def sending(*sizes):
        messages = [{"type": "http.request", "body": bytes(size), "more_body": bool(size)} for size in sizes]
        return held.hold(mock.AsyncMock(side_effect=messages), sum(sizes), LIMIT)

    async def prompt_sender():
        async with sending(10, 10, 0) as body:
            return len(body)

    async with sending(20, 0):
        waiting = asyncio.create_task(prompt_sender())
        for _ in range(20):  # Its pace is checked in each turn of the loop.
            await asyncio.sleep(0)
    assert await waiting == 20


async def test_room_that_is_granted_as_the_request_goes_away_comes_back():
    budget = MemoryBudget(10)
    await budget.take(10)
    waiting = asyncio.create_task(budget.take(10))
    await asyncio.sleep(0)
    budget.give_back(10)
    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)
    assert await budget.take(10) == 10

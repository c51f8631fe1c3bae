import asyncio
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LONG_LEASE, PATIENCE, eventually, is_free, revoke, wait_for_waiters

import dlock


def test_tasks_of_two_loops_take_turns(any_url, name):
    total = 0

    async def add():
        nonlocal total
        async with lock:
            seen = total
            await asyncio.sleep(0.002)
            total = seen + 1

    async def main():
        await asyncio.gather(*(add() for _ in range(8)))

    with dlock.connect(any_url) as client, ThreadPoolExecutor(2) as pool:
        lock = client.lock(name, timeout=PATIENCE)
        list(pool.map(asyncio.run, [main(), main()]))
    assert total == 16


def test_a_loss_cancels_the_task_and_becomes_an_exception(client, url, name):
    async def main():
        with pytest.raises(dlock.LockRevoked) as raised:
            async with client.lock(name, holder="me", lease=3):
                revoke(url, name, "me")
                await asyncio.sleep(PATIENCE)
        assert isinstance(raised.value.__context__, asyncio.CancelledError)
        if sys.version_info >= (3, 11):
            assert asyncio.current_task().cancelling() == 0
        await asyncio.sleep(0.01)

    asyncio.run(main())


def test_a_loss_that_no_await_saw_cancels_nothing_after_the_block(client, name):
    async def main():
        with pytest.raises(dlock.LockLost):
            async with client.lock(name):
                client.close()
        await asyncio.sleep(0.05)

    asyncio.run(main())


def test_a_loss_does_not_hide_a_cancellation_from_elsewhere(client, name):
    async def main():
        async with client.lock(name):
            client.close()
            asyncio.current_task().cancel()
            await asyncio.sleep(PATIENCE)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_an_early_release_cancels_nothing(client, name):
    async def main():
        async with client.lock(name) as guard:
            await guard.release_async()
            assert await guard.wait_lost_async() is None
            await asyncio.sleep(0.05)
            assert is_free(client, name)

    asyncio.run(main())


def test_a_guard_without_a_block_reports_its_loss(client, url, name):
    async def main():
        guard = await client.lock(name, holder="me", lease=3).acquire_async()
        revoke(url, name, "me")
        assert isinstance(await guard.wait_lost_async(), dlock.LockRevoked)
        with pytest.raises(dlock.LockRevoked):
            await guard.release_async()

    asyncio.run(main())


def test_a_cancelled_wait_leaves_no_claim(client, url, name):
    async def main():
        waiter = asyncio.create_task(
            client.lock(name, lease=LONG_LEASE).acquire_async()
        )
        await asyncio.to_thread(wait_for_waiters, url, name, 1)
        waiter.cancel()
        await asyncio.to_thread(wait_for_waiters, url, name, 0)
        assert waiter.cancelled()

    with client.lock(name):
        asyncio.run(main())


def test_a_cancellation_at_any_step_leaves_no_claim(client, name):
    async def cycle():
        while True:
            async with client.lock(name, lease=LONG_LEASE):
                await asyncio.sleep(0)

    async def main():
        for steps in range(300):
            task = asyncio.create_task(cycle())
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    eventually(lambda: is_free(client, name))


def test_a_task_that_a_closed_loop_left_behind_releases(client, name):
    async def hold():
        async with client.lock(name, lease=LONG_LEASE):
            loop.stop()
            await loop.create_future()

    loop = asyncio.new_event_loop()
    loop.create_task(hold())
    loop.run_forever()
    loop.close()
    gc.collect()
    eventually(lambda: is_free(client, name))


def test_closed_loops_leave_no_sockets_open(client, name):
    async def main():
        async with client.lock(name):
            pass

    asyncio.run(main())
    before = len(os.listdir("/dev/fd"))
    for _ in range(50):
        asyncio.run(main())
    assert len(os.listdir("/dev/fd")) < before + 10

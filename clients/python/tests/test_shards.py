import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import pytest
from support import LONG_LEASE, PATIENCE, eventually, finish, is_free

import dlock


def are_free(client, name, count):
    return all(is_free(client, name, tag=str(shard)) for shard in range(count))


def test_a_second_member_gets_half_once_the_first_has_released_them(any_url, name):
    with (
        ThreadPoolExecutor() as threads,
        dlock.connect(any_url) as client,
        client.shards(name, 4, lease=6) as first,
    ):
        guards = {guard.shard: guard for guard in islice(first, 4)}
        assert sorted(guards) == [0, 1, 2, 3]
        with client.shards(name, 4, lease=6) as second:
            taking = threads.submit(list, islice(second, 2))
            eventually(lambda: sum(guard.held for guard in guards.values()) == 2)
            assert not taking.done()
            for guard in [guard for guard in guards.values() if not guard.held]:
                with pytest.raises(dlock.LockRevoked, match="no longer"):
                    guard.release()
            moved = taking.result(PATIENCE)
            for guard in moved:
                assert not guards[guard.shard].held
                assert guard.token > guards[guard.shard].token
        for guard in moved:
            assert guard.wait_lost(PATIENCE)
            with suppress(dlock.LockLost):
                guard.release()
        returned = {guard.shard for guard in islice(first, 2)}
        assert returned == {guard.shard for guard in moved}


def test_a_move_cancels_the_task_that_works_on_the_shard(client, name):
    owners = {}

    async def work(member, guard):
        with suppress(dlock.LockLost):
            async with guard:
                assert owners.setdefault(guard.shard, member) == member
                try:
                    await asyncio.Future()
                finally:
                    del owners[guard.shard]

    async def take_part(member, shards):
        tasks = [asyncio.create_task(work(member, guard)) async for guard in shards]
        await asyncio.gather(*tasks)

    async def shares(*wanted):
        await asyncio.to_thread(
            eventually, lambda: sorted(owners.values()) == [*wanted]
        )

    async def main():
        async with client.shards(name, 4, lease=3) as first:
            members = [asyncio.create_task(take_part("a", first))]
            await shares(*"aaaa")
            async with client.shards(name, 4, lease=3) as second:
                members.append(asyncio.create_task(take_part("b", second)))
                await shares(*"aabb")
            await shares(*"aaaa")
        await asyncio.wait_for(asyncio.gather(*members), PATIENCE)

    asyncio.run(main())
    assert owners == {}


def test_a_cancelled_wait_leaves_the_next_shard_for_the_next_wait(client, name):
    async def main():
        blocker = await client.lock(name, tag="0").acquire_async()
        with client.shards(name, 1, lease=3) as shards:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(shards), 0.3)
            await blocker.release_async()
            async with await asyncio.wait_for(anext(shards), PATIENCE) as guard:
                assert (guard.shard, blocker.shard) == (0, None)

    asyncio.run(main())


def test_closing_ends_an_iteration_on_another_thread(client, name):
    with ThreadPoolExecutor() as threads:
        with client.shards(name, 1) as shards:
            guard = next(shards)
            rest = threads.submit(list, shards)
        assert rest.result(PATIENCE) == []
    assert isinstance(guard.wait_lost(PATIENCE), dlock.LockRevoked)
    shards.close()
    assert list(shards) == []


def test_a_member_that_nobody_can_iterate_leaves(client, name):
    shards = client.shards(name, 2, lease=LONG_LEASE)
    guard = next(shards)
    del shards
    assert guard.wait_lost(PATIENCE)
    eventually(lambda: is_free(client, name, tag=str(1 - guard.shard)))


def test_closing_the_client_releases_its_shards(client, url, name):
    with dlock.connect(url) as member:
        shards = member.shards(name, 3, lease=LONG_LEASE)
        guard = next(shards)
    assert not guard.held
    assert are_free(client, name, 3)
    assert is_free(client, name)
    with pytest.raises(dlock.Invalid, match="closed"):
        next(shards)


def test_ctrl_c_ends_the_iteration_and_the_exit_releases(client, program, name):
    process = program(f"""
        try:
            for guard in client.shards(name, 1, lease={LONG_LEASE}):
                print("working")
        except KeyboardInterrupt:
            print("stopped")
    """)
    assert process.stdout.readline() == "working\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == "stopped\n"
    assert are_free(client, name, 1)
    assert is_free(client, name)


def test_a_child_neither_takes_nor_closes_its_parents_shards(program):
    process = program("""
        import os, sys
        shards = client.shards(name, 2)
        first = next(shards)
        if os.fork() == 0:
            with shards:
                try:
                    next(shards)
                except dlock.Invalid as error:
                    print(error)
            sys.exit()
        os.wait()
        print(next(shards).held, first.held)
    """)
    assert finish(process).endswith("belong to the parent process\nTrue True\n")


@pytest.mark.parametrize(
    ("count", "options", "kind", "message"),
    [
        (0, {}, dlock.Invalid, "shards must be from 1"),
        (5000, {}, dlock.Invalid, "shards must be from 1"),
        (-1, {}, dlock.Invalid, "count"),
        ("4", {}, TypeError, "str"),
        (4, {"lease": 0}, dlock.Invalid, "lease"),
    ],
)
def test_bad_input_is_named(client, name, count, options, kind, message):
    with pytest.raises(kind, match=message):
        next(client.shards(name, count, **options))

import asyncio

import pytest
from support import LONG_LEASE, is_free, wait_for_waiters

import dlock


def test_a_block_holds_every_lock_and_may_be_used_again(client, name):
    locks = [client.lock(name, tag=tag, lease=LONG_LEASE) for tag in "ba"]
    both = client.lock_all(*locks)
    with both as first:
        assert first.key == f"{name} [b]"
        assert first.token == first.tokens[0]
        assert not any(is_free(client, name, tag=tag) for tag in "ab")
    with both as second:
        assert all(
            old < new for old, new in zip(first.tokens, second.tokens, strict=True)
        )
    assert all(is_free(client, name, tag=tag) for tag in "ab")


def test_the_result_of_lock_all_can_be_one_of_the_locks(client, name):
    a, b = client.lock(name, tag="a"), client.lock(name, tag="b")
    with client.lock_all(b, client.lock_all(b, a), timeout=0) as guard:
        assert len(guard.tokens) == 3
        assert guard.tokens[0] == guard.tokens[1]
        assert not is_free(client, name, tag="a")


def test_cancelling_the_wait_releases_what_was_taken(client, url, name):
    first, last = (client.lock(key, lease=LONG_LEASE) for key in [name, f"{name}-last"])

    async def main():
        waiting = asyncio.create_task(client.lock_all(last, first).acquire_async())
        await asyncio.to_thread(wait_for_waiters, url, f"{name}-last", 1)
        assert not is_free(client, name)
        waiting.cancel()
        await asyncio.wait([waiting])

    with last:
        asyncio.run(main())
        with client.lock(name, timeout=LONG_LEASE / 3) as guard:
            assert guard.held


def test_bad_input_is_named(client, url, name):
    lock = client.lock(name)
    with pytest.raises(dlock.Invalid, match="at least one"):
        client.lock_all()
    with pytest.raises(TypeError, match="client.lock"):
        client.lock_all(lock, "other")
    with dlock.connect(url) as other:
        for locks, message in [
            ([lock, other.lock("other")], "one client"),
            ([lock, client.lock("other", timeout=5)], "timeout to lock_all"),
            ([client.lock("other", timeout=5), lock], "timeout to lock_all"),
            ([lock, client.lock("")], "key"),
            ([client.lock(name, tag=str(tag)) for tag in range(33)], "at most 32"),
        ]:
            with pytest.raises(dlock.Invalid, match=message):
                client.lock_all(*locks).acquire()
    assert is_free(client, name)

import ctypes
import itertools
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import pytest
from support import LONG_LEASE, PATIENCE, finish, is_free, revoke, wait_for_waiters

import dlock


def test_threads_that_share_a_lock_object_take_turns(any_url, name):
    tokens, total = [], 0

    def add(_):
        nonlocal total
        with lock as guard:
            seen = total
            time.sleep(0.002)
            total = seen + 1
            tokens.append(guard.token)

    with dlock.connect(any_url) as client, ThreadPoolExecutor(4) as pool:
        lock = client.lock(name, timeout=PATIENCE)
        list(pool.map(add, range(20)))
    assert total == 20
    assert tokens == sorted(set(tokens))


def test_renewals_go_on_while_the_interpreters_lock_is_held(client, name):
    with client.lock(name, lease=2) as guard:
        # A function of a `PyDLL` keeps the interpreter's lock.
        ctypes.PyDLL(None).sleep(3)
        assert guard.held
        assert not is_free(client, name)


def test_a_wait_ends_with_the_holders_name(client, name):
    with client.lock(name, holder="Zoë"):
        started = time.monotonic()
        with pytest.raises(dlock.NotAcquired, match="Zoë") as raised:
            client.lock(name, timeout=timedelta(milliseconds=300)).acquire()
        assert time.monotonic() - started >= 0.3
        assert isinstance(raised.value, TimeoutError)


def test_a_higher_priority_goes_first(client, url, name):
    def take(priority):
        with client.lock(name, priority=priority) as guard:
            return guard.token

    with ThreadPoolExecutor(2) as pool, client.lock(name):
        low = pool.submit(take, 0)
        wait_for_waiters(url, name, 1)
        high = pool.submit(take, 5)
        wait_for_waiters(url, name, 2)
    assert high.result() < low.result()


def test_an_exception_passes_through_and_releases(client, name):
    with pytest.raises(KeyError), client.lock(name) as guard:
        raise KeyError
    assert not guard.held
    assert guard.wait_lost() is None
    with pytest.raises(dlock.LockLost, match="released"):
        guard.check()
    guard.release()
    assert is_free(client, name)


def test_a_block_may_end_on_another_thread(client, name):
    lock = client.lock(name)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.__enter__).result()
    lock.__exit__(None, None, None)
    assert is_free(client, name)


def test_blocks_of_one_lock_object_each_release_their_own_claim(client, name):
    lock = client.lock(name, permits=2)

    def block():
        with lock as guard:
            yield guard

    first, second = block(), block()
    older, newer = next(first), next(second)
    first.close()
    assert (older.held, newer.held) == (False, True)
    third = block()
    newest = next(third)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(third.close).result()
    assert (newer.held, newest.held) == (True, False)
    second.close()
    assert is_free(client, name)


def test_an_exit_that_fits_several_blocks_releases_none(client, name):
    lock = client.lock(name, permits=2)
    stacks = [ExitStack(), ExitStack()]
    guards = [stack.enter_context(lock) for stack in stacks]
    with pytest.raises(dlock.Invalid, match="2 open blocks"):
        stacks[0].close()
    assert all(guard.held for guard in guards)


def test_no_exception_from_a_signal_handler_leaves_the_lock_held(client, name):
    def trace(frame, event, _):
        nonlocal steps
        if Path(frame.f_code.co_filename).parent == Path(dlock.__file__).parent:
            steps -= 1
            if steps < 0:
                raise KeyboardInterrupt
            return trace

    # A handler may raise at any line of the package, so the trace raises at each in turn.
    lock = client.lock(name, lease=LONG_LEASE, timeout=PATIENCE)
    for line in itertools.count():
        steps = line
        sys.settrace(trace)
        with suppress(KeyboardInterrupt), lock:
            pass
        sys.settrace(None)
        lock.acquire().release()
        if steps >= 0:
            break
    assert line > 5


def test_a_lock_outlasts_its_guard_and_its_client(client, url, name):
    dlock.connect(url).lock(name, lease=2).acquire()
    with pytest.raises(dlock.NotAcquired):
        client.lock(name, timeout=3).acquire()


def test_a_lock_can_be_kept_after_its_release(client, name):
    client.lock(name).acquire().release(keep_for=timedelta(seconds=PATIENCE))
    assert not is_free(client, name)


def test_a_loss_can_be_polled_and_is_raised_when_the_block_ends(client, url, name):
    lock = client.lock(name, holder="me", lease=3)
    with pytest.raises(dlock.LockRevoked, match="a test"), lock as guard:
        assert guard.wait_lost(0.01) is None
        revoke(url, name, "me")
        assert isinstance(guard.wait_lost(PATIENCE), dlock.LockRevoked)
        assert not guard.held
        with pytest.raises(dlock.LockRevoked):
            guard.check()


@pytest.mark.parametrize(
    ("raised", "expected"), [(KeyError, dlock.LockLost), (SystemExit, SystemExit)]
)
def test_a_loss_replaces_only_an_ordinary_exception(url, name, raised, expected):
    client = dlock.connect(url)
    with pytest.raises(expected), client.lock(name):
        client.close()
        raise raised


def test_a_silent_backend_loses_the_lock(private_redis, name):
    server = private_redis()
    lock = dlock.connect(server.url).lock(name, lease=2)
    with pytest.raises(dlock.LockLost), lock as guard:
        server.freeze()
        guard.wait_lost(PATIENCE)


def test_a_failed_release_at_the_end_of_a_block_is_logged(private_redis, name, caplog):
    server = private_redis()
    with dlock.connect(server.url).lock(name, lease=2) as guard:
        server.freeze()
    assert f"{name} is left to expire" in caplog.text
    with pytest.raises(dlock.Unreachable):
        guard.release()


def test_ctrl_c_ends_a_wait_and_leaves_no_claim(client, url, name, program):
    with client.lock(name):
        waiter = program(f"""
            try:
                client.lock(name, lease={LONG_LEASE}).acquire()
            except KeyboardInterrupt:
                print("interrupted")
                input()
        """)
        wait_for_waiters(url, name, 1)
        waiter.send_signal(signal.SIGINT)
        assert waiter.stdout.readline() == "interrupted\n"
        wait_for_waiters(url, name, 0)
    waiter.stdin.write("\n")
    finish(waiter)


def test_closing_a_client_ends_its_waits_and_releases_its_locks(client, url, name):
    with ThreadPoolExecutor(1) as pool, dlock.connect(url) as closing:
        guard = closing.lock(name).acquire()
        waiter = pool.submit(closing.lock(name).acquire)
        wait_for_waiters(url, name, 1)
    assert not guard.held
    assert is_free(client, name)
    for call in [waiter.result, closing.lock(name).acquire]:
        with pytest.raises(dlock.Invalid, match="closed"):
            call()

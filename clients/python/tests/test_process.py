import signal

import pytest
from support import LONG_LEASE, PATIENCE, finish, is_free, wait_for_waiters


def test_a_child_takes_its_own_locks_and_leaves_its_parents(any_url, program):
    parent = program(
        """
        import asyncio, os, sys

        async def take():
            async with client.lock(name, tag="child", timeout=20) as guard:
                return guard.held

        def is_free():
            try:
                return bool(client.lock(name, timeout=0).acquire())
            except dlock.NotAcquired:
                return False

        asyncio.run(take())
        with client.lock(name) as guard:
            if os.fork() == 0:
                guard.release()
                print("child", guard.held, is_free(), asyncio.run(take()))
                client.lock(name, tag="child").acquire()
                sys.exit()
            print("status", os.wait()[1])
            print("parent", guard.held, is_free())
            client.lock(name, tag="child", timeout=0).acquire()
        """,
        any_url,
    )
    assert finish(parent) == "child False False True\nstatus 0\nparent True False\n"


def test_a_client_that_is_first_used_after_forks_works_in_each(any_url, program):
    parent = program(
        """
        import os
        for generation in range(3):
            if os.fork():
                raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
            with client.lock(name, timeout=20):
                print(generation)
        """,
        any_url,
    )
    assert finish(parent) == "0\n1\n2\n"


def test_a_child_does_not_renew_its_dead_parents_lock(client, name, program):
    parent = program("""
        import os
        guard = client.lock(name, lease=2).acquire()
        if os.fork() == 0:
            client.lock(name, tag="child").acquire()
            print("forked")
            input()
        os.wait()
    """)
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    client.lock(name, timeout=PATIENCE).acquire().release()
    assert not is_free(client, name, tag="child")


def test_children_of_a_busy_parent_exclude_each_other(tmp_path, program):
    counter = tmp_path / "counter"
    counter.write_text("0")
    parent = program(f"""
        import multiprocessing, pathlib, threading, time

        def cycle(tag):
            while True:
                with client.lock(name, tag=tag):
                    pass

        def add(_):
            counter = pathlib.Path({str(counter)!r})
            with client.lock(name):
                seen = int(counter.read_text())
                time.sleep(0.002)
                counter.write_text(str(seen + 1))

        for tag in "abcd":
            threading.Thread(target=cycle, args=[tag], daemon=True).start()
        with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
            pool.map(add, range(40), chunksize=1)
    """)
    finish(parent)
    assert counter.read_text() == "40"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("raise SystemExit(3)", 3),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_exit_releases_locks(client, name, program, ending, status):
    holder = program(f"""
        import sys
        sys.excepthook = lambda *exception: None
        guard = client.lock(name, lease={LONG_LEASE}).acquire()
        {ending}
    """)
    finish(holder, status)
    assert is_free(client, name)


def test_exit_ends_the_waits_of_daemon_threads(client, url, name, program):
    with client.lock(name):
        waiter = program(f"""
            import threading
            lock = client.lock(name, lease={LONG_LEASE})
            for _ in range(8):
                threading.Thread(target=lock.acquire, daemon=True).start()
            input()
        """)
        wait_for_waiters(url, name, 8)
        waiter.stdin.write("\n")
        finish(waiter)
    assert is_free(client, name)


def test_locks_are_still_held_in_atexit_handlers(program):
    holder = program("""
        import atexit
        guard = client.lock(name).acquire()
        atexit.register(lambda: print(guard.held, client.lock(name, tag="a").acquire().held))
    """)
    assert finish(holder) == "True True\n"


def test_exit_does_not_wait_for_a_silent_backend(private_redis, program):
    server = private_redis()
    code = f"print(client.lock(name, lease={LONG_LEASE}).acquire().held); input()"
    holder = program(code, server.url)
    assert holder.stdout.readline() == "True\n"
    server.freeze()
    assert holder.communicate("\n", timeout=PATIENCE) == ("", "")
    assert holder.returncode == 0

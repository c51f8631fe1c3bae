"""What the benchmark's Python workers share; cycles/contender.rs gives the protocol."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial


def cycle_until(end: float, lock: AbstractContextManager[object]) -> list[int]:
    waits = []
    while (asked := time.monotonic()) < end:
        with lock:
            waits.append(int((time.monotonic() - asked) * 1e6))
    return waits


def cycle_in_threads(
    end: float, locks: Sequence[AbstractContextManager[object]]
) -> list[list[int]]:
    with ThreadPoolExecutor(len(locks)) as pool:
        return list(pool.map(partial(cycle_until, end), locks))


def serve(cycle: Callable[[float, list[str]], list[list[int]]]) -> None:
    """`cycle` runs a client on each key until the given time, and returns their waits."""
    for order in sys.stdin:
        clients, key, keys, millis = order.split()
        names = [key if keys == "one" else f"{key}-{n}" for n in range(int(clients))]
        started = time.monotonic()
        waits = cycle(started + int(millis) / 1000, names)
        taken = int((time.monotonic() - started) * 1e6)
        print(taken, *(wait for each in waits for wait in each), flush=True)

"""A benchmark worker for dlock's Python client; cycles/contender.rs gives the protocol."""

import asyncio
import sys
import time

import dlock
from worker import cycle_in_threads, serve


async def cycle_until(end: float, lock: dlock.Lock) -> list[int]:
    waits = []
    while (asked := time.monotonic()) < end:
        async with lock:
            waits.append(int((time.monotonic() - asked) * 1e6))
    return waits


def main() -> None:
    url, style = sys.argv[1:]
    client = dlock.connect(url)

    async def in_tasks(end: float, keys: list[str]) -> list[list[int]]:
        return await asyncio.gather(*(cycle_until(end, client.lock(k)) for k in keys))

    if style == "asyncio":
        serve(lambda end, keys: asyncio.run(in_tasks(end, keys)))
    else:
        serve(lambda end, keys: cycle_in_threads(end, list(map(client.lock, keys))))


if __name__ == "__main__":
    main()

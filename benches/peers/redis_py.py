"""A benchmark worker for redis-py's own lock; cycles/contender.rs gives the protocol."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import redis

POLL_SECONDS = 0.001


def cycle_until(end: float, client: redis.Redis, key: str) -> list[int]:
    lock = client.lock(key, timeout=15, sleep=POLL_SECONDS)
    waits = []
    while (asked := time.monotonic()) < end:
        with lock:
            waits.append(int((time.monotonic() - asked) * 1e6))
    return waits


def main() -> None:
    client = redis.Redis.from_url(sys.argv[1])
    for order in sys.stdin:
        clients, key, keys, millis = order.split()
        names = [key if keys == "one" else f"{key}-{n}" for n in range(int(clients))]
        started = time.monotonic()
        end = started + int(millis) / 1000
        with ThreadPoolExecutor(len(names)) as pool:
            running = [pool.submit(cycle_until, end, client, name) for name in names]
        taken = int((time.monotonic() - started) * 1e6)
        print(taken, *(wait for each in running for wait in each.result()), flush=True)


if __name__ == "__main__":
    main()

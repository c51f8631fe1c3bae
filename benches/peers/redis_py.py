"""A benchmark worker for redis-py's own lock; cycles/contender.rs gives the protocol."""

import sys

import redis
from worker import cycle_in_threads, serve

POLL_SECONDS = 0.001


def main() -> None:
    client = redis.Redis.from_url(sys.argv[1])

    def cycle(end: float, keys: list[str]) -> list[list[int]]:
        locks = [client.lock(key, timeout=15, sleep=POLL_SECONDS) for key in keys]
        return cycle_in_threads(end, locks)

    serve(cycle)


if __name__ == "__main__":
    main()

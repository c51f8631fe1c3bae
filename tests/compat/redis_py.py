"""URL LOCK [COUNTER ROUNDS]: increments a file under the lock, or else keeps the lock."""

import sys
import time
from pathlib import Path

from redis import Redis
from redis.lock import Lock


def count(lock: Lock, counter: Path, rounds: int) -> None:
    for _ in range(rounds):
        with lock:
            seen = int(counter.read_text())
            time.sleep(0.02)
            counter.write_text(str(seen + 1))
        time.sleep(0.03)


def hold(lock: Lock) -> None:
    lock.acquire()
    print("holding", flush=True)
    while True:
        time.sleep(0.3)
        lock.reacquire()


if __name__ == "__main__":
    shared = Lock(Redis.from_url(sys.argv[1]), sys.argv[2], timeout=3)
    if len(sys.argv) > 3:
        count(shared, Path(sys.argv[3]), int(sys.argv[4]))
    else:
        hold(shared)

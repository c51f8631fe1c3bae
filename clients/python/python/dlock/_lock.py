"""Waiting for a lock."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import final

from ._events import reach
from ._guard import Guard
from ._native import Blocks, Claim


@final
class Lock(Blocks):
    """How to ask for a lock. Threads and tasks may share one, and use it many times.

    Each use makes a claim of its own, so a lock is not re-entrant.
    """

    __slots__ = ("_new_claim",)

    def __init__(self, new_claim: Callable[[], Claim]) -> None:
        self._new_claim = new_claim

    def acquire(self) -> Guard:
        """Waits for the lock. Ctrl-C ends the wait, and takes it out of the queue."""
        claim = self._new_claim()
        try:
            return self._wait(claim)
        except BaseException:
            claim.release(None, False)
            raise

    async def acquire_async(self) -> Guard:
        """Waits for the lock. Cancelling the task takes it out of the queue."""
        claim = self._new_claim()
        try:
            claim.acquire(False)
            await reach(claim, "granted")
            return Guard(claim)
        except BaseException:
            claim.release(None, False)
            raise

    def _wait(self, claim: Claim) -> Guard:
        claim.acquire(True)
        return Guard(claim)

    async def __aenter__(self) -> Guard:
        frame = sys._getframe(1)
        guard = await (await self.acquire_async()).__aenter__()
        self._open(frame, guard._claim, guard)
        return guard

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close(sys._getframe(1)).__aexit__(kind, error, traceback)

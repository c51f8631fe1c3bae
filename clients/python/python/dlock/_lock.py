"""Waiting for a lock."""

import asyncio
import threading
from collections.abc import Callable
from types import TracebackType
from typing import final

from ._events import reach
from ._guard import Guard
from ._native import Claim


@final
class Lock:
    """How to ask for a lock. Threads and tasks may share one, and use it many times.

    Each use makes a claim of its own, so a lock is not re-entrant.
    """

    __slots__ = ("_blocks", "_new_claim")

    def __init__(self, new_claim: Callable[[], Claim]) -> None:
        self._new_claim = new_claim
        # The guard of each open `with` block, and the thread or task that entered it.
        self._blocks: list[tuple[object, Guard]] = []

    def acquire(self) -> Guard:
        """Waits for the lock. Ctrl-C ends the wait, and takes it out of the queue."""
        claim = self._new_claim()
        try:
            claim.acquire(True)
            return Guard(claim)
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

    def __enter__(self) -> Guard:
        guard = self.acquire()
        self._blocks.append((threading.get_ident(), guard))
        return guard

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave_block(threading.get_ident()).__exit__(kind, error, traceback)

    async def __aenter__(self) -> Guard:
        guard = await (await self.acquire_async()).__aenter__()
        self._blocks.append((asyncio.current_task(), guard))
        return guard

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            # The garbage collector is closing the coroutine of a loop that has stopped.
            task = None
        await self._leave_block(task).__aexit__(kind, error, traceback)

    def _leave_block(self, owner: object) -> Guard:
        blocks = self._blocks.copy()
        own = [block for block in blocks if block[0] == owner]
        # Frameworks may end a block on another thread or task than the one that began it.
        block = own[-1] if own else blocks[0]
        self._blocks.remove(block)
        return block[1]

"""Holding a lock, and giving it back."""

from __future__ import annotations

import asyncio
import logging
from types import TracebackType
from typing import final

from ._duration import Duration, seconds
from ._errors import Error, LockLost
from ._events import TaskCanceller, reach
from ._native import Claim

_log = logging.getLogger("dlock")


@final
class Guard:
    """A held lock, which is renewed in the background until it is released.

    The end of a `with` or `async with` block releases it, and raises `LockLost` if it
    was lost first. In `async with`, a loss also cancels the task.

    Of several locks, `token`, `key` and `slot` are those of the one named first.
    """

    __slots__ = ("_cancellers", "_claim", "_key", "_shard", "_slot", "_tokens")

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._tokens, self._key, self._slot, self._shard = claim.grant()
        self._cancellers: list[TaskCanceller] = []

    @property
    def token(self) -> int:
        """The fencing token. Send it with each write, so a lower one can be refused."""
        return self._tokens[0]

    @property
    def tokens(self) -> tuple[int, ...]:
        """One fencing token for each lock given to `Client.lock_all`, in that order."""
        return tuple(self._tokens)

    @property
    def slot(self) -> int:
        """A number below the lock's permits that no other holder has; 0 with one permit."""
        return self._slot

    @property
    def shard(self) -> int | None:
        """The shard's number, for a guard from `Client.shards`."""
        return self._shard

    @property
    def key(self) -> str:
        """The lock's key."""
        return self._key

    @property
    def held(self) -> bool:
        """Whether it is safe to work at this instant. Once false, it stays false."""
        return self._claim.is_held()

    def check(self) -> None:
        """Raises `LockLost`, with the cause, unless the lock is held."""
        self._claim.check()

    def wait_lost(self, timeout: Duration | None = None) -> LockLost | None:
        """Returns the cause once the lock is lost, or None at its release or `timeout`."""
        self._claim.wait_lost(seconds("timeout", timeout))
        return self._claim.loss()

    async def wait_lost_async(self) -> LockLost | None:
        """Returns the cause once the lock is lost, or None at its release."""
        await reach(self._claim, "lost")
        return self._claim.loss()

    def release(self, *, keep_for: Duration | None = None) -> None:
        """Releases the lock, and raises `LockLost` if it was lost first.

        With `keep_for`, the lock stays taken until that long after its grant. After
        `Unreachable` it is left to expire. A second call only repeats the result.
        """
        self._claim.release(seconds("keep_for", keep_for), True)
        self._claim.check_release()

    async def release_async(self, *, keep_for: Duration | None = None) -> None:
        """Does what `release` does. The release goes on if the task is cancelled."""
        self._claim.release(seconds("keep_for", keep_for), False)
        await reach(self._claim, "finished")
        self._claim.check_release()

    def __enter__(self) -> Guard:
        try:
            self.check()
        except BaseException:
            self._claim.release(None, False)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._claim.release(None, True)
        self._end_block(error)

    async def __aenter__(self) -> Guard:
        self.__enter__()
        self._cancellers.append(TaskCanceller(self._claim))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._claim.release(None, False)
        if self._cancellers.pop().close() and isinstance(error, asyncio.CancelledError):
            error = None
        # A coroutine that is being closed may not wait.
        if not isinstance(error, GeneratorExit):
            await reach(self._claim, "finished")
            self._end_block(error)

    def _end_block(self, error: BaseException | None) -> None:
        try:
            self._claim.check_release()
        except LockLost:
            # Ctrl-C, `sys.exit` and a cancellation from elsewhere must not be replaced.
            is_ordinary = error is None or isinstance(error, Exception)
            if is_ordinary and not isinstance(error, LockLost):
                raise
        except Error as failure:
            # The work was done under the lock. An exception might have it done again.
            _log.warning("%s is left to expire: %s", self._key, failure)

    def __repr__(self) -> str:
        return f"<dlock.Guard {self._key!r} token={self.token} held={self.held}>"

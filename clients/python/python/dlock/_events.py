"""Telling an asyncio loop when a claim reaches a stage."""

import asyncio
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary, ref

from ._native import Claim

Stage: TypeAlias = Literal["granted", "lost", "finished"]

_ids = itertools.count()


class _Dispatcher:
    """Runs one loop's callbacks as the library's thread posts their ids."""

    def __init__(self, loop: asyncio.AbstractEventLoop, kind: type[Claim]) -> None:
        self.mailbox = kind.mailbox()
        self.callbacks: dict[int, Callable[[], None]] = {}
        loop.add_reader(self.mailbox.fileno(), self._dispatch)

    def _dispatch(self) -> None:
        for posted in self.mailbox.take():
            self.call(posted)

    def call(self, posted: int) -> None:
        if callback := self.callbacks.get(posted):
            callback()


# Only its loop keeps a dispatcher alive. When a loop is closed with tasks still pending,
# the garbage collector can then end those tasks, which releases their claims.
_ByLoop: TypeAlias = WeakKeyDictionary[asyncio.AbstractEventLoop, ref[_Dispatcher]]
# Each copy of the native module has its own classes; see _zookeeper.py.
_dispatchers: defaultdict[type[Claim], _ByLoop] = defaultdict(WeakKeyDictionary)


class Subscription:
    """Has the running loop call back at a claim's stage, unless it is closed first."""

    __slots__ = ("_callbacks", "_claim", "_id")

    def __init__(
        self, claim: Claim, stage: Stage, callback: Callable[[], None]
    ) -> None:
        loop, kind = asyncio.get_running_loop(), type(claim)
        known = _dispatchers[kind].get(loop)
        dispatcher = known() if known else None
        if dispatcher is None:
            dispatcher = _Dispatcher(loop, kind)
            _dispatchers[kind][loop] = ref(dispatcher)
        self._callbacks, self._claim = dispatcher.callbacks, claim
        self._id = next(_ids)
        self._callbacks[self._id] = callback
        if not claim.subscribe(stage, dispatcher.mailbox, self._id):
            loop.call_soon(dispatcher.call, self._id)

    def close(self) -> None:
        del self._callbacks[self._id]
        self._claim.unsubscribe(self._id)


async def reach(claim: Claim, stage: Stage) -> None:
    """Waits until the claim is at this stage or a later one."""
    reached = asyncio.get_running_loop().create_future()

    def wake() -> None:
        if not reached.cancelled():
            reached.set_result(None)

    subscription = Subscription(claim, stage, wake)
    try:
        await reached
    finally:
        subscription.close()


class TaskCanceller:
    """Cancels the current task if a claim loses its lock, as `asyncio.timeout` does."""

    __slots__ = ("_claim", "_earlier", "_has_cancelled", "_subscription", "_task")

    def __init__(self, claim: Claim) -> None:
        task = asyncio.current_task()
        if task is None:
            raise RuntimeError("`async with` on a lock must be used inside a task")
        self._claim, self._task, self._has_cancelled = claim, task, False
        if sys.version_info >= (3, 11):
            self._earlier = task.cancelling()
        self._subscription = Subscription(claim, "lost", self._cancel)

    def _cancel(self) -> None:
        if loss := self._claim.loss():
            self._has_cancelled = self._task.cancel(str(loss))

    def close(self) -> bool:
        """Stops watching, and says whether this alone has cancelled the task."""
        self._subscription.close()
        if sys.version_info >= (3, 11) and self._has_cancelled:
            return self._task.uncancel() <= self._earlier
        return self._has_cancelled

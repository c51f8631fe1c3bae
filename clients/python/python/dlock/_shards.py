"""Iterating over the shards that a program is given."""

from __future__ import annotations

from contextlib import suppress
from typing import final

from . import _native
from ._errors import LockLost
from ._guard import Guard
from ._lock import Lock


@final
class Shards:
    """Yields a guard for each shard that this program is given, in `for` or `async for`.

    When a shard must move, its guard is lost: stop the work and release the guard. The
    iteration waits through outages, and ends after `close` or any other error.
    """

    __slots__ = ("_native", "_next")

    def __init__(self, native: _native.Shards) -> None:
        self._native, self._next = native, Lock(native.claim)

    def close(self) -> None:
        """Leaves the group, which loses every guard. Garbage collection does so too."""
        self._native.close()

    def __iter__(self) -> Shards:
        return self

    def __next__(self) -> Guard:
        try:
            while True:
                # A shard may move on before its guard is handed out.
                with suppress(LockLost):
                    return self._next.acquire()
        except EOFError:
            raise StopIteration from None

    def __aiter__(self) -> Shards:
        return self

    async def __anext__(self) -> Guard:
        try:
            while True:
                with suppress(LockLost):
                    return await self._next.acquire_async()
        except EOFError:
            raise StopAsyncIteration from None

    def __enter__(self) -> Shards:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Shards:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

from os import PathLike
from types import FrameType, TracebackType
from typing import final

from ._errors import LockLost
from ._guard import Guard

@final
class Mailbox:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class Claim:
    @staticmethod
    def mailbox() -> Mailbox: ...
    def acquire(self, block: bool) -> None: ...
    def grant(self) -> tuple[int, str]: ...
    def is_held(self) -> bool: ...
    def loss(self) -> LockLost | None: ...
    def wait_lost(self, timeout: float | None) -> None: ...
    def release(self, keep_for: float | None, block: bool) -> None: ...
    def check_release(self) -> None: ...
    def subscribe(self, stage: str, mailbox: Mailbox, id: int) -> bool: ...
    def unsubscribe(self, id: int) -> None: ...

class Blocks:
    def __enter__(self) -> Guard: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    def _open(self, frame: FrameType, claim: Claim, guard: Guard) -> None: ...
    def _close(self, frame: FrameType) -> Guard: ...

@final
class Client:
    @staticmethod
    def backend(
        url: str,
        namespace: str | None,
        holder: str | None,
        user: str | None,
        password: str | None,
        password_file: str | PathLike[str] | None,
        ca: bytes | None,
        identity: tuple[bytes, bytes] | None,
        compatibility: str | None,
        table: str | None,
        max_lease: float | None,
        kubeconfig: str | PathLike[str] | None,
        context: str | None,
    ) -> Client: ...
    @staticmethod
    def operator(
        server: str,
        token_file: str | PathLike[str],
        ca_file: str | PathLike[str] | None,
    ) -> Client: ...
    @staticmethod
    def from_env() -> Client: ...
    def claim(
        self,
        name: str,
        tag: str | None,
        timeout: float | None,
        shared: bool,
        permits: int | None,
        priority: int,
        lease: float | None,
        holder: str | None,
    ) -> Claim: ...
    def close(self) -> None: ...

"""Making a client."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias, final

from . import _native
from ._duration import Duration, seconds
from ._errors import Invalid
from ._lock import Lock
from ._shards import Shards
from ._zookeeper import ClientClass, ZooKeeperClient, is_zookeeper

File: TypeAlias = str | os.PathLike[str]


@final
class Client:
    """Takes locks. Make one and share it: between threads, event loops and forks."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.Client | ZooKeeperClient) -> None:
        self._native = native

    def lock(
        self,
        name: str,
        *,
        tag: str | None = None,
        timeout: Duration | None = None,
        shared: bool = False,
        permits: int | None = None,
        priority: int = 0,
        preempt_after: Duration | None = None,
        lease: Duration | None = None,
        holder: str | None = None,
    ) -> Lock:
        """Describes a lock, for `with`, `async with` or `acquire`.

        Args:
            tag: Picks one of any number of independent locks under this name.
            timeout: The longest wait, after which `NotAcquired` is raised. Zero only
                tries, and None waits for as long as it takes, through outages too.
            shared: Holds the lock together with other shared holders.
            permits: How many may hold the lock at once; by default one.
            priority: Goes ahead of waiters with a lower one.
            preempt_after: After waiting this long, revokes the holders with a lower
                priority that are in the way.
            lease: How long the lock stays taken after its holder dies; by default 15 s.
            holder: The name that others see; by default the pod's or the host's.

        Through the operator, the DistributedLock sets `permits`, `lease` and
        `preempt_after` instead.
        """
        timeout, lease = seconds("timeout", timeout), seconds("lease", lease)
        preempt_after = seconds("preempt_after", preempt_after)
        options = (
            tag,
            timeout,
            shared,
            permits,
            priority,
            preempt_after,
            lease,
            holder,
        )
        return Lock(partial(self._native.claim, name, *options))

    def lock_all(self, *locks: Lock, timeout: Duration | None = None) -> Lock:
        """Describes up to 32 locks to take together: all of them, or none.

        The guard is lost when any one is. Callers cannot deadlock, in whatever order
        they name the locks, and a lock that is named twice is taken once.

        Args:
            locks: What `lock` returned on one client, with no `timeout` of their own.
            timeout: The longest wait for all of them, as in `lock`.
        """
        if not locks:
            raise Invalid("lock_all needs at least one lock")
        for lock in locks:
            if not isinstance(lock, Lock):
                raise TypeError(
                    f"lock_all takes results of client.lock(), not {lock!r}"
                )
        limit = seconds("timeout", timeout)

        def new_claim() -> _native.Claim:
            first, *others = [lock._new_claim() for lock in locks]
            return first.together(others, limit)

        return Lock(new_claim)

    def shards(
        self,
        name: str,
        count: int,
        *,
        lease: Duration | None = None,
        holder: str | None = None,
    ) -> Shards:
        """Joins the programs that split `count` shards of this lock evenly.

        Every program must give the same `count`, which is at most 1,000. `lease` and
        `holder` are as in `lock`.
        """
        claim = self.lock(name, lease=lease, holder=holder)._new_claim()
        return Shards(claim.shards(count))

    def close(self) -> None:
        """Ends this client's waits and releases its locks, waiting for up to 2 s.

        Stop the work first. A program that exits normally need not call this.
        """
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    url: str,
    *,
    namespace: str | None = None,
    holder: str | None = None,
    user: str | None = None,
    password: str | None = None,
    password_file: File | None = None,
    ca_file: File | None = None,
    cert_file: File | None = None,
    key_file: File | None = None,
    compatibility: str | None = None,
    table: str | None = None,
    max_lease: Duration | None = None,
    kubeconfig: File | None = None,
    context: str | None = None,
) -> Client:
    """A client for the backend at `url`. It connects when it is first used.

    Args:
        namespace: Makes each key `<namespace>/<name>`.
        holder: The name that others see; by default the pod's or the host's.
        user: Outranks the URL's, and needs no escaping.
        password: The same.
        password_file: Holds the password, and is read again at each login.
        ca_file: Turns TLS on, and trusts these PEM certificates, not the system's.
        cert_file: Turns TLS on, and shows the server this PEM certificate chain.
        key_file: The chain's private key, if `cert_file` does not hold it.
        compatibility: Also excludes programs that lock in this way: `SetNX`,
            `LockTable`, `ShedLock`, `ClientGo` or `Curator`.
        table: Those programs' table, for `LockTable` and `ShedLock`.
        max_lease: Sets the backend's longest lease, for every client.
        kubeconfig: For the backend `kubernetes`, as in kubectl.
        context: The same.
    """
    if key_file is not None and cert_file is None:
        raise Invalid("key_file needs cert_file")
    ca = None if ca_file is None else _read("ca_file", ca_file)
    identity = None
    if cert_file is not None:
        chain = _read("cert_file", cert_file)
        identity = chain, chain if key_file is None else _read("key_file", key_file)

    def make(kind: ClientClass) -> _native.Client:
        return kind.backend(
            url=url,
            namespace=namespace,
            holder=holder,
            user=user,
            password=password,
            password_file=password_file,
            ca=ca,
            identity=identity,
            compatibility=compatibility,
            table=table,
            max_lease=seconds("max_lease", max_lease),
            kubeconfig=kubeconfig,
            context=context,
        )

    return _client(url, make)


def connect_operator(
    server: str, *, token_file: File, ca_file: File | None = None
) -> Client:
    """A client that goes through the operator, for the locks in its token's namespace.

    Args:
        server: The operator's URL, or several with commas between them.
        token_file: Holds a ServiceAccount token for the audience `dlock`.
        ca_file: Holds the certificates to trust in place of the system's.
    """
    return Client(_native.Client.operator(server, token_file, ca_file))


def from_env() -> Client:
    """A client for `DLOCK_BACKEND`, or else for the operator at `DLOCK_SERVER`.

    It uses the same keys as `dlock run` does with the same variables.
    """
    return _client(os.environ.get("DLOCK_BACKEND", ""), lambda kind: kind.from_env())


def _client(url: str, make: Callable[[ClientClass], _native.Client]) -> Client:
    return Client(ZooKeeperClient(make) if is_zookeeper(url) else make(_native.Client))


def _read(name: str, file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise Invalid(f"cannot read {name}: {error}") from error

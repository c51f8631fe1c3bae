"""Locks on Kubernetes Leases, PostgreSQL, MySQL, Redis or ZooKeeper.

client = dlock.connect("postgres://db/app")
with client.lock("nightly", timeout=60) as guard:
    report(guard.token)
"""

from ._client import Client, connect, connect_operator, from_env
from ._errors import (
    Corrupt,
    Error,
    Full,
    Invalid,
    LockLost,
    LockRevoked,
    NotAcquired,
    NotOwner,
    Refused,
    Unreachable,
)
from ._guard import Guard
from ._lock import Lock
from ._shards import Shards

__all__ = [
    "Client",
    "Corrupt",
    "Error",
    "Full",
    "Guard",
    "Invalid",
    "Lock",
    "LockLost",
    "LockRevoked",
    "NotAcquired",
    "NotOwner",
    "Refused",
    "Shards",
    "Unreachable",
    "connect",
    "connect_operator",
    "from_env",
]

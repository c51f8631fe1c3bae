"""ZooKeeper in the child of a process that has used it.

ZooKeeper's driver does its I/O on one global thread, which a child lacks and cannot
start again. So such a child loads a second copy of the native module, whose globals
are fresh. The other backends keep their state in the client, and need no copy.
"""

import os
import shutil
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from typing import Any, TypeAlias

from . import _native

ClientClass: TypeAlias = type[_native.Client]

# The native client class with which each process id has used ZooKeeper.
_used: dict[int, ClientClass] = {}


def is_zookeeper(url: str) -> bool:
    return url.strip().lower().startswith(("zk", "zookeeper"))


class ZooKeeperClient:
    """Stands in for a native client, and makes it again with each copy of the module."""

    def __init__(self, make: Callable[[ClientClass], _native.Client]) -> None:
        self._make, self._is_closed = make, False
        self._clients = {_native.Client: make(_native.Client)}

    def claim(self, *request: Any) -> _native.Claim:
        kind = _native.Client if self._is_closed else _usable_class()
        if kind not in self._clients:
            self._clients.setdefault(kind, self._make(kind))
        return self._clients[kind].claim(*request)

    def close(self) -> None:
        self._is_closed = True
        for client in list(self._clients.values()):
            client.close()


def _usable_class() -> ClientClass:
    pid = os.getpid()
    if pid not in _used:
        _used.setdefault(pid, _load_copy() if _used else _native.Client)
    return _used[pid]


def _load_copy() -> ClientClass:
    # The dynamic loader knows a library by its file and by its path, so both are new.
    with open(os.memfd_create("dlock"), "wb") as copy:
        with open(_native.__file__, "rb") as original:
            shutil.copyfileobj(original, copy)
        copy.flush()
        path = f"/proc/{os.getpid()}/fd/{copy.fileno()}"
        loader = ExtensionFileLoader(_native.__name__, path)
        module = module_from_spec(ModuleSpec(_native.__name__, loader, origin=path))
        loader.exec_module(module)
    kind: ClientClass = module.Client
    return kind

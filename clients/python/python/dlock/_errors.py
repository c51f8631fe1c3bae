"""The exceptions. No message holds a password."""


class Error(Exception):
    """The base of all dlock's exceptions."""


class NotAcquired(Error, TimeoutError):
    """The wait ended before the lock was granted. The message says who holds it."""


class LockLost(Error):
    """The lock is no longer held, and another may hold it already. Stop the work."""


class LockRevoked(LockLost):
    """The holder was told to stop. The lock moves on when it is released or expires."""


class Unreachable(Error, ConnectionError):
    """No answer came. The call can be repeated."""


class Invalid(Error, ValueError):
    """The input is wrong, and will be wrong next time too."""


class Full(Error):
    """A limit was reached, which the message names."""


class Refused(Error):
    """The server refused a password, token, certificate, privilege or setting."""


class NotOwner(Error):
    """The claim belongs to another caller."""


class Corrupt(Error):
    """The stored lock is damaged, or from a newer release."""

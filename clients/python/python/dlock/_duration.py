"""Durations as callers give them."""

from datetime import timedelta
from typing import TypeAlias

Duration: TypeAlias = float | timedelta


def seconds(name: str, duration: Duration | None) -> float | None:
    if duration is None or isinstance(duration, (int, float)):
        return duration
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    raise TypeError(f"{name} must be seconds or a timedelta, but is {duration!r}")

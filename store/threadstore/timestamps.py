"""Conversions between `datetime` and stored timestamps, which are microseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_current_microseconds() -> int:
    return time.time_ns() // 1000


def to_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def to_microseconds(value: datetime) -> int:
    """Convert `value`. A naive datetime is in local time, as everywhere in Python."""
    return ((value if value.tzinfo else value.astimezone()) - _EPOCH) // timedelta(microseconds=1)

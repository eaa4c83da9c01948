"""Validators for the arguments of public calls. Each error names the parameter and its value."""

import math
import reprlib
from datetime import datetime

from threadstore.errors import InvalidArgument, ThreadstoreError
from threadstore.timestamps import to_microseconds

MAX_INT64 = 2**63 - 1
"""Greater than every position, timestamp and revision."""
MAX_LIMIT = 100_000
MAX_NAME_BYTES = 512
"""The widest key has four identifiers, and a PostgreSQL index entry holds about 2,700 bytes."""


def validate_identifier(value: object, name: str, error: type[ThreadstoreError] = InvalidArgument) -> str:
    """Return `value` as an exact `str` if both databases can store it as an id, owner or metadata key."""
    if not isinstance(value, str):
        raise error(f"{name} must be a string, not {type(value).__name__}.")
    if not value:
        raise error(f"{name} must not be empty.")
    if len(value) > MAX_NAME_BYTES or len(value.encode("utf-8", "replace")) > MAX_NAME_BYTES:
        raise error(f"{name} is too long: {reprlib.repr(value)} exceeds {MAX_NAME_BYTES} bytes of UTF-8.")
    if "\0" in value:
        raise error(f"{name} contains a NUL character: {value!r}.")
    if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
        raise error(f"{name} contains a lone surrogate: {value!r}.")
    return str.__str__(value)


def validate_integer(value: object, name: str, *, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` if it is an integer from `minimum` to `maximum`, inclusive. A bool is rejected."""
    upper_bound = math.inf if maximum is None else maximum
    if isinstance(value, int) and type(value) is not bool and minimum <= value <= upper_bound:
        return int(value)
    expected_range = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise InvalidArgument(f"{name} must be an integer {expected_range}, not {reprlib.repr(value)}.")


def validate_optional_integer(
    value: object, name: str, *, minimum: int = 0, maximum: int | None = None
) -> None:
    """Raise `InvalidArgument` unless `value` is None or passes `validate_integer`."""
    if value is not None:
        validate_integer(value, name, minimum=minimum, maximum=maximum)


def validate_limit(value: int, name: str, minimum: int = 1) -> int:
    """Return `value` if it is a valid number of rows for one query."""
    return validate_integer(value, name, minimum=minimum, maximum=MAX_LIMIT)


def validate_revision(value: int | None, name: str) -> None:
    """Raise `InvalidArgument` unless `value` is None or a revision number."""
    if value is not None and not (isinstance(value, int) and type(value) is not bool and value >= 0):
        raise InvalidArgument(
            f"{name} must be a revision (an integer of at least 0), not {reprlib.repr(value)}."
        )


def validate_period(since: datetime | None, until: datetime | None) -> dict[str, int]:
    """Return the half-open interval [`since`, `until`) in microseconds, as statement parameters."""
    period = {"since": -MAX_INT64, "until": MAX_INT64}
    for name, value in (("since", since), ("until", until)):
        if value is None:
            continue
        if not isinstance(value, datetime):
            raise InvalidArgument(f"{name} must be a datetime, not {reprlib.repr(value)}.")
        try:
            period[name] = to_microseconds(value)
        except ValueError, OverflowError:
            raise InvalidArgument(
                f"{name}={value} is out of range for local time. Add a time zone."
            ) from None
    return period

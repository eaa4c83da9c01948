"""The options of `Store` that configure its runs."""

import reprlib
from dataclasses import dataclass

from threadstore.errors import InvalidArgument

_MAX_SECONDS = 10**9


@dataclass(frozen=True, slots=True)
class RunSettings:
    """Each value is in seconds, and has the name of its parameter."""

    lease_timeout: float
    event_retention: float
    grace_period: float

    def __post_init__(self) -> None:
        for name, minimum in (("lease_timeout", 0.2), ("event_retention", 0), ("grace_period", 0)):
            value = getattr(self, name)
            if type(value) not in (int, float) or not minimum <= value <= _MAX_SECONDS:
                raise InvalidArgument(
                    f"{name} must be a number of seconds from {minimum} to {_MAX_SECONDS:,}, "
                    f"not {reprlib.repr(value)}."
                )

    @property
    def lease_microseconds(self) -> int:
        return int(self.lease_timeout * 10**6)

    @property
    def retention_microseconds(self) -> int:
        return int(self.event_retention * 10**6)

    @property
    def renewal_interval(self) -> float:
        """The time between two renewals of a lease, and between two samples of a partial reply."""
        return min(1.0, self.lease_timeout / 5)

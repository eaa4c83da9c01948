"""The usage of a run's model call in progress, which is recorded even if the handler cannot record it."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from threadstore.messages.models import ValidatedMessage
from threadstore.messages.serialization import decode_json, encode_json
from threadstore.storage.usage import NO_USAGE, UsageRecord, add_output_estimate, create_usage_record
from threadstore.telemetry import log_failure
from threadstore.timestamps import get_current_microseconds

type UsageGetter = Callable[[], tuple[Any, str | None] | None]


class PartialUsage:
    """The arguments of `Run.set_partial_usage`. All of its records have one id, so the call counts once."""

    def __init__(self, get_usage: UsageGetter, estimated_input_tokens: int) -> None:
        self.record_id = uuid.uuid7().hex
        self._created_at = get_current_microseconds()
        self._get_usage = get_usage
        self._estimated_input_tokens = estimated_input_tokens

    def sample_record(self) -> UsageRecord | None:
        """Return the usage so far, without an estimate of the output. None if the call has not begun."""
        try:
            if (sample := self._get_usage()) is None:
                return None
            usage, model = sample
            record = create_usage_record(usage or NO_USAGE, model)
        except Exception as error:
            log_failure("Reading the partial usage of a run", error)
            record = create_usage_record(NO_USAGE)
        return record._replace(
            id=self.record_id,
            created_at=self._created_at,
            estimated_input_tokens=0 if record.input_tokens else self._estimated_input_tokens,
        )


def add_reply_estimate(record: UsageRecord, reply: Sequence[ValidatedMessage]) -> UsageRecord:
    return add_output_estimate(record, (decode_json(message.body) for message in reply))


def append_usage_line(partial_reply: str, record: UsageRecord | None) -> str:
    """Return the value of the column `partial_reply`, so that one statement stores both samples."""
    return partial_reply if record is None else f"{partial_reply}\n{encode_json(list(record))}"


def decode_usage_line(partial_reply: str | None) -> UsageRecord | None:
    _, _, line = (partial_reply or "").partition("\n")
    return msgspec.json.decode(line, type=UsageRecord) if line else None

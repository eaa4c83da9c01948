"""Start the run of a request, or find the run of an earlier attempt of it.

A run records the hashes of its request and of its input. With its status, they are all that retry detection
reads, so it works the same in every process.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from types import EllipsisType
from typing import Any, Literal

from threadstore import Conflict, Message, NotFound, Run, Thread
from threadstore.concurrency import NonRetryableConflict, retry_on_conflict
from threadstore.messages.serialization import Json
from threadstore.server.chat.adapter import build_destroyed_attempt_error
from threadstore.server.chat.request import ChatRequest, compute_json_hash, count_system_messages
from threadstore.server.etags import evaluate_if_match

UNSUCCESSFUL_STATUSES = ("failed", "cancelled", "abandoned")

_RETRY_LOOKBACK_RUNS = 100
_MAX_KEY_LENGTH = 255


@dataclass(slots=True)
class InputPlan:
    """The arguments of `thread.start_run` for one request."""

    messages: Sequence[Message | Json]
    parent_id: str | EllipsisType | None = ...
    on_conflict: Literal["reject", "enqueue", "branch"] = "branch"
    expected_revision: int | None = None
    skipped_indexes: Sequence[int] = ()
    """The indexes of the request's messages that are left out because they are erased."""
    foreign_echoes: Mapping[int, tuple[Json, Json]] = field(default_factory=dict)
    """By transcript index, the stored form and the client's copy of each reply of another model."""


@dataclass(frozen=True, slots=True)
class InputSource:
    """How a request's messages enter its thread."""

    plan_input: Callable[[int | None], Awaitable[InputPlan]]
    """Takes the revision that If-Match requires. It is called again after a concurrent write."""
    kind: Literal["history", "append", "branch"]
    """The messages are the whole history, follow the transcript's end, or follow a given message."""
    metadata: Mapping[tuple[str, str], Any] | None = None


def compute_key_hash(request: ChatRequest) -> str:
    """Hash the Idempotency-Key with the messages. 0.1.0 used this value as the id of the reply."""
    messages = request.messages[count_system_messages(request.messages) :]
    return compute_json_hash([request.idempotency_key, messages])


def is_run_active(run: Run) -> bool:
    return run.status in ("queued", "running")


async def plan_after_failure(thread: Thread, request: ChatRequest, latest_run: Run) -> InputPlan | None:
    """Return the plan for a request that repeats the input of `latest_run`, if that run was unsuccessful."""
    if latest_run.status in UNSUCCESSFUL_STATUSES and latest_run.fields.get("input_hash") == (
        compute_json_hash(request.messages)
    ):
        with suppress(NonRetryableConflict):
            return await _plan_repetition(thread, latest_run, is_append=True)
    return None


async def _plan_repetition(thread: Thread, earlier: Run, *, is_append: bool) -> InputPlan | None:
    """Answer the input of an unsuccessful run again. Return None if it must be treated as new input."""
    revision = await thread.get_revision_token()
    try:
        messages = [await thread.get(input_id, include_branches=True) for input_id in earlier.input_ids]
        if not messages and earlier.parent_id is not None:
            await thread.get(earlier.parent_id, include_branches=True)
    except NotFound:
        raise build_destroyed_attempt_error(thread.id) from None
    if not is_append:
        return InputPlan(messages, earlier.parent_id)
    try:
        _, *successors = await thread.around(str(earlier.leaf_id), before=0, after=1)
    except NotFound:
        return None
    if not successors:
        return InputPlan(messages, earlier.parent_id, expected_revision=revision)
    if earlier.input_ids[-1:] != [earlier.leaf_id] or any(
        message.data.get("role") != "user" for message in (*messages, *successors)
    ):
        return None
    # Other turns have followed the unanswered messages. Answering them in place would displace those turns.
    for input_id in earlier.input_ids:
        try:
            await thread.remove(input_id)
        except NotFound as error:
            raise Conflict(str(error)) from None
    return InputPlan(messages, on_conflict="enqueue")


class Admission:
    """One request's attempts to start its run, which are repeated after a concurrent write."""

    def __init__(self, thread: Thread, request: ChatRequest, source: InputSource, run_id: str) -> None:
        self._thread = thread
        self._request = request
        self._source = source
        self._run_id = run_id
        self.plan = InputPlan([])

    async def start_run(self, handler: Callable[[Run], Awaitable[None]]) -> Run:
        """Return a new run of `handler`, or an earlier attempt's run that is active or has completed.

        Raises:
            NonRetryableConflict: The request is an ambiguous retry, or would restore destroyed messages.
            HTTPException: 412, if If-Match is stale.
        """
        return await retry_on_conflict(lambda: self._try_start_run(handler), self._thread.revision)

    async def _try_start_run(self, handler: Callable[[Run], Awaitable[None]]) -> Run:
        thread, request, source = self._thread, self._request, self._source
        run_key = earlier = expected_revision = None
        if request.idempotency_key is not None:
            if source.kind == "history":
                # A save must not displace the reply of an attempt that starts after the lookup.
                expected_revision = await thread.get_revision_token()
            run_key, earlier = await self._find_keyed_attempt()
        elif request.is_retry:
            earlier = await self._find_keyless_attempt()
        if earlier is not None and earlier.status not in UNSUCCESSFUL_STATUSES:
            return earlier
        if request.is_retry and not await thread.revision() and await thread.was_deleted():
            raise NonRetryableConflict(
                f"Thread {thread.id!r} was deleted, possibly after this request's first attempt. To start a "
                "new conversation, send the request again as a first attempt."
            )
        plan = None
        if earlier is not None and source.kind != "history":
            plan = await _plan_repetition(thread, earlier, is_append=source.kind == "append")
        if plan is None:
            # A failed attempt has changed the revision itself, and If-Match held for that attempt.
            if request.if_match is not None and not await self._ends_transcript(earlier):
                expected_revision = await evaluate_if_match(thread, request.if_match)
            plan = await source.plan_input(expected_revision)
        self.plan = plan
        fields: Json = {"request_hash": self._request_hash}
        if source.kind == "append":
            fields["input_hash"] = compute_json_hash(request.messages)
        if run_key is not None:
            fields["key_hash"] = self._key_hash
        if request.is_resumable:
            fields["resumable"] = True
        try:
            run = await thread.start_run(
                handler,
                *plan.messages,
                parent_id=plan.parent_id,
                idempotency_key=run_key,
                on_conflict=plan.on_conflict,
                run_id=self._run_id,
                fields=fields,
                expected_revision=plan.expected_revision,
                metadata=source.metadata,
            )
        except NotFound as error:  # A concurrent write has removed the parent.
            raise Conflict(str(error)) from None
        if not run.is_new and run.fields.get("key_hash") != self._key_hash:
            raise Conflict(f"Run {run.id!r} has just taken the Idempotency-Key for other messages.")
        return run

    @cached_property
    def _key_hash(self) -> str:
        return compute_key_hash(self._request)

    @cached_property
    def _request_hash(self) -> str:
        return compute_json_hash([self._source.kind, sorted(self._request.body.items())])

    async def _ends_transcript(self, run: Run | None) -> bool:
        return run is not None and [run.leaf_id] == [last.id for last in await self._thread.slice(-1)]

    async def _find_keyed_attempt(self) -> tuple[str, Run | None]:
        """Return the key for a new run, and the latest attempt.

        The first run has the Idempotency-Key itself. A run's key is unique, so later ones get derived keys.
        """
        earlier, first_key = None, str(self._request.idempotency_key)[:_MAX_KEY_LENGTH]
        for attempt_number in count():
            run_key = f"{self._key_hash}.{attempt_number}" if attempt_number else first_key
            if (run := await self._thread.find_run(idempotency_key=run_key)) is None:
                break
            if run.fields.get("key_hash") != self._key_hash:
                continue
            if (earlier := run).status not in UNSUCCESSFUL_STATUSES:
                break
        return run_key, earlier

    async def _find_keyless_attempt(self) -> Run | None:
        runs = await self._thread.list_runs(limit=_RETRY_LOOKBACK_RUNS)
        earlier = next((run for run in runs if run.fields.get("request_hash") == self._request_hash), None)
        if earlier is None or earlier.status != "completed":
            return earlier
        if self._source.kind == "append":
            raise NonRetryableConflict(
                f"This retry equals a request that thread {self._thread.id!r} has answered in run "
                f"{earlier.id!r}. Either that response was lost, or this repeats the message. Read the "
                "thread, and send the request again if it is new. An Idempotency-Key avoids this error."
            )
        return None  # Another reply becomes a sibling of the first, which is right in both cases.

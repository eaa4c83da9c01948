"""Pair tool calls with their results. An "offset" is relative to the list of entries."""

import itertools
from collections import deque

import msgspec

from threadstore.compaction.entries import ViewEntry
from threadstore.formats.protocol import Part
from threadstore.formats.registry import PLAIN_FORMAT, PLAIN_TEXT_PARTS

_SIMPLE_KINDS = frozenset({"text", "call", "result"})


class PairedCall(msgspec.Struct, gc=False):
    """A call whose result must directly follow it."""

    entry: ViewEntry
    part: Part
    offset: int
    is_chained: bool = False
    """Whether its result follows a later turn, as some formats allow, so that it is a `CallChain` instead."""
    result_offset: int | None = None
    result: Part | None = None


class CallChain(msgspec.Struct, gc=False):
    """The messages of one call that stays open across turns, from the call to its latest result."""

    entries: list[ViewEntry]
    is_server_tool: bool = False
    is_open: bool = True


class CallPairing:
    """The calls and results in a list of entries.

    Call ids can repeat, so a result belongs to the nearest earlier open call with its id.
    """

    def __init__(self, entries: list[ViewEntry]) -> None:
        self.calls_by_offset: dict[int, list[PairedCall]] = {}
        self.paired_results: set[tuple[int, Part]] = set()
        """The offset and part of each result that a call in `calls_by_offset` has."""
        self.chains: list[CallChain] = []
        self.chained_results: dict[int, set[Part]] = {}
        """The results that continue a chain, and so are valid where they are, by offset."""
        self.orphaned_server_results: dict[int, list[Part]] = {}
        self._open_calls: dict[str, list[PairedCall]] = {}
        self._open_chains: dict[str, CallChain] = {}
        self._last_turn_offset = -1
        self._round: list[list[PairedCall]] = []
        """The calls of each message of the current reply, if its format sets `pairs_by_name`."""
        self._calls_by_name: dict[str, deque[PairedCall]] = {}
        """The calls of the last complete `_round`. The key "" has all of them."""
        for offset, entry in enumerate(entries):
            structure = entry.structure
            if structure.role in ("user", "system"):
                self._last_turn_offset = offset
            if structure.calls and structure.format.embeds_results:
                if len(structure.calls) > len(structure.results):
                    # One open call stands for all, because `Format.close_calls` closes them together.
                    self.calls_by_offset[offset] = [PairedCall(entry, structure.calls[-1], offset)]
                continue
            if self._round and structure.role != "assistant":
                self._index_calls_by_name(entries, offset)
            for result in structure.results:
                self._add_result(offset, entry, result)
            if structure.calls:
                self._add_calls(offset, entry)
                if structure.format.pairs_by_name:
                    self._round.append(self.calls_by_offset[offset])
            if "other" in structure.kinds:
                self._add_server_parts(offset, entry)

    def _add_result(self, offset: int, entry: ViewEntry, result: Part) -> None:
        if call := self._pop_call(result):
            if call.offset < self._last_turn_offset and call.entry.structure.format.results_may_lag:
                # As one group, the turns in between could not be dropped without the call.
                call.is_chained = True
                self.chains.append(CallChain([call.entry, entry], is_open=False))
                self.chained_results.setdefault(offset, set()).add(result)
                return
            call.result_offset, call.result = offset, result
            self.paired_results.add((offset, result))
            if result.stays_open:
                self._start_chain(result, CallChain([call.entry, entry]))
        elif self._continue_chain(entry, result):
            self.chained_results.setdefault(offset, set()).add(result)

    def _pop_call(self, result: Part) -> PairedCall | None:
        """Remove and return the open call that `result` answers."""
        # A call that pairs by name is in several collections, and is removed from the others lazily.
        calls = self._open_calls.get(result.id)
        while calls:
            if (call := calls.pop()).result is None:
                return call
        named_calls = self._calls_by_name.get(result.name)
        while named_calls and named_calls[0].result is not None:
            named_calls.popleft()
        return named_calls.popleft() if named_calls and not (result.id and named_calls[0].part.id) else None

    def _index_calls_by_name(self, entries: list[ViewEntry], offset: int) -> None:
        """Index the calls of `_round`, whose results start at `offset`, for the results without ids."""
        result_count = 0
        while offset < len(entries) and entries[offset].structure.results:
            result_count += len(entries[offset].structure.results)
            offset += 1
        # A streamed reply is several messages. If results are missing, the earlier messages were abandoned.
        is_complete = result_count == sum(map(len, self._round))
        self._calls_by_name = {}
        for call in itertools.chain.from_iterable(self._round if is_complete else reversed(self._round)):
            for name in {call.part.name, ""}:
                self._calls_by_name.setdefault(name, deque()).append(call)
        self._round = []

    def _add_calls(self, offset: int, entry: ViewEntry) -> None:
        calls = self.calls_by_offset[offset] = []
        for part in entry.structure.calls:
            if part.stays_open:
                self._start_chain(part, CallChain([entry]))
            else:
                calls.append(PairedCall(entry, part, offset))
        for call in reversed(calls):
            if call.part.id or not entry.structure.format.pairs_by_name:
                self._open_calls.setdefault(call.part.id, []).append(call)

    def _add_server_parts(self, offset: int, entry: ViewEntry) -> None:
        for part in entry.structure.parts:
            if part.kind != "other" or not part.id:
                continue
            if part.stays_open:
                self._start_chain(part, CallChain([entry], is_server_tool=True))
            elif not self._continue_chain(entry, part):
                self.orphaned_server_results.setdefault(offset, []).append(part)

    def _start_chain(self, part: Part, chain: CallChain) -> None:
        self._open_chains[part.id] = chain
        self.chains.append(chain)

    def _continue_chain(self, entry: ViewEntry, result: Part) -> bool:
        """Add `entry` to the open chain of `result`. Return False if there is none."""
        chain = self._open_chains.get(result.id)
        if chain is None:
            return False
        chain.entries.append(entry)
        if not result.stays_open:
            chain.is_open = False
            del self._open_chains[result.id]
        return True


def scan_valid_groups(entries: list[ViewEntry]) -> tuple[int, bool]:
    """Skip the leading groups that need no repair, at a fraction of the cost of `CallPairing`.

    Such a group is a text message, or calls that their results directly follow, in the same order.

    Returns:
        The offset of the last group that was entered, and whether all of `entries` need no repair.
    """
    group_offset, next_index, has_results = 0, None, False
    open_ids: deque[str] = deque()
    for offset, entry in enumerate(entries):
        structure = entry.structure
        if structure.parts is PLAIN_TEXT_PARTS and not open_ids:
            group_offset = offset
            continue
        format, role = structure.format, structure.role
        if (
            not structure.kinds <= _SIMPLE_KINDS
            or structure.empty
            or format is PLAIN_FORMAT
            or format.embeds_results
            or format.pairs_by_name
            or entry.index is None
            or entry.kind == "as text"
            or (
                open_ids and (entry.index != next_index or format is not entries[offset - 1].structure.format)
            )
        ):
            return group_offset, False
        next_index = entry.index + 1
        if structure.results:
            for result in structure.results:
                if not open_ids or result.stays_open or result.id != open_ids.popleft():
                    return group_offset, False
            if role != "tool" or structure.calls or (open_ids and format.results_key):
                return group_offset, False
            has_results = True
        elif open_ids and (has_results or not (format.splits_replies and structure.calls)):
            return group_offset, False
        elif role == "assistant" or (role == "user" and not structure.calls):
            if not open_ids:
                group_offset, has_results = offset, False
            for call in structure.calls:
                if call.stays_open:
                    return group_offset, False
                open_ids.append(call.id)
        else:
            return group_offset, False
    return group_offset, bool(entries) and not open_ids

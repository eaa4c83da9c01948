"""The integrity checks of one thread.

Rows are checked against their content hashes, and the header and checkpoints against the rows. `verify.py`
runs these checks over a whole store.
"""

from collections.abc import AsyncIterator, Container, Iterable
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Table, delete, update

from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import (
    branches,
    deleted_ancestors,
    drafts,
    messages,
    metadata,
    nodes,
    superseded,
    tombstones,
)
from threadstore.database.tables.attachments import attachments_table
from threadstore.database.tables.runs import run_events, runs
from threadstore.formats.attachments import is_split_body
from threadstore.formats.tokens import estimate_tokens
from threadstore.messages.serialization import (
    compute_prefix_hash,
    decode_json,
    format_prefix_hash,
    has_version,
)
from threadstore.namespaces import CHECKPOINTS, REBUILDABLE, RETAINED_CHECKPOINTS
from threadstore.storage.attachments import delete_unreferenced_attachments, find_unreferenced_ids
from threadstore.storage.checkpoints import (
    CoveredRange,
    parse_covered_range,
    parse_list_key,
    read_valid_ranges,
)
from threadstore.storage.headers import (
    MISSING_HEADER,
    UPDATE_HEADER,
    ThreadHeader,
    ThreadKey,
    lock_header,
    read_header,
)
from threadstore.storage.listing import SELECT_TITLE_AND_FIELDS
from threadstore.storage.metadata import decode_or_none, delete_entry
from threadstore.storage.reads import scan_rows
from threadstore.storage.runs.integrity import find_run_problems
from threadstore.storage.tree import mark_search_outdated
from threadstore.storage.tree_integrity import TreeChecker, Violation
from threadstore.storage.verification_report import Problem, ProblemKind, Verification

_LARGE_BODY_LENGTH = 100_000  # In characters. Hashing a batch of shorter bodies takes under 20 ms.
_BRANCH_COLUMN_NAMES = (
    "ordinal",
    "revision",
    "updated_at",
    "last_active",
    "explicit",
    "hidden_by",
    "former_parents",
    "role",
    "tokens",
    "pinned",
)
"""The columns of a branch row that neither `_check_message` nor `TreeChecker` decodes."""

_UPDATE_TOKENS = (
    update(messages)
    .where(match_thread(messages), messages.c.position == bind_parameter("position"))
    .values(tokens=bind_parameter("tokens"))
)
_UPDATE_SEQUENCE = (
    update(branches)
    .where(match_thread(branches), branches.c.id == bind_parameter("id"))
    .values(sequence=bind_parameter("sequence"))
)
_DELETE_NODE = delete(nodes).where(match_thread(nodes), nodes.c.id == bind_parameter("id"))


def _coerce_integer(value: Any) -> int:
    """Return `value`, or 0 if it is not an integer. SQLite allows any type in any column."""
    return value if type(value) is int else 0


def _has_column_type(column: Column[Any], value: Any) -> bool:
    if value is None:
        return bool(column.nullable)
    if isinstance(column.type, Boolean):
        return value in (0, 1)
    return type(value) is (int if isinstance(column.type, BigInteger) else str)


def _are_valid_fields(text: Any) -> bool:
    return text is None or (type(text) is str and type(decode_or_none(text)) is dict)


class ThreadVerifier:
    """Checks one thread, or an owner's metadata if the key's `thread_id` is empty.

    Args:
        transaction: A read transaction, or a write transaction if `repair` is true.
        thread_key: The thread to check.
        repair: Whether to rebuild derived data that is corrupt.
        empty_tables: Tables to skip, because they recently had no rows of the thread.
    """

    def __init__(
        self,
        transaction: Transaction,
        thread_key: ThreadKey,
        *,
        repair: bool,
        empty_tables: Container[Table] = (),
    ) -> None:
        self.report = Verification()
        self.has_repairable_problem = False
        self._transaction = transaction
        self._thread_key = thread_key
        self._repair = repair
        self._empty_tables = empty_tables
        self._covered_ranges: dict[tuple[str, object], CoveredRange | None] = {}
        self._is_transcript_intact = self._are_bodies_intact = True
        self._tree_checker = TreeChecker()
        self._has_rows = self._has_tree_rows = False
        self._max_revision = self._max_position = self._max_erased_revision = self._max_sequence = 0

    async def check_thread(self) -> None:
        """Run every check, and record the results in `report`."""
        transaction, thread_key = self._transaction, self._thread_key
        header = await (lock_header if self._repair else read_header)(transaction, thread_key)
        await self._check_metadata()
        if not thread_key["thread_id"]:
            return
        if header.branched:
            # A history row's body may be in a branch row that was just added.
            self._empty_tables = ()
        await self._check_branches()
        async for row in self._scan_unless_empty(superseded):
            self.report.superseded += row["body"] != ""
            self._tree_checker.add_row(superseded, row)
            await self._check_message("superseded", row)
        token_count, prefix = await self._check_transcript()
        async for row in self._scan_unless_empty(nodes):
            self._tree_checker.add_row(nodes, row)
            self._check_column_types("node", nodes, row)
            self._max_position = max(self._max_position, _coerce_integer(row["ordinal"]))
        async for row in self._scan_unless_empty(drafts):
            self.report.drafts += 1
            await self._check_message("draft", row)
            self._check_column_types("draft", drafts, row, ["parent_id"])
        async for row in self._scan_unless_empty(tombstones):
            self._tree_checker.add_row(tombstones, row)
            self._check_column_types("tombstone", tombstones, row)
            self._max_erased_revision = max(self._max_erased_revision, _coerce_integer(row["revision"]))
        async for row in self._scan_unless_empty(deleted_ancestors):
            self._check_column_types("deleted_ancestor", deleted_ancestors, row)
        if runs not in self._empty_tables or run_events not in self._empty_tables:
            thread_exists = header is not MISSING_HEADER
            async for run_id, reason in find_run_problems(
                transaction, thread_key, thread_exists=thread_exists
            ):
                self._report_problem("run", run_id, reason)
        if attachments_table not in self._empty_tables:
            await self._check_attachments()
        for violation in self._tree_checker.list_violations():
            await self._handle_violation(violation)
        for title, fields in await transaction.fetch_rows(SELECT_TITLE_AND_FIELDS, thread_key):
            if isinstance(title, bytes) or not _are_valid_fields(fields):
                self._report_problem("thread", None, "its title or fields cannot be decoded")
        if header is not MISSING_HEADER or self._has_rows:
            self.report.threads = 1
            await self._check_header(header, token_count, prefix)

    async def _scan_unless_empty(self, table: Table) -> AsyncIterator[dict[str, Any]]:
        # The messages table is never skipped: missing a row that was just added would look like corruption.
        if table not in self._empty_tables:
            async for row in scan_rows(self._transaction, table, self._thread_key):
                self._has_rows = True
                yield row

    def _report_problem(
        self, kind: ProblemKind, row_id: Any, reason: str, *, is_repairable: bool = False
    ) -> None:
        self.has_repairable_problem |= is_repairable
        owner, thread_id = self._thread_key["owner"], self._thread_key["thread_id"]
        problem = Problem(kind, owner, thread_id, row_id and str(row_id), reason)
        self.report.add_problem(problem, repaired=is_repairable and bool(self._repair))

    def _check_column_types(
        self, kind: ProblemKind, table: Table, row: dict[str, Any], names: Iterable[str] | None = None
    ) -> None:
        """Check the columns `names`, or all columns. SQLite allows any type in any column."""
        for name in names or row:
            if not _has_column_type(table.c[name], row[name]):
                self._report_problem(
                    kind, row.get("id", row.get("ancestor_id")), f"its {name} cannot be decoded"
                )

    async def _check_branches(self) -> None:
        async for row in self._scan_unless_empty(branches):
            self._has_tree_rows = True
            self.report.inactive_messages += 1
            self._tree_checker.add_row(branches, row)
            await self._check_message("branch", row)
            self._check_column_types("branch", branches, row, _BRANCH_COLUMN_NAMES)
            self._max_revision = max(
                self._max_revision, _coerce_integer(row["last_active"]), _coerce_integer(row["hidden_by"])
            )
            self._max_position = max(self._max_position, _coerce_integer(row["ordinal"]))
            self._max_sequence = max(self._max_sequence, _coerce_integer(row["sequence"]))

    async def _check_attachments(self) -> None:
        """Report unreferenced attachments. Each other one was checked against the version of its message."""
        unreferenced_ids = await find_unreferenced_ids(self._transaction, self._thread_key)
        # A corrupt row may be the one that refers to an attachment, which must then be kept.
        is_repairable = self._are_bodies_intact
        for attachment_id in unreferenced_ids:
            self._report_problem(
                "attachment", attachment_id, "no message refers to it", is_repairable=is_repairable
            )
        if unreferenced_ids and is_repairable and self._repair:
            await delete_unreferenced_attachments(self._transaction, self._thread_key)

    async def _handle_violation(self, violation: Violation) -> None:
        self._report_problem(
            violation.kind, violation.id, violation.reason, is_repairable=violation.is_repairable
        )
        if not (violation.is_repairable and self._repair):
            return
        params = {**self._thread_key, "id": violation.id}
        if violation.kind == "node":
            await self._transaction.run_statement(_DELETE_NODE, params)
        else:
            self._max_sequence += 1
            await self._transaction.run_statement(
                _UPDATE_SEQUENCE, {**params, "sequence": self._max_sequence}
            )
            await mark_search_outdated(self._transaction, self._thread_key, 0)

    async def _check_message(self, kind: ProblemKind, row: dict[str, Any]) -> bool:
        """Check an active, inactive, superseded or draft row. Return True if its body matches its version."""
        self._has_rows = True
        self._max_revision = max(
            self._max_revision,
            _coerce_integer(row.get("revision")),
            _coerce_integer(row.get("superseded_by")),
        )
        self._max_position = max(self._max_position, _coerce_integer(row.get("position")))
        if kind == "superseded" and row["body"] == "":
            return True  # `TreeChecker` finds the row that has the body.
        qualifier = f" at revision {row['revision']}" if kind == "superseded" else ""
        body = row["body"]
        is_large = type(body) is str and len(body) > _LARGE_BODY_LENGTH
        if not await run_in_thread_if(is_large, has_version, body, row["version"]):
            reason = "refers to a missing attachment" if is_split_body(body) else "does not match its version"
            self._report_problem(kind, row["id"], f"its body{qualifier} {reason}")
            self._are_bodies_intact = False
            return False
        if not (
            _are_valid_fields(row["fields"]) and type(row["id"]) is str and type(row["created_at"]) is int
        ):
            self._report_problem(kind, row["id"], f"its envelope{qualifier} cannot be decoded")
        return True

    async def _check_metadata(self) -> None:
        async for row in self._scan_unless_empty(metadata):
            namespace, key = row["namespace"], row["key"]
            entry_id, reason = f"{namespace}/{key}", "its value does not match its version"
            if has_version(row["value"], row["version"]):
                if namespace in (CHECKPOINTS, RETAINED_CHECKPOINTS):
                    self._collect_checkpoints(key, decode_json(row["value"]))
            elif namespace not in REBUILDABLE:
                self._report_problem("metadata", entry_id, reason)
            else:
                self._report_problem("checkpoint", entry_id, reason, is_repairable=True)
                if self._repair:
                    await delete_entry(self._transaction, self._thread_key, namespace, key)

    def _collect_checkpoints(self, key: str, value: Any) -> None:
        """Record each checkpoint in `value` once, although it may be both listed and retained."""
        for offset, checkpoint in enumerate(value if isinstance(value, list) else ()):
            covered = parse_covered_range(checkpoint)
            self._covered_ranges[parse_list_key(key), covered or offset] = covered

    async def _check_transcript(self) -> tuple[int, int]:
        """Check the current messages and the checkpoints. Return the token count and the prefix hash."""
        message_count = token_count = prefix = 0
        async for row in scan_rows(self._transaction, messages, self._thread_key):
            self._tree_checker.add_row(messages, row)
            self._is_transcript_intact &= await self._check_message("message", row)
            prefix += compute_prefix_hash([str(row["version"])], message_count)
            message_count += 1
            token_count += _coerce_integer(row["tokens"])
        ranges = list(self._covered_ranges.values())
        valid_ranges = await read_valid_ranges(self._transaction, self._thread_key, set(filter(None, ranges)))
        self.report.messages = message_count
        self.report.checkpoints = len(ranges)
        self.report.outdated_checkpoints = sum(covered not in valid_ranges for covered in ranges)
        return token_count, prefix

    async def _check_header(self, header: ThreadHeader, token_count: int, prefix: int) -> None:
        expected = header._replace(
            revision=max(_coerce_integer(header.revision), self._max_revision, self._max_erased_revision),
            message_count=self.report.messages,
            tokens=token_count,
            prefix_hash=format_prefix_hash(prefix),
            last_position=max(_coerce_integer(header.last_position), self._max_position),
            erased=max(_coerce_integer(header.erased), self._max_erased_revision),
        )
        is_branched_valid = type(header.branched) is int and (
            self._has_tree_rows <= header.branched <= expected.revision
        )
        if not is_branched_valid:
            expected = expected._replace(branched=max(expected.revision, 1) if self._has_tree_rows else 0)
        if header == expected and header is not MISSING_HEADER:
            return
        reason = "; ".join(
            f"its {name} is {stored_value!r:.40}, and its rows give {expected_value!r}"
            for name, stored_value, expected_value in zip(ThreadHeader._fields, header, expected, strict=True)
            if stored_value != expected_value
        )
        if header is MISSING_HEADER:
            reason = "the thread has rows in other tables, but none in threadstore_threads"
        # The stored prefix hash may be the only remaining evidence of a corrupt row's version.
        is_repairable = self._is_transcript_intact or header.prefix_hash == expected.prefix_hash
        self._report_problem("head", None, reason, is_repairable=is_repairable)
        if is_repairable and self._repair:
            await self._rebuild_header(header, expected)

    async def _rebuild_header(self, header: ThreadHeader, expected: ThreadHeader) -> None:
        if header.tokens != expected.tokens:
            expected = expected._replace(tokens=await self._recount_tokens())
        if header is MISSING_HEADER:
            created = await lock_header(self._transaction, self._thread_key, create=True)
            expected = expected._replace(
                incarnation=created.incarnation, created_at=created.created_at, updated_at=created.updated_at
            )
        # Other processes keep using a cached header or view until these two fields change.
        expected = expected._replace(revision=expected.revision + 1, rewritten=expected.revision + 1)
        await self._transaction.run_statement(UPDATE_HEADER, {**self._thread_key, **expected._asdict()})

    async def _recount_tokens(self) -> int:
        """Estimate each message's tokens again and return the total. The wrong count may be in a row."""
        total = 0
        async for row in scan_rows(self._transaction, messages, self._thread_key):
            if has_version(row["body"], row["version"]):
                token_count = estimate_tokens(decode_json(row["body"]))
            else:
                token_count = _coerce_integer(row["tokens"])
            if token_count != row["tokens"]:
                await self._transaction.run_statement(_UPDATE_TOKENS, {**row, "tokens": token_count})
            total += token_count
        return total

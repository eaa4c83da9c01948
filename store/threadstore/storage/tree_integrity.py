"""The invariants that relate the rows of a thread's tree. `verify` and import share these pure checks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from sqlalchemy import Table

from threadstore.database.tables import ROOT_ID, branches, messages, nodes, superseded, tombstones

TREE_TABLES = (branches, superseded, messages, nodes, tombstones)
"""The order in which `TreeChecker` takes the tables, so that it need not keep the transcript's ids."""

_CAUSES = ("updated", "moved", "deleted", "shifted", "deactivated", "inactive", "replaced")


class Violation(NamedTuple):
    """A row that breaks an invariant."""

    kind: Literal["branch", "node", "superseded"]
    id: str
    reason: str
    is_repairable: bool = False
    """True for derived data: the `sequence` of a branch row, or a redundant node row."""


class _InactiveRow(NamedTuple):
    parent_id: str
    version: str
    is_hidden: bool


class TreeChecker:
    """Checks one thread. Its memory use grows only with the branch rows and the history rows without a body.

    Pass the tables to `add_row` in the order of `TREE_TABLES`, and their rows in primary key order.
    """

    def __init__(self) -> None:
        self._violations: list[Violation] = []
        self._inactive_rows: dict[str, _InactiveRow] = {}
        self._sequences: set[int] = set()
        self._visible_child_ids: dict[str, list[str]] = defaultdict(list)
        self._active_parent_ids = [ROOT_ID]
        self._unresolved_versions: dict[tuple[str, str], int] = {}
        """The revision of a history row, by the id and version for which no body has been found."""
        self._history_id: str | None = None
        self._history_versions: set[str] = set()
        """The versions of `_history_id` that have a body."""

    def add_row(self, table: Table, row: Mapping[str, Any]) -> None:
        if table is branches:
            self._add_branch_row(row)
        elif table is superseded:
            self._add_history_row(row)
        elif self._inactive_rows or self._unresolved_versions:
            self._check_against_branches(table, row)

    def list_violations(self) -> list[Violation]:
        """Return every violation among the rows that were added."""
        missing_bodies = [
            Violation("superseded", message_id, f"no row has its body at revision {revision}")
            for (message_id, _), revision in self._unresolved_versions.items()
        ]
        return [*self._violations, *self._find_unreachable_rows(), *missing_bodies]

    def _add_branch_row(self, row: Mapping[str, Any]) -> None:
        self._inactive_rows[row["id"]] = _InactiveRow(row["parent_id"], row["version"], row["hidden_by"] != 0)
        if row["hidden_by"] == 0:
            self._visible_child_ids[row["parent_id"]].append(row["id"])
        sequence = row["sequence"]
        if type(sequence) is not int or sequence < 0 or sequence in self._sequences:
            reason = f"its sequence {sequence!r:.40} is not a unique non-negative integer"
            self._violations.append(Violation("branch", row["id"], reason, is_repairable=True))
        self._sequences.add(sequence)

    def _add_history_row(self, row: Mapping[str, Any]) -> None:
        message_id, version = row["id"], row["version"]
        if row["cause"] not in _CAUSES:
            reason = f"its cause {row['cause']!r:.40} at revision {row['revision']} is unknown"
            self._violations.append(Violation("superseded", message_id, reason))
        if message_id != self._history_id:
            self._history_id, self._history_versions = message_id, set()
            if inactive_row := self._inactive_rows.get(message_id):
                self._history_versions.add(inactive_row.version)
        if row["body"] != "":
            self._history_versions.add(version)
            self._unresolved_versions.pop((message_id, version), None)
        elif version == "":
            if row["fields"] is not None:
                reason = f"it was pruned, but still has fields at revision {row['revision']}"
                self._violations.append(Violation("superseded", message_id, reason))
        elif version not in self._history_versions:
            self._unresolved_versions.setdefault((message_id, version), row["revision"])

    def _check_against_branches(self, table: Table, row: Mapping[str, Any]) -> None:
        message_id = row["id"]
        if table is messages:
            self._unresolved_versions.pop((message_id, row["version"]), None)
            if message_id in self._visible_child_ids:
                self._active_parent_ids.append(message_id)
        if message_id not in self._inactive_rows:
            return
        if table is nodes:
            violation = Violation("node", message_id, "its id also has a branch row", is_repairable=True)
        elif table is messages:
            violation = Violation("branch", message_id, "its id is also in the transcript")
        else:
            violation = Violation("branch", message_id, "its id also has a tombstone, so it was erased")
        if violation not in self._violations[-1:]:  # An erased id has one tombstone per version.
            self._violations.append(violation)

    def _find_unreachable_rows(self) -> Iterator[Violation]:
        """Yield one violation for each missing parent and each cycle, and none for the rows below them."""
        child_ids, pending_ids = dict(self._visible_child_ids), list(self._active_parent_ids)
        while pending_ids:
            pending_ids += child_ids.pop(pending_ids.pop(), ())
        unreachable_ids = [row_id for ids in child_ids.values() for row_id in ids]
        visited_ids: set[str] = set()
        for row_id in unreachable_ids:
            path_ids = set()
            while row_id not in visited_ids:
                visited_ids.add(row_id)
                path_ids.add(row_id)
                parent_id = self._inactive_rows[row_id].parent_id
                parent = self._inactive_rows.get(parent_id)
                if parent is None or parent.is_hidden:
                    state = "does not exist" if parent is None else "was hidden by a rewind"
                    yield Violation("branch", row_id, f"its parent {parent_id!r:.80} {state}")
                elif parent_id in path_ids:
                    yield Violation("branch", row_id, f"its parent_id {parent_id!r:.80} forms a cycle")
                else:
                    row_id = parent_id

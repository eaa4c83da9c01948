"""The report that `store.verify` returns."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Literal

ProblemKind = Literal[
    "message",
    "branch",
    "node",
    "superseded",
    "draft",
    "attachment",
    "tombstone",
    "deleted_ancestor",
    "metadata",
    "run",
    "thread",
    "head",
    "checkpoint",
    "search",
    "file",
]

MAX_LISTED_PROBLEMS = 1000


@dataclass(frozen=True, slots=True)
class Problem:
    """One inconsistency that `store.verify` found."""

    kind: ProblemKind
    """The kind of data affected. `head`, `checkpoint` and `search` are derived, and can be repaired."""
    owner: str
    thread: str
    """The thread id. Empty for data that belongs to no thread."""
    id: str | None
    """The message id, or the namespace and key of a metadata entry."""
    reason: str
    repaired: bool = False

    def __str__(self) -> str:
        location = [
            f"{name} {value!r}" for name, value in (("owner", self.owner), ("thread", self.thread)) if value
        ]
        location.append(self.kind if self.id is None else f"{self.kind} {self.id!r}")
        return f"{', '.join(location)}: {self.reason}{' (repaired)' if self.repaired else ''}"


@dataclass(slots=True)
class Verification:
    """The numbers of items that `store.verify` checked, and the problems that it found."""

    threads: int = 0
    messages: int = 0
    superseded: int = 0
    drafts: int = 0
    checkpoints: int = 0
    outdated_checkpoints: int = 0
    """The number of checkpoints that are valid on no branch. They are not corrupt, and no view uses them."""
    found: int = 0
    """The number of problems found."""
    repaired: int = 0
    """The number of problems repaired."""
    problems: list[Problem] = dataclasses.field(default_factory=list)
    """The first 1,000 problems."""
    inactive_messages: int = 0
    """The number of messages outside the transcripts, including those that a rewind has hidden."""

    @property
    def ok(self) -> bool:
        """True if no unrepaired problem remains."""
        return self.found == self.repaired

    def add_problem(self, problem: Problem, *, repaired: bool = False) -> None:
        self.found += 1
        self.repaired += repaired
        if len(self.problems) < MAX_LISTED_PROBLEMS:
            self.problems.append(copy.replace(problem, repaired=repaired))

    def merge(self, other: Verification) -> None:
        """Add the counts and problems of `other` to this report."""
        for name in self.__dataclass_fields__:
            if value := getattr(other, name):
                setattr(self, name, getattr(self, name) + value)
        del self.problems[MAX_LISTED_PROBLEMS:]

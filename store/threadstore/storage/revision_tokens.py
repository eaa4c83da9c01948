"""Revision tokens, which distinguish a thread from a deleted one that had the same id and revision."""

from typing import Self


class RevisionToken(int):
    """A revision number of one incarnation of a thread, as `thread.get_revision_token` returns it.

    As `expected_revision`, it also causes a `Conflict` if the thread was deleted and created again.
    """

    incarnation: int
    """A random number that is assigned when the thread is created. 0 if the thread does not exist."""

    def __new__(cls, revision: int, incarnation: int = 0) -> Self:
        token = super().__new__(cls, revision)
        token.incarnation = incarnation
        return token

    def matches(self, expected_revision: int | None) -> bool:
        """Return True if a write with `expected_revision` would be accepted at this revision."""
        return matches_revision(expected_revision, self, self.incarnation)


def matches_revision(expected_revision: int | None, revision: int, incarnation: int) -> bool:
    """Return True if `expected_revision` is None, or identifies `revision` of `incarnation`."""
    if expected_revision is None:
        return True
    # The token of a missing thread matches any incarnation, because a first write creates the row first.
    if isinstance(expected_revision, RevisionToken) and expected_revision.incarnation not in (0, incarnation):
        return False
    return expected_revision == revision

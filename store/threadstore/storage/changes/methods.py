"""The methods of `Thread` and `Store` that watch for changes."""

from collections.abc import AsyncGenerator
from dataclasses import replace

from threadstore.errors import InvalidArgument
from threadstore.storage.changes.log import Change
from threadstore.storage.handles import DEFAULT_OWNER, StoreHandle, ThreadHandle
from threadstore.storage.headers import MISSING_HEADER, read_header
from threadstore.storage.revision_tokens import RevisionToken
from threadstore.validation import MAX_INT64, validate_optional_integer, validate_revision


class ThreadWatchMethods(ThreadHandle):
    async def watch_changes(
        self, after_revision: int | None = None, *, after: int | None = None
    ) -> AsyncGenerator[Change]:
        """Yield this thread's changes, from any process, until the store closes.

        The first change is the thread's current state, unless it is at `after_revision`. Changes of one kind
        may coalesce, but the latest is never missed.

        Args:
            after_revision: The revision that the caller has seen, or None if it has seen none. The
                `revision` of a `write` also tells the thread from a later one that has the same id.
            after: The `cursor` of the last change that an earlier watch yielded. The changes since then that
                created no revision are yielded too.

        Yields:
            Each write, change of a run's status, change of the title or fields, and deletion.

        Raises:
            InvalidArgument: `after_revision` is not a revision, or `after` is not a cursor.
        """
        validate_revision(after_revision, "after_revision")
        validate_optional_integer(after, "after", maximum=MAX_INT64)
        feed = self._store._get_runtime().changes
        async with feed.subscribe((self.owner, self.id)) as watcher:
            if after is not None:
                watcher.cursor = watcher.missed_cursor = after
            header = await read_header(self._database, self._key)
            revision = RevisionToken(header.revision, header.incarnation)
            if header is MISSING_HEADER:
                if after_revision:
                    yield Change(self.owner, self.id, 0, "delete", watcher.cursor)
            elif after_revision is None or not revision.matches(after_revision):
                yield Change(self.owner, self.id, revision, "write", watcher.cursor)
            is_deletion_inferred = False
            while changes := await watcher.take_changes():
                for change in changes:
                    if change.kind == "delete":
                        revision = RevisionToken(0)
                        if is_deletion_inferred:
                            continue
                    elif change.kind == "write" and 0 < revision < change.revision:
                        revision = RevisionToken(change.revision, revision.incarnation)
                    elif change.kind == "write":
                        # The header may have shown this write already, or the thread may be another or gone.
                        header = await read_header(self._database, self._key)
                        seen_revision, revision = revision, RevisionToken(header.revision, header.incarnation)
                        if seen_revision and not revision:
                            is_deletion_inferred = True
                            yield replace(change, revision=0, kind="delete")
                        if not revision or revision.matches(seen_revision):
                            continue
                    is_deletion_inferred = False
                    yield replace(change, revision=revision) if change.kind == "write" else change


class StoreWatchMethods(StoreHandle):
    async def get_change_cursor(self) -> int:
        """Return a value for `after` with which `watch_changes` yields every change from now on."""
        return await self._get_runtime().changes.read_cursor()

    async def watch_changes(
        self, *, all_owners: bool = False, after: int | None = None
    ) -> AsyncGenerator[Change]:
        """Yield the changes to this owner's threads, from any process, until the store closes.

        The watch begins with the iteration. Changes of one kind to one thread may coalesce, but the latest
        is never missed.

        Args:
            all_owners: Whether to watch every owner's threads. The store must be unscoped.
            after: The `cursor` of the last change that an earlier watch yielded. Of the deletions since
                then, only those of the last two minutes are included.

        Yields:
            Each write, change of a run's status, change of a title or fields, and deletion.

        Raises:
            InvalidArgument: `after` is not a cursor, or `all_owners` is true on a scoped store.
        """
        validate_optional_integer(after, "after", maximum=MAX_INT64)
        if not isinstance(all_owners, bool):
            raise InvalidArgument(f"all_owners must be True or False, not {all_owners!r:.80}.")
        if all_owners and self.owner != DEFAULT_OWNER:
            raise InvalidArgument(
                f"This store is confined to {self.owner!r}. Pass all_owners=True on the unscoped store."
            )
        feed = self._get_runtime().changes
        async with feed.subscribe((None if all_owners else self.owner, None)) as watcher:
            watcher.missed_cursor = after
            while changes := await watcher.take_changes():
                for change in changes:
                    yield change

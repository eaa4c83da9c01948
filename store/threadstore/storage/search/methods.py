"""The public search methods of `Thread` and `Store`."""

from datetime import datetime

from threadstore.database.protocol import require_unbound
from threadstore.errors import InvalidArgument
from threadstore.storage.handles import DEFAULT_OWNER, StoreHandle, ThreadHandle, trace_read
from threadstore.storage.search.request import SearchRequest, validate_boolean
from threadstore.storage.search.searcher import Hit
from threadstore.storage.search.service import SearchService, SearchStatus


class StoreSearchMethods(StoreHandle):
    """Search in an owner's threads."""

    _search_service: SearchService

    async def search(
        self,
        query: str,
        limit: int = 10,
        *,
        role: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        include_branches: bool = False,
        offset: int = 0,
        all_owners: bool = False,
    ) -> list[Hit]:
        """Search the messages and titles of all of this owner's threads.

        A message that forks inherited is one hit, and so is a system prompt that threads share.

        Args:
            query: The words to search for.
            limit: The maximum number of hits, after the filters.
            role: Only messages for which `role_of` returns this.
            tool: Only messages with a call or result of the tool of this name.
            since: Only messages created at or after this time. A naive datetime is in local time.
            until: Only messages created before this time.
            include_branches: Whether to search inactive messages too. `Hit.is_active` identifies them.
            offset: The number of hits to skip.
            all_owners: Whether to search every owner's threads. `Hit.owner` identifies them.

        Returns:
            The hits, best match first.

        Raises:
            InvalidArgument: An argument is invalid, or `all_owners` is true on a scoped store.
        """
        if validate_boolean(all_owners, "all_owners") and self.owner != DEFAULT_OWNER:
            raise InvalidArgument(
                f"This store is confined to {self.owner!r}. Pass all_owners=True on the unscoped store."
            )
        request = SearchRequest(
            None if all_owners else self.owner,
            None,
            query,
            limit,
            role=role,
            tool=tool,
            since=since,
            until=until,
            include_branches=include_branches,
            offset=offset,
        )
        return await self._search_service.search(self._database, request)

    async def update_search_index(self, *, include_embeddings: bool = True) -> None:
        """Index and embed every committed message: of every owner, or of one if this store is scoped.

        A failure of the embedding function is not raised. `get_search_status` reports it.

        Args:
            include_embeddings: Whether to wait for the embedding too, if the store has `embed`.
        """
        await self._search_service.update(self._database, self.owner or None, include_embeddings)

    async def start_search_indexing(self) -> None:
        """Keep every owner's search index up to date in the background, until the store is closed.

        The first search does this too, and so does opening a store with `embed`.

        Raises:
            InvalidArgument: This store is bound to a session.
        """
        require_unbound(self._database, "background indexing")
        self._search_service.start()

    async def get_search_status(self) -> SearchStatus:
        """Return how far indexing and embedding are behind: for every owner, or for a scoped store's."""
        return await self._search_service.read_status(self._database, self.owner or None)


class ThreadSearchMethods(ThreadHandle):
    """Search in one thread."""

    _store: StoreSearchMethods

    @trace_read
    async def search(
        self,
        query: str,
        limit: int = 10,
        *,
        role: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        include_branches: bool = False,
        offset: int = 0,
    ) -> list[Hit]:
        """Search the text of this thread's messages.

        Args:
            query: The words to search for.
            limit: The maximum number of hits, after the filters.
            role: Only messages for which `role_of` returns this.
            tool: Only messages with a call or result of the tool of this name.
            since: Only messages created at or after this time. A naive datetime is in local time.
            until: Only messages created before this time.
            include_branches: Whether to search inactive messages too. `Hit.is_active` identifies them.
            offset: The number of hits to skip.

        Returns:
            The hits, best match first.

        Raises:
            InvalidArgument: An argument is invalid.
        """
        request = SearchRequest(
            self.owner,
            self.id,
            query,
            limit,
            role=role,
            tool=tool,
            since=since,
            until=until,
            include_branches=include_branches,
            offset=offset,
        )
        return await self._store._search_service.search(self._database, request)

"""Load the path to a conversation's entry, on any branch."""

from contextlib import suppress

from msgspec import structs

from threadstore import Message, NotFound, Thread

NAMESPACE = "pydantic-ai"
RECORD_KEY = (NAMESPACE, "record")


async def load_path(thread: Thread, head_id: str, limit: int | None = None) -> list[Message]:
    """Return the last `limit` messages of the current or inactive branch that ends at `head_id`.

    Raises:
        NotFound: `thread` has no entry `head_id`.
    """
    start = -(limit or 0)
    if limit and (tail := await thread.slice(start)) and tail[-1].id == head_id:
        return tail
    try:
        return (await thread.load(leaf_id=head_id))[start:]
    except NotFound:
        transcript = await thread.load()
    try:
        return (await _load_from_revisions(thread, head_id, transcript))[start:]
    except NotFound:
        # The entry still belongs to this thread if it is the erased head of one of the record's branches.
        record = await thread.metadata.get(*RECORD_KEY)
        if not record or head_id not in (record["head_id"], *record["branches"]):
            raise
        if head_id == record["head_id"]:
            return transcript[start:]
        return (await _load_erased_branch(thread, head_id))[start:]


async def _load_erased_branch(thread: Thread, head_id: str) -> list[Message]:
    """Return the path to the nearest remaining ancestor of the erased entry `head_id`."""
    entry_id, visited_ids = head_id, set()
    while entry_id not in visited_ids:
        visited_ids.add(entry_id)
        # A message that has an id is matched by that id, so its data is irrelevant.
        [match] = await thread.match_messages([Message({}, entry_id)], partial=True)
        entry_id = match.erased_parent_id or entry_id
        with suppress(NotFound):
            return await thread.load(leaf_id=entry_id)
    return []


async def _load_from_revisions(thread: Thread, entry_id: str, transcript: list[Message]) -> list[Message]:
    """Return the path to `entry_id` in the last revision that contained it.

    Release 0.1.0 stored an inactive branch only in earlier revisions.

    Raises:
        NotFound: No retained revision contains `entry_id`.
    """
    await thread.versions(entry_id)  # Raises NotFound without reading the log.
    current_by_id, before = {message.id: message for message in transcript}, None
    while changes := await thread.log(before=before):
        for change in changes:
            messages = await thread.load(at=change.revision - 1) if change.deleted else []
            if entry_id in (ids := [message.id for message in messages]):
                path = (current_by_id.get(each.id, each) for each in messages[: ids.index(entry_id) + 1])
                # With their origins, save would refuse to undo the write that removed these messages.
                return [structs.replace(message, origin=None) for message in path]
        before = changes[-1].revision
    raise NotFound(f"Thread {thread.id!r} no longer has the branch of entry {entry_id!r}.")

"""A ChatKit store that restricts each request to the threads and attachments of its owner."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from secrets import token_hex
from typing import Any, override
from weakref import WeakValueDictionary

from chatkit import store as chatkit
from chatkit.types import Attachment, Page, ThreadItem, ThreadMetadata
from chatkit.widgets import DynamicWidgetRoot
from pydantic import BaseModel, TypeAdapter

from threadstore import Conflict, InvalidArgument, Message, NotFound, Store, Thread, ThreadInfo
from threadstore.concurrency import retry_on_conflict

_ITEM_ADAPTER: TypeAdapter[ThreadItem] = TypeAdapter(ThreadItem)
_ATTACHMENT_ADAPTER: TypeAdapter[Attachment] = TypeAdapter(Attachment)
_ATTACHMENTS_NAMESPACE = "chatkit.attachments"
_CHATKIT_FIELDS = {"format": "chatkit"}
"""The thread fields that distinguish ChatKit threads from the owner's other threads."""
_PLACEHOLDER_ID = "__fake_id__"
"""The id that the Agents SDK assigns to every output item of a Chat Completions model."""

# A retry reaches the store as a newest-first read, followed by deletions and no write in between.
_last_paged_thread: ContextVar[tuple[str, str] | None] = ContextVar("threadstore_last_paged", default=None)


class ChatKitStore[Context](chatkit.Store[Context]):
    """An implementation of ChatKit's `Store` that stores each item as a message of a thread.

    Every method takes the request's `context`, and accesses only the data of `owner(context)`. It raises
    `InvalidArgument` if that owner is None or empty. Another owner's data is treated as nonexistent.

    Args:
        store: An async store.
        owner: A function that takes a request's context and returns the name of the authenticated user.

    Raises:
        InvalidArgument: `store` is not a `threadstore.Store`, or `owner` is not callable.
    """

    def __init__(self, store: Store, *, owner: Callable[[Context], str]) -> None:
        if not isinstance(store, Store):
            raise InvalidArgument(f"store must be a threadstore.Store, not {type(store)}.")
        if not callable(owner):
            raise InvalidArgument(f"owner must be a function of the request's context, not {owner!r:.80}.")
        self._store = store
        self._get_owner = owner
        # ChatKit saves the object that it created or loaded again at the end of a reply.
        self._stored_threads: WeakValueDictionary[tuple[str, str, int], ThreadMetadata] = (
            WeakValueDictionary()
        )

    async def thread(self, thread_id: str, context: Context) -> Thread:
        """Return the `Thread` that stores a ChatKit thread, for search, history and checkpoints.

        Args:
            thread_id: The ChatKit thread's id.
            context: The request's context.

        Returns:
            The thread, scoped to the request's owner.

        Raises:
            chatkit.store.NotFoundError: The thread does not exist.
        """
        await self.load_thread(thread_id, context)
        return self._get_scoped_store(context).thread(thread_id)

    @override
    def generate_thread_id(self, context: Context) -> str:
        """Return a thread id with ChatKit's prefix and 128 random bits."""
        return _generate_id("thread")

    @override
    def generate_item_id(
        self, item_type: chatkit.StoreItemType, thread: ThreadMetadata, context: Context
    ) -> str:
        """Return an item id with ChatKit's prefix for `item_type` and 128 random bits."""
        return _generate_id(item_type)

    @override
    async def load_thread(self, thread_id: str, context: Context) -> ThreadMetadata:
        """Return the metadata of the thread `thread_id`.

        Raises:
            chatkit.store.NotFoundError: The thread does not exist, or is not a ChatKit thread.
        """
        store = self._get_scoped_store(context)
        info = await store.thread(thread_id).info()
        if info is None or "chatkit" not in info.fields:
            raise chatkit.NotFoundError(f"Thread {thread_id!r} does not exist.")
        thread = _parse_thread_metadata(info)
        self._stored_threads[store.owner, thread_id, id(thread)] = thread
        return thread

    @override
    async def save_thread(self, thread: ThreadMetadata, context: Context) -> None:
        """Create `thread` or update its metadata, preserving thread fields that ChatKit does not use.

        Raises:
            chatkit.store.NotFoundError: The thread was deleted after the object `thread` was loaded or saved.
        """
        stored_thread = self._get_scoped_store(context).thread(thread.id)
        info = await stored_thread.info()
        if info is None and (stored_thread.owner, thread.id, id(thread)) in self._stored_threads:
            raise chatkit.NotFoundError(f"Thread {thread.id!r} was deleted.")
        serialized = _serialize_model(thread, include=ThreadMetadata.model_fields.keys() - {"id", "title"})
        fields = {**(info.fields if info else {}), **_CHATKIT_FIELDS, "chatkit": serialized}
        await stored_thread.update(title=thread.title or "", fields=fields)
        self._stored_threads[stored_thread.owner, thread.id, id(thread)] = thread

    @override
    async def load_threads(
        self, limit: int, after: str | None, order: str, context: Context
    ) -> Page[ThreadMetadata]:
        """Return up to `limit` ChatKit threads that follow the cursor `after`, ordered by latest activity.

        Raises:
            InvalidArgument: `order` is not "asc" or "desc", or `limit` or `after` is invalid.
        """
        page = await self._get_scoped_store(context).threads(
            limit=limit, cursor=after or None, fields=_CHATKIT_FIELDS, oldest_first=not _is_descending(order)
        )
        threads = [_parse_thread_metadata(info) for info in page]
        return Page(data=threads, has_more=page.next is not None, after=page.next)

    @override
    async def delete_thread(self, thread_id: str, context: Context) -> None:
        """Delete the thread `thread_id` and its attachment records, if it exists."""
        with suppress(chatkit.NotFoundError):
            for attachment in await self.load_attachments(thread_id, context):
                await self.delete_attachment(attachment.id, context)
            await self._get_scoped_store(context).thread(thread_id).delete()

    @override
    async def load_thread_items(
        self, thread_id: str, after: str | None, limit: int, order: str, context: Context
    ) -> Page[ThreadItem]:
        """Return one page of a thread's items.

        Args:
            thread_id: The thread's id.
            after: An item id or the previous page's `after` cursor. None requests the first page.
            limit: The maximum number of items.
            order: "asc" for oldest first, or "desc" for newest first.
            context: The request's context.

        Returns:
            The items that follow `after` in the given order.

        Raises:
            chatkit.store.NotFoundError: The thread or the item `after` does not exist.
            InvalidArgument: `order` or `limit` is invalid.
        """
        thread = await self.thread(thread_id, context)
        try:
            if _is_descending(order):
                page = await thread.page(limit=limit, before=after or None, newest_first=True)
                _last_paged_thread.set((thread.owner, thread.id))
            else:
                page = await thread.page(limit=limit, after=after or None)
        except NotFound as error:
            raise chatkit.NotFoundError(str(error)) from error
        items = [_parse_item(message, thread) for message in page]
        return Page(data=items, has_more=page.next is not None, after=page.next)

    @override
    async def add_thread_item(self, thread_id: str, item: ThreadItem, context: Context) -> None:
        """Append `item`, under a new id if its id is `__fake_id__` or belongs to another item.

        Raises:
            chatkit.store.NotFoundError: The thread does not exist, or `item` is erased or inactive.
        """
        thread, data = await self.thread(thread_id, context), _serialize_model(item)
        _last_paged_thread.set(None)
        if item.id != _PLACEHOLDER_ID:
            with suppress(Conflict):
                await thread.append(data)
                return
            # ChatKit adds a workflow again when it resumes. A different item must not overwrite it.
            [match] = await thread.match_messages([data], partial=True)
            is_same_item = match.stored is None or match.stored.data.get("created_at") == data["created_at"]
            if is_same_item and match.status in ("inactive", "erased"):
                raise chatkit.NotFoundError(f"Item {item.id!r} of thread {thread_id!r} is {match.status}.")
            if is_same_item:
                with suppress(NotFound):  # An earlier version of an inactive item.
                    await thread.edit(item.id, data)
                return
        await thread.append(Message(data, _generate_id("message")))

    @override
    async def save_item(self, thread_id: str, item: ThreadItem, context: Context) -> None:
        """Replace the item that has `item.id`, or append `item` if there is none.

        Raises:
            chatkit.store.NotFoundError: The thread does not exist.
        """
        thread = await self.thread(thread_id, context)
        if messages := await _find_item_messages(thread, item.id):
            await thread.edit(str(messages[0].id), _serialize_model(item))
        else:
            await self.add_thread_item(thread_id, item, context)

    @override
    async def load_item(self, thread_id: str, item_id: str, context: Context) -> ThreadItem:
        """Return the item `item_id`.

        Raises:
            chatkit.store.NotFoundError: The thread or the item does not exist.
        """
        thread = await self.thread(thread_id, context)
        if messages := await _find_item_messages(thread, item_id):
            return _parse_item(messages[0], thread)
        raise chatkit.NotFoundError(f"Thread {thread_id!r} has no item {item_id!r}.")

    @override
    async def delete_thread_item(self, thread_id: str, item_id: str, context: Context) -> None:
        """Remove the item `item_id` from the transcript, if it exists.

        The items that a retry removes become an inactive branch. Others remain only in the thread's history.

        Raises:
            chatkit.store.NotFoundError: The thread does not exist.
        """
        thread = await self.thread(thread_id, context)
        if _last_paged_thread.get() == (thread.owner, thread.id) and await _try_deactivate(thread, item_id):
            return
        for message in await _find_item_messages(thread, item_id):
            with suppress(NotFound):
                await thread.remove(str(message.id))

    @override
    async def save_attachment(self, attachment: Attachment, context: Context) -> None:
        """Store the record of `attachment` in the owner's metadata, and link it to its thread.

        Raises:
            chatkit.store.NotFoundError: The thread `attachment.thread_id` does not exist.
        """
        if attachment.thread_id is not None:
            thread = await self.thread(attachment.thread_id, context)
            await thread.metadata.set(_ATTACHMENTS_NAMESPACE, attachment.id, True)
        owner_metadata = self._get_scoped_store(context).metadata
        await owner_metadata.set(_ATTACHMENTS_NAMESPACE, attachment.id, _serialize_model(attachment))

    @override
    async def load_attachment(self, attachment_id: str, context: Context) -> Attachment:
        """Return the record of an attachment.

        Args:
            attachment_id: The attachment's id.
            context: The request's context.

        Returns:
            The record. The file's bytes belong to the application's `AttachmentStore`.

        Raises:
            chatkit.store.NotFoundError: The attachment does not exist.
        """
        record = await self._get_scoped_store(context).metadata.get(_ATTACHMENTS_NAMESPACE, attachment_id)
        if record is None:
            raise chatkit.NotFoundError(f"Attachment {attachment_id!r} does not exist.")
        return _ATTACHMENT_ADAPTER.validate_python(record)

    async def load_attachments(self, thread_id: str, context: Context) -> list[Attachment]:
        """Return the attachments that were last sent in a thread.

        Args:
            thread_id: The thread's id.
            context: The request's context.

        Returns:
            The attachment records that `delete_thread` would delete.

        Raises:
            chatkit.store.NotFoundError: The thread does not exist.
        """
        thread = await self.thread(thread_id, context)
        attachments = []
        for attachment_id in await thread.metadata.items(_ATTACHMENTS_NAMESPACE):
            with suppress(chatkit.NotFoundError):
                attachments.append(await self.load_attachment(attachment_id, context))
        return [attachment for attachment in attachments if attachment.thread_id == thread_id]

    @override
    async def delete_attachment(self, attachment_id: str, context: Context) -> None:
        """Delete the record of the attachment `attachment_id`, if it exists."""
        await self._get_scoped_store(context).metadata.delete(_ATTACHMENTS_NAMESPACE, attachment_id)

    def _get_scoped_store(self, context: Context) -> Store:
        return self._store.scoped(self._get_owner(context))


def _generate_id(item_type: chatkit.StoreItemType) -> str:
    # ChatKit's ids have 32 random bits, so a collision is likely within 80,000 ids.
    return chatkit.default_generate_id(item_type) + token_hex(12)


def _serialize_model(model: BaseModel, **options: Any) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, **options)


def _parse_thread_metadata(info: ThreadInfo) -> ThreadMetadata:
    return ThreadMetadata.model_validate({**info.fields["chatkit"], "id": info.id, "title": info.title})


def _parse_item(message: Message, thread: Thread) -> ThreadItem:
    # In a fork, the stored thread_id is the parent's.
    item = _ITEM_ADAPTER.validate_python({**message.data, "id": message.id, "thread_id": thread.id})
    # Validation prefers the named widget classes, which drop a template's unknown properties.
    if item.type == "widget" and _serialize_model(item.widget) != message.data["widget"]:
        item.widget = DynamicWidgetRoot.model_validate(message.data["widget"])
    return item


def _is_descending(order: str) -> bool:
    if order not in ("asc", "desc"):
        raise InvalidArgument(f"order must be 'asc' or 'desc', not {order!r:.80}.")
    return order == "desc"


async def _find_item_messages(thread: Thread, item_id: str) -> list[Message]:
    """Return the messages that `item_id` refers to, newest first.

    The placeholder id refers to every item of the current reply that was added under that id.
    """
    if item_id != _PLACEHOLDER_ID:
        try:
            return [await thread.get(item_id)]
        except NotFound:
            return []
    messages = []
    async for message in thread.iterate(newest_first=True):
        if message.data.get("type") in ("user_message", "client_tool_call"):
            break
        if message.data.get("id") == _PLACEHOLDER_ID:
            messages.append(message)
    return messages


async def _try_deactivate(thread: Thread, item_id: str) -> bool:
    """Move the item `item_id` to an inactive branch if it ends the transcript. Return True if it did."""

    async def deactivate_last_item() -> bool:
        snapshot = await thread.load_snapshot(-2)
        if len(snapshot.messages) < 2 or snapshot.messages[-1].id != item_id:
            return False
        await thread.create_branch(parent_id=snapshot.messages[0].id, expected_revision=snapshot.revision)
        return True

    return await retry_on_conflict(deactivate_last_item, thread.revision, max_attempts=None)

"""The ids of responses, output items and Anthropic messages. Each contains the id of its thread.

A lookup therefore needs no index, and reads only the owner's own thread of that name.
"""

import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

from threadstore import InvalidArgument, Store, Thread
from threadstore.server.chat.request import ChatRequest, compute_json_hash

_MAX_THREAD_ID_BYTES = 256
_ID_PATTERN = re.compile(r"[a-z]+_(?:[0-9]+x)?t[0-9a-f]{15}([\w-]{2,342})", re.ASCII)


def create_thread_handle(store: Store, prefix: str, request: ChatRequest) -> Thread:
    """Return a new thread. Every attempt of a request that has an Idempotency-Key gets the same one."""
    key = request.idempotency_key
    suffix = secrets.token_hex(12) if key is None else compute_json_hash([key, request.messages])[:24]
    return store.thread(f"{prefix}_{suffix}")


def generate_reply_id(prefix: str, thread: Thread) -> str:
    encoded_id = thread.id.encode()
    if len(encoded_id) > _MAX_THREAD_ID_BYTES:
        raise InvalidArgument(
            f"The thread id has {len(encoded_id)} bytes. This protocol's limit is {_MAX_THREAD_ID_BYTES}."
        )
    return f"{prefix}_t{secrets.token_hex(8)[1:]}{urlsafe_b64encode(encoded_id).decode().rstrip('=')}"


def format_item_id(label: str, reply_id: str) -> str:
    """Return the id of an item of a response. `label` is its type's prefix and a number, as in `msg_0`."""
    return f"{label}x{reply_id.partition('_')[2]}"


def find_thread_id(object_id: object) -> str | None:
    """Return the thread id that an id of this module contains. Return None for any other value."""
    if isinstance(object_id, str) and (match := _ID_PATTERN.fullmatch(object_id)):
        with suppress(ValueError):
            return urlsafe_b64decode(f"{match[1]}==").decode()
    return None


def find_thread(store: Store, object_id: object) -> Thread | None:
    """Return a handle on the thread that `find_thread_id` names, without I/O."""
    with suppress(InvalidArgument):
        return None if (thread_id := find_thread_id(object_id)) is None else store.thread(thread_id)
    return None

"""Responses items as thread messages: their ids, validation, rendering and paging.

An item is stored exactly as it was sent. Its generated id is in the envelope, and the defaults that OpenAI
adds are applied only when it is rendered.
"""

import re
import secrets
from dataclasses import dataclass
from typing import Any, Self

from fastapi import Request

from threadstore import InvalidArgument, Message, NotFound, Thread
from threadstore.messages.serialization import Json
from threadstore.server.errors import OpenAIRequestError

_DEFAULT_PAGE_SIZE = 20
_MAX_PAGE_SIZE = 100
_ROLES = ("user", "assistant", "system", "developer")
_ID_PATTERN = re.compile(r"\w[\w.:=+-]{0,511}", re.ASCII)
_PLACEHOLDER_IDS = (None, "", "__fake_id__")
"""The Agents SDK gives the last of these to every item of a Chat Completions model."""
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fc",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "shell_call": "sh",
    "shell_call_output": "sho",
}
_REQUIRED_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "message": {"role": (str,), "content": (str, list)},
    "function_call": {"call_id": (str,), "name": (str,), "arguments": (str,)},
    "function_call_output": {"output": (str, list)},
    "custom_tool_call": {"call_id": (str,), "name": (str,), "input": (str,)},
    "custom_tool_call_output": {"call_id": (str,), "output": (str, list)},
}
"""Other item types are stored unchecked, because OpenAI keeps adding them."""
_TYPE_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


def generate_object_id(prefix: str) -> str:
    """Return a new id in OpenAI's format, such as `conv_` followed by 48 hexadecimal digits."""
    return f"{prefix}_{secrets.token_hex(24)}"


def validate_type(value: Any, param: str, *types: type) -> None:
    """Raise `OpenAIRequestError` unless `value`, the request parameter `param`, has one of `types`."""
    if value is None:
        raise OpenAIRequestError(f"{param} is required.", param, "missing_required_parameter")
    if not isinstance(value, types):
        expected = " or ".join(_TYPE_NAMES[expected_type] for expected_type in types)
        raise OpenAIRequestError(f"{param} must be {expected}, not {value!r:.80}.", param, "invalid_type")


def get_item_type(item: Json) -> Any:
    """Return the `type` of `item`. A message and an item reference may omit it."""
    if item.get("type") is not None:
        return item["type"]
    return "item_reference" if "id" in item and item.keys() <= {"id", "type"} else "message"


def get_id_prefix(item: Json) -> str:
    return _ID_PREFIXES.get(str(get_item_type(item)), "item")


def parse_item(item: Any, param: str) -> Message:
    """Validate the request parameter `param`, and return it as a message with its own id or a new one."""
    validate_type(item, param, dict)
    validate_type(item_type := get_item_type(item), f"{param}.type", str)
    for name, types in _REQUIRED_FIELDS.get(item_type, {}).items():
        validate_type(item.get(name), f"{param}.{name}", *types)
    if item_type == "message":
        if item["role"] not in _ROLES:
            detail = f"{param}.role must be one of {', '.join(_ROLES)}, not {item['role']!r:.80}."
            raise OpenAIRequestError(detail, f"{param}.role")
        for index, part in enumerate(item["content"] if isinstance(item["content"], list) else ()):
            validate_type(part, f"{param}.content[{index}]", dict)
    if (item_id := item.get("id")) in _PLACEHOLDER_IDS:
        return Message(item, generate_object_id(get_id_prefix(item)))
    if not (isinstance(item_id, str) and _ID_PATTERN.fullmatch(item_id)):
        detail = f"{param}.id must be at most 512 letters, digits or any of `_.:=+-`, not {item_id!r:.80}."
        raise OpenAIRequestError(detail, f"{param}.id")
    return Message(item, item_id)


def render_item(message: Message) -> Json:
    """Return a stored item as OpenAI returns it: with `id`, `type`, `status`, and content as parts."""
    item = message.data | {"id": message.id, "type": (item_type := get_item_type(message.data))}
    if isinstance(item_type, str) and item_type in _REQUIRED_FIELDS:
        item["status"] = item.get("status") or "completed"
    if item_type == "message" and isinstance(text := item.get("content"), str):
        # A client sends these items back to a model, which rejects `input_text` in an assistant message.
        is_output = item.get("role") == "assistant"
        part_fields = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        item["content"] = [{**part_fields, "text": text}]
    return item


def render_item_list(messages: list[Message], *, has_more: bool = False) -> Json:
    return {
        "object": "list",
        "data": list(map(render_item, messages)),
        "first_id": messages[0].id if messages else None,
        "last_id": messages[-1].id if messages else None,
        "has_more": has_more,
    }


async def require_item(thread: Thread, item_id: str, param: str | None = None) -> Message:
    """Return an item of the transcript. Raise status 404, naming `param`, if there is none."""
    try:
        return await thread.get(item_id)
    except NotFound, InvalidArgument:
        raise OpenAIRequestError(f"No item has the id {item_id!r:.80}.", param, None, 404) from None


@dataclass(frozen=True, slots=True)
class ItemQuery:
    """The validated `after`, `limit` and `order` query parameters of a request that lists items."""

    after: str | None
    limit: int
    newest_first: bool

    @classmethod
    def from_request(cls, request: Request) -> Self:
        query = request.query_params
        limit, order = query.get("limit", str(_DEFAULT_PAGE_SIZE)), query.get("order", "desc")
        if not (re.fullmatch("[0-9]{1,3}", limit) and 1 <= int(limit) <= _MAX_PAGE_SIZE):
            raise OpenAIRequestError(f"limit must be from 1 to {_MAX_PAGE_SIZE}, not {limit!r:.80}.", "limit")
        if order not in ("asc", "desc"):
            raise OpenAIRequestError(f"order must be asc or desc, not {order!r:.80}.", "order")
        return cls(query.get("after") or None, int(limit), newest_first=order == "desc")

    def select_page(self, messages: list[Message]) -> Json:
        """Return the requested page of `messages`, as OpenAI's list object."""
        ordered, start = messages[::-1] if self.newest_first else messages, 0
        if self.after is not None:
            start = next((index + 1 for index, item in enumerate(ordered) if item.id == self.after), 0)
            if not start:
                raise OpenAIRequestError(f"No item has the id {self.after!r:.80}.", "after", None, 404)
        end = start + self.limit
        return render_item_list(ordered[start:end], has_more=end < len(ordered))

    async def read_page(self, thread: Thread) -> Json:
        """Return the requested page of the transcript of `thread`, as OpenAI's list object."""
        if self.after is not None:
            await require_item(thread, self.after, "after")  # `page` also accepts a removed message.
        after, before = (None, self.after) if self.newest_first else (self.after, None)
        page = await thread.page(limit=self.limit, after=after, before=before, newest_first=self.newest_first)
        return render_item_list(page.items, has_more=page.next is not None)

"""The interface between a wire format and the rest of threadstore.

A format only locates the parts of a message. Clearing, truncation and rendering then work on any format.
"""

from collections.abc import Callable, Iterator, Mapping
from operator import is_
from typing import Any, Literal

import msgspec
from xxhash import xxh3_64_hexdigest

from threadstore.formats.media import detect_media_kind
from threadstore.messages.serialization import Json

Path = tuple[str | int, ...]
Role = Literal["system", "user", "assistant", "tool", "unknown"]
PartKind = Literal[
    "text",
    "system",
    "call",
    "result",
    "media",
    "thinking",
    "reasoning",
    "native",
    "setting",
    "reference",
    "other",
]

REMOVE = sentinel("REMOVE")
"""The new value of a path whose key or list item is deleted."""


class Part(msgspec.Struct, frozen=True, gc=False):
    """One piece of a message, as a `Format` describes it."""

    kind: PartKind
    """`system` is an instruction inside another message. `thinking` is signed against the history
    before it, and `reasoning` is not. `native` is a provider's own compaction. A `setting` applies until
    a later one with the same `name`. A `reference` stands for items that the provider stores, which may be
    calls. An `other` part with an `id` is the call or the result of a tool that the provider runs."""
    path: Path
    """The location of the part in its message. Empty if it is the whole message."""
    value: Path | None = None
    """The location of its text, arguments or output, if a string may replace them."""
    id: str = ""
    """The id that pairs a call with its result."""
    name: str = ""
    """The tool's name, the kind of media, or what a setting sets."""
    stays_open: bool = False
    """Whether a result for this call, or another result after this one, may come in any later message."""


class Format:
    """A wire format. The defaults describe plain `{"role", "content"}` messages, which most accept."""

    name = "plain"
    results_key: str | None = None
    """If set, all results of a round share one message, and come first in the list under this key."""
    splits_replies = False
    """Whether one reply of the model may be several messages."""
    results_may_lag = False
    """Whether other messages may come between a call and its result."""
    pairs_by_name = False
    """Whether ids are optional. A result without one answers the first open call of its `name`, or of any."""
    merges_results = False
    """Whether providers reject the results of one round in several messages. Requires `results_key`."""
    embeds_results = False
    """Whether a result is in the message of its call, with the same `path`. See `close_calls`."""
    drops_malformed_parts = False
    """Whether a view leaves out a call without an id or name, a null block and a text block without text."""
    allows_unpaired_results = False
    """Whether a result with no id or name may follow a reply that has no structured call."""
    accepts_plain_messages = True
    """Whether providers accept `{"role", "content": text}`. If not, a view rewrites one with `note`."""
    starts_with_user = False
    """Whether providers reject a request whose first turn is the assistant's."""
    system_follows_user = False
    """Whether a system message in the middle of a thread must follow a user turn."""

    def recognises(self, message: Json) -> bool:
        """Return True if `message` can only be of this format."""
        content = message.get("content")
        if isinstance(content, list):
            return self._has_plain_role(message) and all(
                isinstance(block, dict) and "type" in block for block in content
            )
        # Without `content`, any other key may hold the text, so the message cannot be treated as empty.
        has_known_keys = "content" in message or message.keys() <= {"role", "id", "name"}
        return (
            self._has_plain_role(message)
            and isinstance(content, str | None)
            and has_known_keys
            and "parts" not in message
        )

    def adopts(self, message: Json) -> bool:
        """Return True if `message`, which no format recognizes, may pass through in this format."""
        return False

    def role(self, message: Json) -> Role:
        """Return the role of `message`: `system`, `user`, `assistant` or `tool`."""
        match message.get("role"):
            case "system" | "developer":
                return "system"
            case "user":
                return "user"
            case "tool" | "function":
                return "tool"
        return "assistant"

    def parts(self, message: Json) -> Iterator[Part]:
        """Yield a `Part` for each text, call, result, media and thinking block of `message`."""
        return self.content_parts(message.get("content"), ("content",))

    def content_parts(self, content: Any, path: Path) -> Iterator[Part]:
        """Yield the parts of `content`, a string or a list of blocks that is at `path` in its message."""
        if isinstance(content, str):
            yield Part("text", path, path)
        elif isinstance(content, list):
            for index, block in enumerate(content):
                block_path = (*path, index)
                if isinstance(block, str):
                    yield Part("text", block_path, block_path)
                elif not isinstance(block, dict):
                    yield Part("other", block_path)
                elif kind := detect_media_kind(block):
                    yield Part("media", block_path, name=kind)
                else:
                    yield from self.block_parts(block, block_path)

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        """Yield the parts of `block`, one item of a content list, which is at `path` in its message."""
        source = block.get("source")
        if isinstance(block.get("text"), str):
            yield Part("text", path, (*path, "text"))
        elif isinstance(source, dict) and source.get("type") == "text" and "data" in source:
            yield Part("text", path, (*path, "source", "data"))
        else:
            yield Part("other", path)

    def refuses_empty(self, message: Json) -> bool:
        """Return True if providers reject `message`, which has no content. The default follows Anthropic."""
        return True

    def count_unread_results(self, message: Json, results: tuple[Part, ...]) -> int:
        """Return how many of `results`, which are those of the last `message`, the model has not read."""
        return len(results)

    def must_be_last(self, message: Json) -> bool:
        """Return True if `message`, whose role is `system`, is valid only at the end of a request."""
        return False

    def tidy(self, message: Json) -> Json:
        """Return `message` without the fields that providers reject, or the same object if it has none."""
        return message

    def without_thinking(self, message: Json) -> Json:
        """Return `message`, whose thinking parts were removed, without the fields that refer to them."""
        return message

    def note(self, text: str, role: str, like: Json) -> Json:
        """Return a message with `text` and `role`, such as a summary. `like` is a message of the thread."""
        # AG-UI requires ids, and its plain messages look like everyone else's.
        id = {"id": build_note_id(text, role, like)} if "id" in like else {}
        return {**id, "role": role, "content": text}

    def placeholder(self, message: Json, media: Part, text: str) -> Any:
        """Return the value that replaces the part `media` of `message`, and shows `text`."""
        return {"type": "text", "text": text}

    def replace_media(self, message: Json, texts: Mapping[Part, str]) -> dict[Path, Any]:
        """Return the new value for each path that changes when each media part in `texts` shows its text."""
        return {media.path: self.placeholder(message, media, text) for media, text in texts.items()}

    def replace_value(self, message: Json, part: Part, text: str) -> dict[Path, Any]:
        """Return the new value for each path that changes when `text` replaces the value of `part`."""
        return {} if part.value is None else {part.value: text}

    def close_calls(self, message: Json, text: str) -> Json:
        """Return `message` with `text` as the result of each abandoned call, if `embeds_results` is set."""
        return message

    def answer(self, message: Json, call: Part, text: str) -> Json | None:
        """Return a message with `text` as the result of `call` in `message`, or None if it needs none."""
        return None

    @staticmethod
    def _has_plain_role(message: Json) -> bool:
        return message.get("role") in ("system", "developer", "user", "assistant")


def compute_text_id(text: str) -> str:
    return xxh3_64_hexdigest(text.encode("utf-8", "replace"))


def build_note_id(text: str, role: str, like: Json) -> str:
    """Return a stable id for a note. Equal notes next to different messages get different ids."""
    return f"note-{compute_text_id(f'{like.get("id")}{role}{text}')}"


def iterate_json_parts(value: Any, path: Path) -> Iterator[Part]:
    """Yield the part that is nested in a result whose output, at `path`, is any JSON value but blocks."""
    if isinstance(value, str):
        yield Part("text", path, path)
    elif isinstance(value, list):
        yield Part("other", path)


def iterate_objects(value: Any) -> Iterator[tuple[int, Json]]:
    """Yield the index and value of each JSON object in `value`. A malformed value yields nothing."""
    if isinstance(value, list):
        yield from ((index, item) for index, item in enumerate(value) if isinstance(item, dict))


def map_objects(message: Json, key: str, function: Callable[[Json], Json]) -> Json:
    """Apply `function` to each object in the list `message[key]`. Return `message` itself if none changes."""
    items = message.get(key)
    if not isinstance(items, list):
        return message
    mapped = [function(item) if isinstance(item, dict) else item for item in items]
    return message if all(map(is_, mapped, items, strict=True)) else {**message, key: mapped}


def get_string(value: Any, *keys: str) -> str:
    """Return the string at the path `keys`, or "" if a malformed message has none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def has_block(message: Json, types: frozenset[str]) -> bool:
    return any(get_string(block, "type") in types for _, block in iterate_objects(message.get("content")))

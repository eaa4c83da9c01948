"""Build smaller or simpler copies of a message, in any format. The original is never mutated."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from threadstore.formats.protocol import REMOVE, Part, Path
from threadstore.formats.registry import (
    MessageStructure,
    find_parts_outside_results,
    get_value_at_path,
    group_parts_by_result,
)
from threadstore.formats.text import elide_encoded_data
from threadstore.messages import notes
from threadstore.messages.serialization import Json, decode_json, encode_json, encode_unescaped_json

_SURROGATE = re.compile("[\ud800-\udfff]")
_REGIONAL_INDICATORS = "".join(map(chr, range(0x1F1E6, 0x1F200)))


def _replace_paths(value: Any, changes: Mapping[Path, Any]) -> Any:
    if () in changes:
        return changes[()]
    changes_by_key: dict[str | int, dict[Path, Any]] = {}
    for path, new in changes.items():
        changes_by_key.setdefault(path[0], {})[path[1:]] = new
    if isinstance(value, dict):
        copy = value | {key: _replace_paths(value.get(key), inner) for key, inner in changes_by_key.items()}
        return {key: item for key, item in copy.items() if item is not REMOVE}
    if isinstance(value, list):
        items = (
            _replace_paths(item, changes_by_key[index]) if index in changes_by_key else item
            for index, item in enumerate(value)
        )
        return [item for item in items if item is not REMOVE]
    return value


def _apply_changes(message: Json, changes: Mapping[Path, Any]) -> Json:
    result: Json = _replace_paths(message, changes) if changes else message
    return result


def remove_parts(message: Json, parts: Collection[Part]) -> Json | None:
    """Return `message` without `parts`, or None if one of them is the whole message."""
    paths = [part.path for part in parts]
    return None if () in paths else _apply_changes(message, dict.fromkeys(paths, REMOVE))


def remove_malformed_parts(message: Json, structure: MessageStructure) -> Json | None:
    """Return `message` without the parts that no provider accepts, such as those of an interrupted stream.

    Returns:
        The same object if there are none, and None if the whole message is one.
    """
    malformed = []
    for part in structure.parts:
        if part.kind == "call":
            if not part.name or not (part.id or structure.format.pairs_by_name):
                malformed.append(part)
        # A tool's output may be any JSON.
        elif part.kind == "other" and part.path and type(part.path[-1]) is int and not structure.results:
            block = get_value_at_path(message, part.path)
            if not isinstance(block, dict | list) or _is_text_block_without_text(block):
                malformed.append(part)
    return remove_parts(message, malformed) if malformed else message


def _is_text_block_without_text(block: Json | list[Any]) -> bool:
    if not isinstance(block, dict):
        return False
    is_text_block = block.get("type") in ("text", "input_text", "output_text") or block.keys() <= {"text"}
    return is_text_block and block.get("text") is None and block.get("content") is None


def replace_surrogates(message: Json) -> Json:
    text = encode_unescaped_json(message)
    replaced = replace_text_surrogates(text)
    return message if replaced is text else decode_json(replaced)


def replace_text_surrogates(text: str) -> str:
    """Replace each surrogate with U+FFFD. Return the same object if `text` has none."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def replace_media(message: Json, structure: MessageStructure, parts: Collection[Part] = ()) -> Json:
    """Replace the media in `parts`, or by default all media, with placeholders."""
    return _apply_changes(message, _build_placeholders(message, structure, parts or structure.parts))


def _build_placeholders(
    message: Json, structure: MessageStructure, parts: Collection[Part]
) -> dict[Path, Any]:
    texts = {part: notes.format_omitted_media(part.name) for part in parts if part.kind == "media"}
    return structure.format.replace_media(message, texts) if texts else {}


def clear_results(
    message: Json, structure: MessageStructure, count: int, stub: str, count_tokens: Callable[[Json], int]
) -> Json:
    """Replace each of the first `count` results with `stub`, where that saves tokens."""
    changes: dict[Path, Any] = {}
    for result, inner in list(group_parts_by_result(structure.parts).items())[:count]:
        result_changes = _build_placeholders(message, structure, inner)
        if result.value is not None:
            result_changes |= structure.format.replace_value(message, result, stub)
        else:
            for part in inner:
                if part.value and get_value_at_path(message, part.value):
                    result_changes |= structure.format.replace_value(message, part, stub)
        # Count each result in isolation, or a round with many results would take quadratic time.
        isolated, depth = _isolate_path(message, result.path), len(result.path)
        isolated_path = tuple(0 if isinstance(step, int) else step for step in result.path)
        cleared = _apply_changes(
            isolated, {isolated_path + path[depth:]: new for path, new in result_changes.items()}
        )
        if cleared != isolated and count_tokens(cleared) < count_tokens(isolated):
            changes |= result_changes
    return _apply_changes(message, changes)


def _isolate_path(value: Any, path: Path) -> Any:
    """Return `value` with each list on `path` reduced to the item that `path` selects."""
    if not path:
        return value
    inner = _isolate_path(value[path[0]], path[1:])
    return [inner] if isinstance(value, list) else value | {path[0]: inner}


def truncate_message(
    message: Json, structure: MessageStructure, characters: int, *, include_request: bool = False
) -> Json:
    """Remove the middle of every text, result and argument object longer than `characters`."""
    changes: dict[Path, Any] = {}
    outside, inside = set(find_parts_outside_results(structure.parts)), group_parts_by_result(structure.parts)
    for part in structure.parts:
        value = get_value_at_path(message, part.value)
        if part.value is None or value is None or part.kind == "system":
            continue
        if structure.results and structure.role == "user" and part in outside and not include_request:
            continue  # The user's text is not truncated to make room for results in the same message.
        if part.kind == "result" and isinstance(value, list):
            inner = inside[part]
            if len(inner) < 32 and any(other.kind in ("text", "media") for other in inner):
                continue  # A few content blocks, which are truncated individually.
        text = value if isinstance(value, str) else encode_json(value)
        truncated = truncate_text(text, characters)
        if truncated is text:
            continue
        if value is not text:
            # A cut through base64 would leave text that the model reads, and that costs tokens.
            truncated = truncate_text(elide_encoded_data(text, notes.format_omitted_characters), characters)
        if part.kind == "call":
            # Providers parse arguments, so they must stay a JSON object.
            changes[part.value] = (
                encode_json({"shortened": truncated}) if value is text else {"shortened": truncated}
            )
        else:
            changes |= structure.format.replace_value(message, part, truncated)
    return _apply_changes(message, changes)


def truncate_text(text: str, characters: int) -> str:
    """Return the start and end of `text` around a note, or the same object if that is no shorter."""
    if len(text) <= characters + len(notes.format_omitted_characters(len(text))):
        return text
    head = find_character_start(text, characters - characters // 2)
    tail = find_character_start(text, len(text) - max(characters // 2, 1))
    return text[:head] + notes.format_omitted_characters(tail - head) + text[tail:]


def find_character_start(text: str, index: int) -> int:
    """Move `index` back over combining marks and emoji sequences, so that a cut there splits no character."""
    for start in range(index, max(index - 32, 0), -1):
        character = text[start]
        if not (
            unicodedata.category(character).startswith("M")
            or "\u200d" in (character, text[start - 1])
            or "\U0001f3fb" <= character <= "\U0001f3ff"
            or (
                character in _REGIONAL_INDICATORS
                and (start - len(text[:start].rstrip(_REGIONAL_INDICATORS))) % 2
            )
        ):
            return start
    return index

"""The text that replaces messages in a view, and detection of a view that is passed back to `save`."""

import re
from collections.abc import Sequence

from threadstore import namespaces
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash

SUMMARY = "[Summary of the earlier conversation]"
OPENER = "[The conversation starts here.]"
BRIDGE = "[The conversation continues.]"
CLEARED = "[Tool result cleared to save space.]"
NO_RESULT = "[No result was recorded for this tool call.]"
AS_TEXT = "[Earlier steps, as plain text]"
RECALL = "\n[The full earlier messages are stored. Search and read them with the `recall` tool.]"

ISSUED = (namespaces.ISSUED_VIEWS, "issued")
"""The thread's metadata entry that lists the versions of the notes in its views."""

# Matched against JSON, where a quote without a backslash delimits a string. So a note that a user
# quotes inside a sentence does not match.
_BUILT_IN_NOTE = re.compile(
    r'(?<!\\)"(?:'
    + "|".join(re.escape(start) + r"\\n" for start in (SUMMARY, AS_TEXT))
    + "|"
    + "|".join(re.escape(text) + '"' for text in (OPENER, CLEARED))
    + r"|\[\d+ earlier messages? (?:was|were) left out to save space\.\]"
    + r"|\[\w+ left out to save space\.\]\")"
    + r"|\\n\[\.\.\. \d+ characters left out to save space \.\.\.\]\\n"
)


def format_omitted_messages(count: int) -> str:
    return f"[{count} earlier {'message was' if count == 1 else 'messages were'} left out to save space.]"


def format_omitted_media(kind: str) -> str:
    return f"[{kind.capitalize()} left out to save space.]"


def format_omitted_characters(count: int) -> str:
    return f"\n[... {count} characters left out to save space ...]\n"


def has_note(body: str) -> bool:
    """Return True if `body`, the JSON of a message, contains a built-in note."""
    return ("to save space" in body or '"[' in body) and _BUILT_IN_NOTE.search(body) is not None


def compute_view_fingerprint(versions: Sequence[str]) -> str:
    """Identify a view that has no note, because its strategy only dropped messages."""
    return f"{len(versions)}:{format_prefix_hash(compute_prefix_hash(versions))}"


def starts_with_view(versions: Sequence[str], issued: Sequence[str]) -> bool:
    """Return True if a prefix of `versions` has one of the `issued` view fingerprints."""
    fingerprints = (fingerprint for fingerprint in issued if ":" in fingerprint)
    return any(
        compute_view_fingerprint(versions[: int(fingerprint.partition(":")[0])]) == fingerprint
        for fingerprint in fingerprints
    )

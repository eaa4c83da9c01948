"""The excerpt of a message that a hit shows."""

import math
import re

from threadstore.storage.search.analyzer import extract_terms
from threadstore.storage.search.query import Clause, ClauseMatcher

_SNIPPET_LENGTH = 240
_SNIPPET_STEP = 60
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def build_snippet(text: str, matcher: ClauseMatcher, clause_weights: dict[Clause, float]) -> str:
    """Return the part of `text` that best matches the clauses, on one line and without highlighting."""
    text = " ".join(_CONTROL_CHARACTER_PATTERN.sub(" ", text).split())
    if len(text) <= _SNIPPET_LENGTH:
        return text

    def extract_window(start: int) -> str:
        stop = start + _SNIPPET_LENGTH
        if start:
            start = text.find(" ", start - 1, start + 20) + 1 or start
        if stop < len(text):
            stop = max(text.rfind(" ", stop - 20, stop + 1), 0) or stop
        return ("…" if start else "") + text[start:stop] + ("…" if stop < len(text) else "")

    def score_window(window: str) -> float:
        clauses = {clause for _, clause in matcher.find_occurrences(extract_terms(window))}
        return math.fsum(clause_weights.get(clause, 0) for clause in clauses)

    starts = range(0, len(text) - _SNIPPET_LENGTH + _SNIPPET_STEP, _SNIPPET_STEP)
    windows = [extract_window(start) for start in starts]
    scores = [score_window(window) for window in windows]
    best_index = scores.index(max(scores))
    # The first window that contains a match ends with it. The next one also shows the text that follows.
    if best_index and scores[best_index + 1 : best_index + 2] == [scores[best_index]]:
        best_index += 1
    return windows[best_index]

"""A scripted support chat for driving agent frameworks. Each message has a marker such as `<answer 3>`."""

import re
from collections import Counter

from threadstore import Compactor, summarize_oldest

FILLER = " the parcel left the depot and is on its way" * 4


def make_question(turn):
    return f"<question {turn}>{FILLER}"


def find_markers(value):
    return re.findall(r"<(?:question|result|answer) \d+>", str(value))


def list_chat_markers(turn_count):
    """Return the markers of a complete chat of `turn_count` turns, in order."""
    return [
        f"<{kind} {turn}>"
        for turn in range(turn_count)
        for kind in ("question", "result", "answer")
        if kind != "result" or turn % 2 == 0
    ]


class ScriptedSupportChat:
    """Scripts the model, the tool and the summarizer, and records their inputs. Even turns call the tool."""

    def __init__(self):
        self.model_inputs = []
        self.summarized = Counter()
        """How many times each marker was passed to the summarizer."""
        self.tool_call_turns = []
        self.overflow_turn = None
        """The turn in which the model reports one overflow, after the tool has run."""
        self.overflow_count = 0

    def look_up(self, turn: int) -> str:
        """Look up an order."""
        self.tool_call_turns.append(turn)
        return f"<result {turn}>{FILLER}"

    def make_compactor(self, budget=1500, **options):
        def summarize(request):
            self.summarized.update(find_markers(request.messages))
            return "Parcels were discussed."

        return Compactor(budget, summarize_oldest(summarize), **options)

    def generate_reply(self, messages, overflow_error):
        """Return the turn number and the answer. An answer of None means that the model calls the tool."""
        kind, turn = find_markers(messages)[-1].strip("<>").split()
        turn = int(turn)
        if kind == "result" and turn == self.overflow_turn:
            self.overflow_turn = None
            self.overflow_count += 1
            raise overflow_error
        self.model_inputs.append(messages)
        return turn, None if kind == "question" and turn % 2 == 0 else f"<answer {turn}>{FILLER}"

    def assert_each_message_occurs_once(self, transcript, turn_count):
        """Assert that each message was stored once, and was either summarized once or in the last view."""
        expected = list_chat_markers(turn_count)
        assert find_markers([message.data for message in transcript]) == expected
        assert self.tool_call_turns == list(range(0, turn_count, 2))
        assert set(self.summarized.values()) == {1}
        assert [*self.summarized, *find_markers(self.model_inputs[-1])] == expected[:-1]

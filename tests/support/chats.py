"""Factories for OpenAI Chat Completions messages, and a scripted summarizer."""

import re

ASSISTANT_BRIDGE = {"role": "assistant", "content": "[The conversation continues.]"}


def make_system_message(text):
    return {"role": "system", "content": text}


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


def make_tool_calls(*call_ids, name="lookup", arguments="{}"):
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id in call_ids
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def make_tool_result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def make_labeled_text(label, token_count=40):
    """Return text of about `token_count` tokens that starts with `<label>`."""
    return f"<{label}> " + " ".join(["some more words here"] * (token_count // 4))


def make_turns(turn_count, start=0, size=40):
    """Return `turn_count` user and assistant message pairs of about `size` tokens per message.

    The labels are `u<number>` and `a<number>`, with numbers counted from `start`.
    """
    return [
        make_message(make_labeled_text(f"{label_prefix}{number}", size))
        for number in range(start, start + turn_count)
        for make_message, label_prefix in ((make_user_message, "u"), (make_assistant_message, "a"))
    ]


def make_tool_rounds(round_count, result_token_count=150):
    """Return `round_count` pairs of a tool call `c<index>` and its result, labeled `r<index>`."""
    return [
        message
        for index in range(round_count)
        for message in (
            make_tool_calls(f"c{index}"),
            make_tool_result(f"c{index}", make_labeled_text(f"r{index}", result_token_count)),
        )
    ]


async def load_transcript(thread, at=None):
    return [message.data for message in await thread.load(at=at)]


def find_labels(text):
    """Return every label in `str(text)` in order, without the angle brackets."""
    return re.findall(r"<(\w+\d+)>", str(text))


class DictMetadata(dict):
    """A caller's own metadata store, which cannot list its keys."""

    def get(self, namespace, key):
        return super().get((namespace, key))

    def set(self, namespace, key, value):
        self[namespace, key] = value

    def delete(self, namespace, key):
        self.pop((namespace, key), None)


class ScriptedSummarizer:
    """A summarizer that records its requests and returns numbered summaries."""

    def __init__(self):
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        return f"summary number {len(self.requests)}"

    @property
    def seen(self):
        """The labels of the messages in all recorded requests, in order."""
        return find_labels([request.messages for request in self.requests])

"""Deterministic messages and transcripts for the benchmarks."""

import random
import re
from functools import partial

from tests.support.histories import MESSAGE_BUILDERS

_WORDS = re.findall(
    r"\w+",
    "the a of to and in is it you that was for on are with as they be at one have this from order refund "
    "parcel delivery address invoice account password error server request timeout database table query "
    "weekend flight hotel booking ticket change cancel confirm please thanks could would should tomorrow",
)
_HAN_CHARACTERS = (
    "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动"
    "同工也能下过子说产种面而方后多定行学法所民得经"
)


def generate_text(seed, length=570):
    words = random.Random(seed).choices(_WORDS, k=length // 3 + 1)
    return f"{seed}: {' '.join(words)}"[:length]


def generate_message(index, length=570):
    """Return a user or assistant message. At the default `length` it is about 600 bytes of JSON."""
    return {"role": "assistant" if index % 2 else "user", "content": generate_text(index, length)}


def generate_transcript(message_count, length=570):
    return [generate_message(index, length) for index in range(message_count)]


def generate_chinese_transcript(message_count):
    def generate_sentences(rng):
        return "".join("".join(rng.choices(_HAN_CHARACTERS, k=18)) + "\u3002" for _ in range(10))

    return [
        generate_message(index) | {"content": generate_sentences(random.Random(index))}
        for index in range(message_count)
    ]


def generate_tool_transcript(format_name, message_count):
    """Return whole turns of a request, a call, its result and a reply: at least `message_count` messages."""
    builder, messages = MESSAGE_BUILDERS[format_name], []
    while (index := len(messages)) < message_count:
        messages.append(builder.make_user_message(generate_text(index), []))
        calls = builder.make_reply(generate_text(index + 1), None, [f"call{index}"], str)
        messages += builder.make_tool_round(calls, [(f"call{index}", generate_text(index + 2))], False)
        messages += builder.make_reply(generate_text(index + 3), None, [], str)
    return messages


def build_transcript_factories(session):
    """Return a function for each kind of transcript, so that only one transcript is in memory at a time."""
    message_count = session.scale_size(10_000)
    return {
        "100 bytes": partial(generate_transcript, message_count, 70),
        "10 of 5 MB": partial(generate_transcript, 10, session.scale_size(5_000_000)),
        "Chinese": partial(generate_chinese_transcript, message_count),
        **{name: partial(generate_tool_transcript, name, message_count) for name in MESSAGE_BUILDERS},
    }


MESSAGE_POOL = generate_transcript(2000)


async def append_from_pool(append_batch, message_count):
    """Pass `message_count` messages to `append_batch`, repeating `MESSAGE_POOL` as often as needed."""
    for start in range(0, message_count, len(MESSAGE_POOL)):
        await append_batch(MESSAGE_POOL[: message_count - start])


def generate_tool_round(number):
    """Return a question, a tool call, its 1.4 kB result and an answer, as Chat Completions messages."""
    call_id, function = f"call_{number}", {"name": "look_up", "arguments": f'{{"order": {number}}}'}
    return [
        {"role": "user", "content": generate_text(4 * number, 200)},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call_id, "content": generate_text(4 * number + 2, 1400)},
        {"role": "assistant", "content": generate_text(4 * number + 3, 600)},
    ]


def generate_tool_rounds(message_count):
    return [message for number in range(message_count // 4) for message in generate_tool_round(number)]

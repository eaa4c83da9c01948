import pytest

from tests.support.chats import load_transcript, make_labeled_text, make_user_message
from threadstore import Compactor, Format, InvalidArgument, Part, UnknownFormat, passages, register_format

TEXT = make_labeled_text("text1")
GEMINI_ROUND = [
    {"role": "user", "parts": [{"text": TEXT}]},
    {"role": "model", "parts": [{"functionCall": {"name": "look", "args": {}}}]},
    {"role": "user", "parts": [{"functionResponse": {"name": "look", "response": {"found": TEXT}}}]},
]
ROUNDS = {
    "TanStack UIMessage": [
        {"role": "user", "parts": [{"type": "text", "content": TEXT}]},
        {
            "role": "assistant",
            "parts": [
                {
                    "type": "tool-call",
                    "id": "a",
                    "name": "look",
                    "arguments": "{}",
                    "state": "input-complete",
                },
                {"type": "tool-result", "toolCallId": "a", "content": TEXT, "state": "complete"},
            ],
        },
    ],
    "A2A": [{"role": "user", "parts": [{"kind": "text", "text": TEXT}]}],
    "arbitrary objects": [{"speaker": "Ann", "says": TEXT}, {"type": "event"}, {}],
    "a role and other keys": [{"role": "user", "text": TEXT}, {"role": "assistant", "text": TEXT}],
}


@pytest.mark.parametrize("name", ROUNDS)
async def test_unknown_format_is_stored_and_sent_but_not_compacted(thread, name):
    history = ROUNDS[name] * 10
    await thread.append(*history)
    assert (await Compactor(100_000).context(thread)).messages == history
    with pytest.raises(UnknownFormat, match="register_format"):
        await Compactor(200).context(thread)
    assert await load_transcript(thread) == history


class Gemini(Format):
    name = "gemini"
    results_key = "parts"

    def recognises(self, message):
        return message.get("role") in ("user", "model") and isinstance(message.get("parts"), list)

    def parts(self, message):
        for index, part in enumerate(message["parts"]):
            path = ("parts", index)
            if "functionCall" in part:
                yield Part("call", path, (*path, "functionCall", "args"), part["functionCall"]["name"])
            elif "functionResponse" in part:
                yield Part("result", path, None, part["functionResponse"]["name"])
            else:
                yield Part("text", path, (*path, "text"))

    def note(self, text, role, like):
        return {"role": "user", "parts": [{"text": text}]}


async def test_a_registered_format_is_compacted_with_notes_of_its_own(thread):
    register_format(Gemini())
    await thread.append(*GEMINI_ROUND * 10)
    marker, *kept = (await Compactor(500).context(thread)).messages
    assert marker == Gemini().note(
        f"[{30 - len(kept)} earlier messages were left out to save space.]", "", {}
    )
    assert kept == (GEMINI_ROUND * 10)[-len(kept) :]
    assert kept[0] != GEMINI_ROUND[2]
    assert [passage.text for passage in passages(kept[-3])] == [TEXT]


@pytest.mark.parametrize("format", [Gemini, Format(), "gemini"])
def test_only_a_named_format_can_be_registered(format):
    with pytest.raises(InvalidArgument, match="subclass of Format"):
        register_format(format)


async def test_error_names_a_misspelled_role():
    with pytest.raises(UnknownFormat, match="Message 0, with the role 'Assistant' and the keys"):
        await Compactor(50).fit(
            [{"role": "Assistant", "content": make_labeled_text("a", 200)}, make_user_message("Go on.")]
        )

"""Random transcripts in every format, including malformed ones. Messages have labels such as `<m7>`."""

import itertools

from tests.support.chats import make_labeled_text
from tests.support.framework_builders import (
    AgUiBuilder,
    LangChainBuilder,
    PydanticAIBuilder,
    VercelModelBuilder,
    VercelUiBuilder,
)
from tests.support.provider_builders import (
    AnthropicBuilder,
    BedrockBuilder,
    GeminiBuilder,
    GeminiSdkBuilder,
    OllamaBuilder,
    OpenAIChatBuilder,
    OpenAIResponsesBuilder,
)
from threadstore import Message

FILLERS = ["some more words here ", "更多的文字", "👩‍👩‍👧 é ", "half \ud83d an emoji ", '{"a": "\\n"} ']
MESSAGE_BUILDERS = {
    "openai_chat": OpenAIChatBuilder(),
    "openai_responses": OpenAIResponsesBuilder(),
    "anthropic": AnthropicBuilder(),
    "ag_ui": AgUiBuilder(),
    "pydantic_ai": PydanticAIBuilder(),
    "langchain": LangChainBuilder(),
    "gemini": GeminiBuilder(),
    "gemini_sdk": GeminiSdkBuilder(),
    "bedrock": BedrockBuilder(),
    "vercel_model": VercelModelBuilder(),
    "vercel_ui": VercelUiBuilder(),
    "ollama": OllamaBuilder(),
}


def make_request(format, text):
    return MESSAGE_BUILDERS[format].make_user_message(text, [])


def make_calls(format, call_ids, signature=None):
    return MESSAGE_BUILDERS[format].make_reply("Looking.", signature, call_ids, lambda: "{}")


def make_results(format, call_ids, result_token_count=40):
    return MESSAGE_BUILDERS[format].make_tool_results(
        [(call_id, make_labeled_text(f"r{call_id}", result_token_count)) for call_id in call_ids], False
    )


def make_rounds(format, round_count, calls_per_round=1, result_token_count=40, thinking=False):
    """Return `round_count` rounds of tool calls and results. Each result is labeled `r<call id>`."""
    messages = []
    for number in range(round_count):
        call_ids = [str(number * calls_per_round + index) for index in range(calls_per_round)]
        calls = make_calls(format, call_ids, f"sig{number}" if thinking else None)
        results = [(call_id, make_labeled_text(f"r{call_id}", result_token_count)) for call_id in call_ids]
        messages += MESSAGE_BUILDERS[format].make_tool_round(calls, results, False)
    return messages


class HistoryGenerator:
    """Draws the messages of one transcript in `format` from the generator `random`."""

    def __init__(self, format, random):
        self.builder, self.random = MESSAGE_BUILDERS[format], random
        self.counter, self.delayed_results = itertools.count(), []
        self.allow_malformed, self.reuse_call_ids = self.sample_bool(0.7), self.sample_bool(0.4)

    def sample_bool(self, probability):
        return self.random.random() > 1 - probability

    def make_label(self):
        return f"<m{next(self.counter)}>"

    def generate_text(self):
        fillers = FILLERS if self.allow_malformed else FILLERS[:3]
        filler = self.random.choice(fillers) if self.sample_bool(0.2) else FILLERS[0]
        label = self.make_label()
        return f"{label} {filler * (900 if self.sample_bool(0.03) else self.random.randint(1, 20))}end"

    def generate_reply(self, call_ids=()):
        text = self.generate_text()
        signature = f"sig{next(self.counter)}" if self.sample_bool(0.4) else None
        return self.builder.make_reply(text, signature, call_ids, self.make_label)

    def generate_request(self):
        blocks = []
        if self.sample_bool(0.1):
            blocks = [self.builder.image]
        elif self.sample_bool(0.1):
            blocks = [self.builder.make_unknown_block(self.generate_text())]
        return [self.builder.make_user_message(self.generate_text(), blocks)]

    def generate_system_message(self, text):
        return list(filter(None, [self.builder.make_system_message(f"{self.make_label()} {text}")]))

    def generate_tool_round(self, *, is_complete=False):
        call_ids = [
            f"call{index if self.reuse_call_ids else next(self.counter)}"
            for index in range(self.random.choice([1, 1, 2, 4]))
        ]
        call_messages = self.generate_reply(call_ids)
        results = [(call_id, self.generate_text()) for call_id in self.random.sample(call_ids, len(call_ids))]
        if self.allow_malformed and not is_complete and self.sample_bool(0.3):
            on_time_count = self.random.randrange(len(results))
            self.delayed_results.extend(results[on_time_count:] if self.sample_bool(0.5) else ())
            results = results[:on_time_count]
        messages = self.builder.make_tool_round(call_messages, results, results and self.sample_bool(0.1))
        if results and self.sample_bool(0.15):
            messages[-1] = self.builder.merge_request(messages[-1], self.generate_text()) or messages[-1]
        return messages

    def generate_edge_case(self):
        builder = self.builder
        match self.random.randrange(6):
            case 0:
                return self.generate_system_message("a new rule")
            case 1:
                return filter(None, [builder.make_native_compaction(self.make_label())])
            case 2 if self.allow_malformed:
                return [builder.make_empty_message()]
            case 3 if self.allow_malformed:
                return builder.make_tool_results([("nobody", "an orphan")], False)
            case 4 if self.allow_malformed:
                return filter(None, [builder.make_thinking_only_message(f"sig{next(self.counter)}")])
        return builder.make_tool_results([self.delayed_results.pop()], False) if self.delayed_results else []

    def generate_turn(self, system_probability):
        """Return a request and everything up to the next request, in an order that every provider accepts.

        With `allow_malformed`, the reply can be empty or an abandoned call, which the view must repair.
        """
        builder, has_single_reply = self.builder, isinstance(self.builder, VercelUiBuilder)
        is_marked = self.sample_bool(0.6)
        messages = (
            [builder.make_marked_request(self.generate_text())] if is_marked else self.generate_request()
        )
        if self.sample_bool(system_probability):
            messages += self.generate_system_message("a new rule " * self.random.randint(1, 15))
        if self.sample_bool(0.05):
            messages += filter(None, [builder.make_setting(self.make_label())])
        for _ in range(self.random.choice([0, 0, 1] if has_single_reply else [0, 0, 1, 2, 6])):
            messages += self.generate_tool_round(is_complete=True)
            if has_single_reply:
                return messages
        if self.sample_bool(0.25):
            variants = builder.make_open_call_turns(f"open{next(self.counter)}", self.generate_text)
            messages += self.random.choice(variants or [[]])
        match self.random.randrange(8):
            case 0 if self.allow_malformed:
                return [*messages, builder.make_empty_message()]
            case 1 if self.allow_malformed:
                return messages + self.generate_reply([f"abandoned{next(self.counter)}"])
            case 2:
                return messages + builder.make_parsed_reply(self.generate_text())
        return messages + self.generate_reply()

    def pin_messages(self, messages):
        allow_pins = self.sample_bool(0.3)
        return [Message(data, pinned=allow_pins and self.sample_bool(0.08)) for data in messages]


def generate_history(format, random):
    """Return a transcript of `Message` objects in `format`, whose roles are in random order."""
    generator = HistoryGenerator(format, random)
    messages = generator.generate_system_message("Be brief.") if generator.sample_bool(0.5) else []
    messages += generator.generate_reply() if generator.sample_bool(0.1) else generator.generate_request()
    if (
        format == "pydantic_ai"
        and len(messages) == 2
        and messages[1]["kind"] == "request"
        and generator.sample_bool(0.7)
    ):
        messages = [generator.builder.make_model_request(*messages[0]["parts"], *messages[1]["parts"])]
    steps = [
        generator.generate_request,
        generator.generate_reply,
        generator.generate_tool_round,
        generator.generate_tool_round,
        generator.generate_edge_case,
    ]
    for _ in range(random.randint(3, 25)):
        messages += random.choice(steps)()
    return generator.pin_messages(messages)


def generate_alternating_history(format, random):
    """Return a transcript of `Message` objects in `format`, whose turns alternate."""
    generator = HistoryGenerator(format, random)
    messages = generator.generate_system_message("Be brief.") if generator.sample_bool(0.5) else []
    system_probability = random.choice([0, 0.15, 1])
    for _ in range(random.randint(2, 9)):
        messages += generator.generate_turn(system_probability)
    return generator.pin_messages(messages)

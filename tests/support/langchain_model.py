"""A scripted LangChain model, for the tests and the benchmark."""

from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult


class ScriptedChatModel(BaseChatModel):
    reply: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        return ChatResult(generations=[ChatGeneration(message=self.reply(messages))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **_):
        return self._generate(messages)

    def _stream(self, messages, stop=None, run_manager=None, **_):
        reply = self.reply(messages)
        yield ChatGenerationChunk(message=AIMessageChunk(reply.content, tool_calls=reply.tool_calls))


def make_tool_call_message(name, id, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": id}])

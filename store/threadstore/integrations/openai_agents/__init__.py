"""The OpenAI Agents SDK: a session stored in a thread, a model that compacts its input, and a recall tool."""

from copy import deepcopy
from typing import Any

from agents import FunctionTool

from threadstore import RecallTool, Store, Thread
from threadstore.integrations.openai_agents.model import CompactingModel
from threadstore.integrations.openai_agents.session import ThreadSession

__all__ = ["CompactingModel", "ThreadSession", "recall_tool"]


def recall_tool(thread: Thread | Store, max_tokens: int = 2000) -> FunctionTool:
    """Create a tool that lets an agent search and read the messages that were compacted out of its view.

    Args:
        thread: The thread to search and read, or a store for all of its owner's threads.
        max_tokens: The maximum size of one tool result.

    Returns:
        A tool for `Agent(tools=...)`.

    Raises:
        InvalidArgument: `threadstore.RecallTool` rejects an argument.
    """
    tool = RecallTool(thread, max_tokens)

    async def invoke_tool(_: Any, arguments: str) -> str:
        return await tool(arguments)

    schema = deepcopy(tool.parameters)
    return FunctionTool(tool.name, tool.description, schema, invoke_tool, strict_json_schema=False)

"""Reduce a well-formed message of each format to the properties that providers' rules depend on.

This module is part of the view validator, so it imports nothing from threadstore.
"""

from dataclasses import dataclass, field


@dataclass
class ParsedMessage:
    role: str  # system, user, assistant, tool or other
    calls: list = field(default_factory=list)
    """The ids of the calls whose results must follow immediately."""
    results: list = field(default_factory=list)
    """The call ids of the client's results. None pairs with any pending call."""
    is_empty: bool = False
    request: bool = False
    async_calls: list = field(default_factory=list)
    """The ids that stay open after this message: asynchronous calls, and calls with a `running` result."""
    server_calls: list = field(default_factory=list)
    server_results: list = field(default_factory=list)
    settings: set = field(default_factory=set)
    """The names of the settings that the message changes. Each tool change has its own name."""


def is_blank(content):
    if isinstance(content, list):
        return all(
            isinstance(block, dict) and block.get("type") == "text" and is_blank(block.get("text"))
            for block in content
        )
    return content is None or (isinstance(content, str) and not content.strip())


def get_content_blocks(message):
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def parse_chat_fields(role, content, calls, result_call_id):
    """Build a `ParsedMessage` from fields in the Chat Completions style.

    An empty assistant message is a violation, because a framework can send it to any provider.
    """
    role = "system" if role == "developer" else role
    call_ids = [call["id"] for call in calls or ()]
    is_empty = role == "assistant" and not call_ids and content in (None, [])
    return ParsedMessage(role, call_ids, [result_call_id] if role == "tool" else [], is_empty, role == "user")


def parse_openai_chat(message):
    parsed_message = parse_chat_fields(
        message["role"], message.get("content"), message.get("tool_calls"), message.get("tool_call_id")
    )
    parsed_message.is_empty &= not any(message.get(key) for key in ("refusal", "audio", "function_call"))
    return parsed_message


def parse_ag_ui(message):
    if message["role"] in ("activity", "reasoning"):
        return ParsedMessage("other")
    return parse_chat_fields(
        message["role"], message.get("content") or None, message.get("toolCalls"), message.get("toolCallId")
    )


def parse_langchain(message):
    role = {"human": "user", "ai": "assistant"}.get(message["type"], message["type"])
    data = message["data"]
    return parse_chat_fields(role, data["content"] or None, data.get("tool_calls"), data.get("tool_call_id"))


def parse_ollama(message):
    calls = [{"id": call["function"]["name"]} for call in message.get("tool_calls") or ()]
    return parse_chat_fields(message["role"], message.get("content") or "", calls, message.get("tool_name"))


def parse_openai_responses(message):
    kind, call_id = message.get("type", "message"), message.get("call_id")
    if kind in ("configuration_update", "additional_tools"):
        names = message.keys() & {"reasoning", "text"}
        return ParsedMessage("system", settings=names | ({str(message)} if "tools" in message else set()))
    if "role" in message:
        role = "system" if message["role"] == "developer" else message["role"]
        return ParsedMessage(role, request=role == "user")
    if call_id and (kind.startswith(("program", "clock_call")) or message.get("execution") == "server"):
        key = "server_results" if kind.endswith("_output") else "server_calls"
        return ParsedMessage("assistant", **{key: [call_id]})
    if call_id and kind.endswith("_output"):
        return ParsedMessage("tool", results=[call_id])
    if call_id:
        return ParsedMessage("assistant", **{"async_calls" if message.get("async") else "calls": [call_id]})
    return ParsedMessage("other" if kind in ("compaction", "compaction_trigger") else "assistant")


def parse_anthropic(message):
    parsed, blocks = ParsedMessage(message["role"]), get_content_blocks(message)
    parsed.settings = set(message.get("output_config") or ())
    for block in blocks:
        match block["type"]:
            case "tool_use":
                parsed.calls.append(block["id"])
            case "tool_result":
                parsed.results.append(block["tool_use_id"])
                if block.get("status") == "running":
                    parsed.async_calls.append(block["tool_use_id"])
            case "server_tool_use" | "mcp_tool_use":
                parsed.server_calls.append(block["id"])
            case "tool_addition" | "tool_removal":
                parsed.settings.add(str(block))
            case kind if kind.endswith("_tool_result"):
                parsed.server_results.append(block["tool_use_id"])
    parsed.is_empty = is_blank(message.get("content")) and not parsed.settings
    parsed.request = parsed.role == "user" and not parsed.is_empty and len(parsed.results) < len(blocks)
    return parsed


def parse_pydantic_ai(message):
    kinds = [part["part_kind"] for part in message["parts"]]
    if message["kind"] == "response":
        calls = [part["tool_call_id"] for part in message["parts"] if part["part_kind"] == "tool-call"]
        return ParsedMessage("assistant", calls, is_empty=not kinds)
    results = [
        part["tool_call_id"]
        for part in message["parts"]
        if part["part_kind"] == "tool-return"
        or (part["part_kind"] == "retry-prompt" and part.get("tool_name"))
    ]
    role = (
        "system" if set(kinds) == {"system-prompt"} else "tool" if len(results) == len(kinds) > 0 else "user"
    )
    return ParsedMessage(role, [], results, request="user-prompt" in kinds)


def get_gemini_call(part):
    return part.get("functionCall") or part.get("function_call")


def get_gemini_response(part):
    return part.get("functionResponse") or part.get("function_response")


def parse_gemini(message):
    role, parts = "assistant" if message.get("role") == "model" else "user", message["parts"]
    calls, results = (
        [value.get("id") or value["name"] for value in map(get_value, parts) if value]
        for get_value in (get_gemini_call, get_gemini_response)
    )
    return ParsedMessage(role, calls, results, not parts, role == "user" and len(results) < len(parts))


def parse_bedrock(message):
    blocks = [block for block in message["content"] if "cachePoint" not in block]
    parsed = ParsedMessage(message["role"], is_empty=not blocks)
    for block in blocks:
        match block:
            case {"toolUse": {"toolUseId": call_id, "type": "server_tool_use"}}:
                parsed.server_calls.append(call_id)
            case {"toolUse": {"toolUseId": call_id}}:
                parsed.calls.append(call_id)
            case {"toolResult": {"toolUseId": call_id}}:
                (parsed.results if parsed.role == "user" else parsed.server_results).append(call_id)
    parsed.request = parsed.role == "user" and len(parsed.results) < len(blocks)
    return parsed


def parse_vercel_model(message):
    parsed = ParsedMessage(message["role"], is_empty=message["content"] == [])
    parsed.request = parsed.role == "user" and not parsed.is_empty
    for part in get_content_blocks(message):
        if part["type"] == "tool-call":
            (parsed.server_calls if part.get("providerExecuted") else parsed.calls).append(part["toolCallId"])
        elif part["type"] == "tool-result":
            (parsed.results if parsed.role == "tool" else parsed.server_results).append(part["toolCallId"])
    return parsed


def parse_vercel_ui(message):
    """A tool part holds its own result, so only a part that has none yet is a call."""
    parts = message["parts"]
    calls = [part["toolCallId"] for part in parts if part.get("state") == "input-available"]
    return ParsedMessage(message["role"], calls, [], not parts, message["role"] == "user" and bool(parts))


PARSERS = {
    "openai_chat": parse_openai_chat,
    "openai_responses": parse_openai_responses,
    "anthropic": parse_anthropic,
    "ag_ui": parse_ag_ui,
    "pydantic_ai": parse_pydantic_ai,
    "langchain": parse_langchain,
    "gemini": parse_gemini,
    "gemini_sdk": parse_gemini,
    "bedrock": parse_bedrock,
    "vercel_model": parse_vercel_model,
    "vercel_ui": parse_vercel_ui,
    "ollama": parse_ollama,
}


def parse_message(format, message):
    return PARSERS[format](message)


def get_thinking_blocks(format, message):
    """Return the thinking blocks of `message` whose signature is bound to the preceding messages."""
    match format:
        case "anthropic":
            kinds = ("thinking", "redacted_thinking")
            return [block for block in get_content_blocks(message) if block["type"] in kinds]
        case "langchain":
            return get_thinking_blocks("anthropic", message["data"])
        case "pydantic_ai":
            blocks = [part for part in message["parts"] if part["part_kind"] == "thinking"]
        case "ag_ui":
            blocks = message.get("thinking", ())
        case "bedrock":
            blocks = [
                block.get("reasoningContent", {}).get("reasoningText", {}) for block in message["content"]
            ]
        case "vercel_model":
            blocks = [
                part.get("providerOptions", {}).get("anthropic", {}) for part in get_content_blocks(message)
            ]
        case _:
            blocks = []
    return [block for block in blocks if block.get("signature")]


def is_native_compaction(format, message):
    if format == "anthropic":
        # A block without content records a failed compaction.
        return any(
            block["type"] == "compaction" and block.get("content") for block in get_content_blocks(message)
        )
    return format == "openai_responses" and message.get("type") == "compaction"


def get_prompt_parts(format, message):
    """Return the user or system content of `message`, excluding any tool results that it contains."""
    match format:
        case "anthropic" if not message.get("output_config"):
            blocks = get_content_blocks(message)
            return [block for block in blocks if block["type"] != "tool_result" and not is_blank([block])]
        case "pydantic_ai":
            return [
                part for part in message["parts"] if part["part_kind"] in ("user-prompt", "system-prompt")
            ]
        case "gemini" | "gemini_sdk":
            return [part for part in message["parts"] if not get_gemini_response(part)]
        case "bedrock":
            return [block for block in message["content"] if "toolResult" not in block]
    return [message]


def get_system_parts(format, message):
    """Return the system prompt parts of `message`."""
    if format == "pydantic_ai":
        return [part for part in message["parts"] if part["part_kind"] == "system-prompt"]
    return get_prompt_parts(format, message) if parse_message(format, message).role == "system" else []

"""The shape that each provider requires of one message. Blocks of an unknown type are accepted.

This module is part of the view validator, so it imports nothing from threadstore.
"""

import json

SDK_ONLY_KEYS = {"parsed", "parsed_arguments", "parsed_output"}
"""The keys that the SDKs' parsed objects list in `__api_exclude__`."""


def is_valid_content(content, text_key="text"):
    """Return True if `content` is a string, or a list of typed blocks whose text blocks have a string."""
    return isinstance(content, str) or (
        isinstance(content, list)
        and all(
            isinstance(block, dict)
            and isinstance(block.get("type"), str)
            and SDK_ONLY_KEYS.isdisjoint(block)
            and (block["type"] != "text" or isinstance(block.get("text", block.get(text_key)), str))
            for block in content
        )
    )


def are_all_valid(is_valid, values):
    return isinstance(values, list) and all(map(is_valid, values))


def is_valid_chat_call(call):
    match call:
        case {"id": str(), "function": {"name": str(), "arguments": str(), **other_fields}}:
            return SDK_ONLY_KEYS.isdisjoint(other_fields)
        case {"id": str(), "custom": {"name": str(), "input": str()}}:
            return True
    return False


def is_valid_openai_chat(message):
    match message:
        case {"role": "assistant"}:
            content, calls = message.get("content"), message.get("tool_calls")
            return (
                SDK_ONLY_KEYS.isdisjoint(message)
                and (content is None or is_valid_content(content))
                and (calls is None or (calls != [] and are_all_valid(is_valid_chat_call, calls)))
            )
        case {"role": "system" | "developer" | "user"} | {"role": "tool", "tool_call_id": str()}:
            return is_valid_content(message.get("content"))
    return False


def is_valid_openai_responses(item):
    match item:
        case {"type": "function_call"}:
            fields = [item.get(key) for key in ("call_id", "name", "arguments")]
            return all(isinstance(value, str) for value in fields) and SDK_ONLY_KEYS.isdisjoint(item)
        case {"type": "function_call_output"}:
            return isinstance(item.get("call_id"), str | None) and is_valid_content(item.get("output"))
        case {"type": str(kind)} if kind != "message":
            return True
        case {"role": "system" | "developer" | "user" | "assistant", "content": content}:
            return is_valid_content(content)
    return False


def is_valid_anthropic_block(block):
    match block:
        case {"type": "tool_use", "id": str(), "name": str(), "input": dict()}:
            return True
        case {"type": "tool_result", "tool_use_id": str()}:
            return is_valid_content(block.get("content", "")) and not block.keys() >= {"status", "is_error"}
        case {"type": "text"}:
            return bool(block["text"].strip())
    return block["type"] not in ("tool_use", "tool_result")


def is_valid_anthropic(message):
    match message:
        case {"role": "system", **fields} if fields.keys() <= {"content", "output_config", "clear_at"}:
            content = fields.get("content", [])
        case {"role": "user" | "assistant", "content": content, **other_fields} if not other_fields:
            pass
        case _:
            return False
    if not is_valid_content(content):
        return False
    blocks = content if isinstance(content, list) else []
    is_result = [block["type"] == "tool_result" for block in blocks]
    return is_result == sorted(is_result, reverse=True) and all(map(is_valid_anthropic_block, blocks))


def is_valid_ag_ui(message):
    match message:
        case {"role": "activity" | "reasoning"}:
            return True
        case {"role": "assistant"}:
            calls = message.get("toolCalls") or []
            content = message.get("content") or ""
            return is_valid_content(content, "content") and are_all_valid(is_valid_chat_call, calls)
        case {"role": "system" | "developer" | "user"} | {"role": "tool", "toolCallId": str()}:
            return is_valid_content(message.get("content"), "content")
    return False


def is_valid_pydantic_ai_part(part):
    match part:
        case {"part_kind": "tool-call" | "tool-return"}:
            return isinstance(part.get("tool_name"), str) and isinstance(part.get("tool_call_id"), str)
        case {"part_kind": "text" | "system-prompt"}:
            return isinstance(part.get("content"), str)
        case {"part_kind": "user-prompt"}:
            return isinstance(part.get("content"), str | list)
        case {"part_kind": str()}:
            return True
    return False


def is_valid_pydantic_ai(message):
    match message:
        case {"kind": "request" | "response", "parts": parts}:
            return are_all_valid(is_valid_pydantic_ai_part, parts)
    return False


def is_valid_langchain_call(call):
    match call:
        case {"id": str(), "name": str(), "args": dict()}:
            return True
    return False


def is_valid_langchain(message):
    match message:
        case {"type": "tool", "data": {"content": str() | list(), "tool_call_id": str()}}:
            return True
        case {"type": str(kind), "data": {"content": str() | list(), **fields}} if kind != "tool":
            return are_all_valid(is_valid_langchain_call, fields.get("tool_calls", []))
    return False


def is_valid_gemini_part(part):
    if not isinstance(part, dict):
        return False
    # The SDK's dump has snake_case keys, and None for each absent field.
    match {key.replace("_", "").lower(): value for key, value in part.items() if value is not None}:
        case {"type": _}:
            return False
        case {"functioncall": {"name": str(), **fields}}:
            return isinstance(fields.get("args"), dict | None) and isinstance(fields.get("id"), str | None)
        case {"functionresponse": {"name": str(), "response": dict(), **fields}}:
            return isinstance(fields.get("id"), str | None)
        case {"functioncall": _} | {"functionresponse": _}:
            return False
        case fields:
            return bool(fields) and isinstance(fields.get("text", ""), str)


def is_valid_gemini(message):
    return (
        message.keys() <= {"role", "parts"}
        and message.get("role") in ("user", "model", None)
        and are_all_valid(is_valid_gemini_part, message.get("parts"))
    )


def is_valid_bedrock_block(block):
    if not isinstance(block, dict) or len(block) != 1:
        return False
    match block:
        case {"text": str(text)}:
            return bool(text.strip())
        case {"toolUse": {"toolUseId": str(), "name": str(), "input": dict()}}:
            return True
        case {"toolResult": {"toolUseId": str(), "content": content}}:
            return are_all_valid(is_valid_bedrock_block, content)
    return block.keys().isdisjoint({"text", "toolUse", "toolResult", "type"})


def is_valid_bedrock(message):
    match message:
        case {"role": "user" | "assistant" | "system", "content": content, **other_fields}:
            return not other_fields and are_all_valid(is_valid_bedrock_block, content)
    return False


def is_valid_vercel_model_part(part):
    match part:
        case {"type": "tool-call", "toolCallId": str(), "toolName": str(), "input": _}:
            return True
        case {"type": "tool-result", "toolCallId": str(), "toolName": str(), "output": output}:
            match output:
                case {"type": "text" | "error-text", "value": str()} | {"type": "execution-denied"}:
                    return True
                case {"type": "json" | "error-json", "value": _}:
                    return True
                case {"type": "content", "value": list(content)}:
                    return is_valid_content(content)
    return part["type"] not in ("tool-call", "tool-result")


def is_valid_vercel_model(message):
    match message:
        case {"role": "system" | "user" | "assistant", "content": str()}:
            return True
        case {"role": "user" | "assistant" | "tool", "content": list(parts)}:
            return is_valid_content(parts) and all(map(is_valid_vercel_model_part, parts))
    return False


def is_valid_vercel_ui_part(part):
    if not (part["type"].startswith("tool-") or part["type"] == "dynamic-tool"):
        return True
    match part:
        case {"toolCallId": str(), "state": "output-available"}:
            return "output" in part and "errorText" not in part
        case {"toolCallId": str(), "state": "output-error"}:
            return isinstance(part.get("errorText"), str) and "output" not in part
        case {"toolCallId": str(), "state": str()}:
            return part.keys().isdisjoint({"output", "errorText"})
    return False


def is_valid_vercel_ui(message):
    match message:
        case {"id": str(), "role": "system" | "user" | "assistant", "parts": list(parts)}:
            return is_valid_content(parts) and all(map(is_valid_vercel_ui_part, parts))
    return False


def is_valid_ollama_call(call):
    match call:
        case {"function": {"name": str(), "arguments": dict()}}:
            return True
    return False


def is_valid_ollama(message):
    return (
        message.get("role") in ("system", "user", "assistant", "tool")
        and all(isinstance(message.get(key), str | None) for key in ("content", "tool_name"))
        # The client reads each image as base64 or as a path, so neither can be a placeholder.
        and are_all_valid(lambda image: " " not in str(image), message.get("images") or [])
        and are_all_valid(is_valid_ollama_call, message.get("tool_calls") or [])
    )


SHAPE_PREDICATES = {
    "openai_chat": is_valid_openai_chat,
    "openai_responses": is_valid_openai_responses,
    "anthropic": is_valid_anthropic,
    "ag_ui": is_valid_ag_ui,
    "pydantic_ai": is_valid_pydantic_ai,
    "langchain": is_valid_langchain,
    "gemini": is_valid_gemini,
    "gemini_sdk": is_valid_gemini,
    "bedrock": is_valid_bedrock,
    "vercel_model": is_valid_vercel_model,
    "vercel_ui": is_valid_vercel_ui,
    "ollama": is_valid_ollama,
}


def find_shape_violations(format, view):
    return [
        f"message {index} is malformed: {json.dumps(message, default=repr)[:200]}"
        for index, message in enumerate(view)
        if not SHAPE_PREDICATES[format](message)
    ]

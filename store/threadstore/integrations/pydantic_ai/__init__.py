"""Pydantic AI: a capability that compacts the model's input, and a `ConversationStore` backed by threads."""

from threadstore.integrations.pydantic_ai.capability import ThreadCompaction
from threadstore.integrations.pydantic_ai.conversation_store import ThreadConversations

__all__ = ["ThreadCompaction", "ThreadConversations"]

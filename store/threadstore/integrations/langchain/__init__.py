"""LangChain: agent middleware that stores the transcript in a thread and sends the model a view of it."""

from threadstore.integrations.langchain.middleware import ThreadMiddleware

__all__ = ["ThreadMiddleware"]

"""Pure readers of model replies, streamed or complete: messages, usage and endings. No SDK is imported."""

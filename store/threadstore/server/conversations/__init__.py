"""OpenAI's Conversations API. A conversation is a thread of Responses items whose id starts with `conv_`."""

"""OpenAI Responses. A response is a run, and its input and output items are messages of the run's thread."""

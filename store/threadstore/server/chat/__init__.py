"""The model protocols: Chat Completions, Responses and Anthropic Messages.

A protocol's module parses a request for `handler`, and has an `adapter.ProtocolAdapter` for its reply
and its errors. The rest is shared. `admission` starts the turn's run, or finds the run of an earlier attempt.
`history` and `appending` decide which messages are new. `generation` sends the view through `upstream` and
stores the reply, and `delivery` sends the response.
"""

"""Models, errors and threads that the Agents SDK tests share."""

from agents import (
    Runner,
)
from agents.testing import ScriptedModel, assistant_message

from tests.support.chats import make_user_message

FILLER = "the parcel left the depot on time " * 6


def make_overflow_error(limit, size):
    return RuntimeError(
        f"This model's maximum context length is {limit} tokens. "
        f"However, your messages resulted in {size} tokens."
    )


def make_scripted_model(*steps):
    """Return a model that performs `steps` in order. A string is an assistant message."""
    return ScriptedModel([[assistant_message(step)] if isinstance(step, str) else step for step in steps])


async def run_agent(agent, text, session, streamed=False, **options):
    if not streamed:
        return await Runner.run(agent, text, session=session, **options)
    result = Runner.run_streamed(agent, text, session=session, **options)
    result.event_types = [event.data.type async for event in result.stream_events() if hasattr(event, "data")]
    return result


async def fill_thread(thread, count=40):
    await thread.append(*(make_user_message(f"<old {number}> {FILLER}") for number in range(count)))

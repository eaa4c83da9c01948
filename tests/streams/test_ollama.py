from tests.support.replies import accumulate_chunks, accumulate_with_client
from threadstore.streams.usage import Usage


async def test_sdk_objects_and_dicts_give_a_reply_that_the_sdk_sends_back():
    calls = [{"function": {"name": "lookup", "arguments": {"order": number}}} for number in (1, 2)]
    deltas = [{"thinking": "Look"}, {"thinking": " it up."}, {"content": "Check"}, {"content": "ing."}]
    deltas += [{"tool_calls": [call]} for call in calls]
    chunks = [{"message": {"role": "assistant", "content": ""} | delta, "done": False} for delta in deltas]
    chunks[-1] |= {"done": True, "done_reason": "stop", "prompt_eval_count": 40, "eval_count": 9}
    reply, request = await accumulate_with_client("ollama", chunks)
    assert reply == accumulate_chunks(chunks)
    expected = {"role": "assistant", "content": "Checking.", "thinking": "Look it up.", "tool_calls": calls}
    assert reply.messages == request["messages"][1:] == [expected]
    assert reply.ending == "tool_calls"
    assert reply.usage == Usage(input_tokens=40, cached_input_tokens=0, output_tokens=9, prompt_tokens=40)

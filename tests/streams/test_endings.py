from typing import get_args

import botocore.session
import pytest
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason

from threadstore.streams.endings import classify_finish_reason


@pytest.mark.parametrize(
    ("ending", "finish_reasons"),
    [
        ("complete", "stop eos eos_token end_turn stop_sequence completed COMPLETE STOP normal"),
        ("tool_calls", "tool_calls tool_use tool-calls function_call"),
        ("truncated", "length model_length max_tokens max_output_tokens model_context_window_exceeded"),
        ("filtered", "content_filter content-filter refusal guardrail_intervened SAFETY sensitive"),
        ("failed", "error insufficient_system_resource malformed_tool_use TOO_MANY_TOOL_CALLS OTHER"),
        ("interrupted", "abort cancelled in_progress"),
        ("paused", "pause_turn"),
    ],
)
def test_finish_reasons_are_classified(ending, finish_reasons):
    assert set(map(classify_finish_reason, finish_reasons.split())) == {ending}


def test_only_the_normal_endings_of_the_sdks_are_complete():
    bedrock_model = botocore.session.get_session().get_service_model("bedrock-runtime")
    reasons = [*get_args(BetaStopReason), *bedrock_model.shape_for("StopReason").enum]
    reasons += [reason.value for reason in FinishReason]
    complete_reasons = {reason for reason in reasons if classify_finish_reason(reason) == "complete"}
    assert complete_reasons == {"end_turn", "stop_sequence", "STOP", "FINISH_REASON_UNSPECIFIED"}

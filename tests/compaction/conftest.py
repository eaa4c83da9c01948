import pytest

from tests.support.chats import ScriptedSummarizer


@pytest.fixture
def summarize():
    return ScriptedSummarizer()

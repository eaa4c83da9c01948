import json
from base64 import b64encode

import pytest
from langchain_core.messages import content as langchain
from pydantic_ai import messages as pydantic_ai

from tests.formats.views import IMAGE, LONG_TEXT, fit_messages
from threadstore.formats.media import detect_media_kind

URL = "https://example.com/a"


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image_url", "image_url": {"url": URL}}, "image"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "audio"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "document"),
        ({"type": "input_image", "file_id": "file-1", "detail": "auto"}, "image"),
        ({"type": "input_file", "file_url": URL}, "document"),
        ({"type": "computer_screenshot", "image_url": URL}, "image"),
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}, "image"),
        ({"type": "document", "source": {"type": "url", "url": URL}}, "document"),
        ({"type": "video", "source": {"type": "data", "value": "AAAA", "mimeType": "video/mp4"}}, "video"),
        ({"type": "binary", "mimeType": "audio/wav", "id": "upload-1"}, "audio"),
        (langchain.create_image_block(url=URL), "image"),
        (langchain.create_audio_block(base64="AAAA", mime_type="audio/wav"), "audio"),
        (langchain.create_video_block(file_id="file-1"), "video"),
        (langchain.create_file_block(base64="AAAA", mime_type="application/pdf"), "document"),
        (langchain.create_plaintext_block(url=URL), "document"),
    ],
)
def test_a_media_part_has_a_kind(part, kind):
    assert detect_media_kind(part) == kind


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (pydantic_ai.ImageUrl(f"{URL}.png"), "image"),
        (pydantic_ai.AudioUrl(f"{URL}.mp3"), "audio"),
        (pydantic_ai.VideoUrl(f"{URL}.mp4"), "video"),
        (pydantic_ai.DocumentUrl(f"{URL}.pdf"), "document"),
        (pydantic_ai.BinaryContent(b"1234", media_type="image/png"), "image"),
        (pydantic_ai.BinaryContent(b"1234", media_type="application/pdf"), "document"),
        (pydantic_ai.UploadedFile("file-1", "openai", media_type="video/mp4"), "video"),
    ],
)
def test_pydantic_ai_content_has_a_kind(content, kind):
    request = pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart([content])])
    [dumped] = json.loads(pydantic_ai.ModelMessagesTypeAdapter.dump_json([request]))
    assert detect_media_kind(dumped["parts"][0]["content"][0]) == kind


def test_a_file_that_the_model_made_is_media():
    file = pydantic_ai.FilePart(pydantic_ai.BinaryContent(b"1234", media_type="image/png"))
    [dumped] = json.loads(pydantic_ai.ModelMessagesTypeAdapter.dump_json([pydantic_ai.ModelResponse([file])]))
    assert detect_media_kind(dumped["parts"][0]) == "image"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Hello"}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Hello"}]}},
        {"type": "file", "source_type": "text", "text": "Hello"},
        langchain.create_plaintext_block("Hello"),
    ],
)
def test_a_document_written_out_as_text_is_not_media(part):
    assert detect_media_kind(part) is None


@pytest.mark.parametrize(
    "part",
    [
        {},
        {"type": "text", "text": "image"},
        {"type": "file", "name": "a.py", "size": 120},
        {"type": "file", "file_id": None, "path": "a.py"},
        {"type": "file", "name": "a.py", "url": URL, "sha": "3d21ec5", "size": 120},
        {"type": ["string", "null"]},
        {"kind": {"type": "image"}},
    ],
)
def test_other_objects_are_not_media(part):
    assert detect_media_kind(part) is None


async def test_truncating_a_json_result_never_cuts_through_base64():
    encoded = b64encode(IMAGE).decode()
    output = {"content": [{"type": "image", "mimeType": "image/png", "data": encoded}], "log": LONG_TEXT}
    part = {
        "type": "tool-draw",
        "toolCallId": "a",
        "state": "output-available",
        "input": {},
        "output": output,
    }
    transcript = [{"role": "user", "content": "Draw."}, {"role": "assistant", "parts": [part]}]
    [_, reply] = await fit_messages(transcript, 600)
    assert "the parcel left" in reply["parts"][0]["output"]
    assert encoded[:20] not in reply["parts"][0]["output"]

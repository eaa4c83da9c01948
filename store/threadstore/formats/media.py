"""Detect the media parts of every format, and their kind."""

from typing import Any

_MEDIA_KIND_BY_TYPE = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "computer_screenshot": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
    "input_video": "video",
    "document": "document",
    "document_url": "document",
    "file": "document",
    "input_file": "document",
    "binary": "document",
    "media": "document",
    "text-plain": "document",
    # The Vercel AI SDK.
    **dict.fromkeys(("image-data", "image-url", "image-file-id", "image-file-reference"), "image"),
    **dict.fromkeys(("file-data", "file-url", "file-id", "file-reference", "reasoning-file"), "document"),
}
# Pydantic AI names its parts under "kind".
_MEDIA_KIND_BY_KIND = {
    "image-url": "image",
    "audio-url": "audio",
    "video-url": "video",
    "document-url": "document",
    "binary": "document",
    "uploaded-file": "document",
}
_PAYLOAD_KEYS = frozenset(
    {"source", "source_type", "data", "base64", "url", "file", "file_id", "file_data", "file_url", "file_uri"}
    | {"image", "image_url", "audio_url", "video_url", "document_url", "input_audio", "mimeType", "mime_type"}
    | {"fileId", "providerReference"}
)
_LISTING_KEYS = frozenset({"path", "size", "sha"})
MIME_KEYS = ("media_type", "mime_type", "mimeType", "mediaType")
_GEMINI_KEYS = frozenset({"inlineData", "inline_data", "fileData", "file_data"})
_BEDROCK_KEYS = frozenset({"image", "document", "video", "audio"})
_UNTYPED_KEYS = _GEMINI_KEYS | _BEDROCK_KEYS | {"guardContent"}
_TEXT_SOURCES = ("text", "content")


def detect_media_kind(part: dict[str, Any]) -> str | None:
    """Return "image", "audio", "video" or "document" if this dict is a media content part, else `None`.

    A document whose text is written out in the part is not media: it counts as text.
    """
    name = part.get("type")
    if isinstance(name, str):
        kind = _MEDIA_KIND_BY_TYPE.get(name)
    else:
        name = part.get("kind")
        kind = _MEDIA_KIND_BY_KIND.get(name) if isinstance(name, str) else None
        if kind is None and part.get("part_kind") == "file" and isinstance(part.get("content"), dict):
            return _detect_file_kind(part["content"])
    # Tools use these words too: {"type": "file", "path": "a.py"} is a line of a directory listing.
    if kind is None or not any(part.get(key) for key in _PAYLOAD_KEYS) or not _LISTING_KEYS.isdisjoint(part):
        return None
    if kind != "document":
        return kind
    source = part.get("source") or part.get("data")
    if isinstance(source, dict) and source.get("type") in _TEXT_SOURCES:
        return None
    if part.get("source_type") == "text" or (name == "text-plain" and part.get("text")):
        return None
    return _detect_file_kind(part)


def _detect_file_kind(part: dict[str, Any]) -> str:
    for key in MIME_KEYS:
        mime = part.get(key)
        if isinstance(mime, str) and mime[:6].lower().removesuffix("/") in ("image", "audio", "video"):
            return mime[:5].lower()
    return "document"


def detect_untyped_media_kind(part: dict[str, Any]) -> str | None:
    """Return the kind of media in a part of Gemini or Bedrock, which names its type by its key, or `None`."""
    if _UNTYPED_KEYS.isdisjoint(part):
        return None
    for key, value in part.items():
        if not isinstance(value, dict):
            continue
        if key in _GEMINI_KEYS:
            return _detect_file_kind(value)
        if key == "guardContent":
            return detect_untyped_media_kind(value)
        source = value.get("source") if key in _BEDROCK_KEYS else None
        if isinstance(source, dict) and ("bytes" in source or "s3Location" in source):
            return key
    return None

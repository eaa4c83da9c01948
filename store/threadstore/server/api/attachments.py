"""The route that serves an attachment, and the response that keeps an uploaded file from running."""

from typing import Annotated

from fastapi import Response

from threadstore import Attachment, Thread
from threadstore.server.api.routing import RouteRegistry
from threadstore.server.encoding import PRIVATE_HEADERS

# An allowlist, because browsers run scripts in HTML, SVG, PDF and every XML type.
_PASSIVE_MEDIA_TYPES = frozenset(
    [f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "avif", "bmp", "heic", "heif")]
    + [f"audio/{name}" for name in ("mpeg", "mp3", "mp4", "aac", "flac", "ogg", "wav", "x-wav", "webm")]
    + [f"video/{name}" for name in ("mp4", "mpeg", "ogg", "webm", "quicktime")]
)
_HEADERS = PRIVATE_HEADERS | {
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-site",
}


def build_attachment_response(attachment: Attachment) -> Response:
    """Return a response that serves an uploaded file without letting it run in a browser.

    Raster images, audio and video keep their media type. Any other file, such as HTML, SVG or PDF, is a
    download of type `application/octet-stream`.

    Args:
        attachment: The result of `thread.get_attachment`, on a store that is scoped to the caller.

    Returns:
        The response, to return from a FastAPI or Starlette route.
    """
    if attachment.media_type in _PASSIVE_MEDIA_TYPES:
        return Response(attachment.data, 200, _HEADERS, attachment.media_type)
    headers = _HEADERS | {"Content-Disposition": "attachment"}
    return Response(attachment.data, 200, headers, "application/octet-stream")


class _FileResponse(Response):
    """Documents a body of any media type in OpenAPI."""

    media_type = "*/*"


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads/{thread_id}/attachments/{attachment_id}", response_model=_FileResponse)
    async def get_attachment(thread: Annotated[Thread, routes.thread], attachment_id: str) -> Response:
        """Return an attachment. Any file but a raster image, audio or video is a download."""
        return build_attachment_response(await thread.get_attachment(attachment_id))

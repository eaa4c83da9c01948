"""The inspector: a static web page that calls the HTTP API at the relative URL `v1/`."""

import re
from importlib.resources import files

from fastapi import APIRouter, Response
from xxhash import xxh3_64_hexdigest

from threadstore.server.errors import build_problem_response

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_RESPONSE_HEADERS = {
    # With Trusted Types, the browser rejects every attempt by a script to parse a string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_IMMUTABLE_HEADERS = _RESPONSE_HEADERS | {"Cache-Control": "max-age=31536000, immutable"}
_HASH_DIRECTORY = re.compile("^[0-9a-f]{16}/")


def inspector_router() -> APIRouter:
    """Create the router that serves the inspector. Include `threads_router` at `v1/` under the same prefix.

    The static files contain no thread data, so their routes require no authentication.

    Returns:
        A router that serves the page at `/` and its assets under `/inspector/`.
    """
    assets = {
        prefix + file.name: (file.read_bytes(), media_type)
        for prefix, directory in (("", files(__name__)), ("vendor/", files(__name__) / "vendor"))
        for file in directory.iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    # Without these links, the browser needs one round trip for each level of imports.
    links = [f'<link rel="modulepreload" href="inspector/{name}">' for name in assets if name.endswith(".js")]
    page, page_type = assets["index.html"]
    page = page.replace(b"</head>", "\n".join([*links, "</head>"]).encode())
    # The URL of each asset contains a hash of all their content, so browsers can cache them indefinitely.
    hash_directory = xxh3_64_hexdigest(b"".join(content for _, (content, _) in sorted(assets.items()))) + "/"
    assets["index.html"] = page.replace(b'"inspector/', f'"inspector/{hash_directory}'.encode()), page_type
    router = APIRouter(include_in_schema=False)

    @router.get("/inspector/{name:path}", name="inspector_asset")
    async def get_asset(name: str) -> Response:
        # During a rolling upgrade, the page may come from a server that has another hash.
        headers = _IMMUTABLE_HEADERS if name.startswith(hash_directory) else _RESPONSE_HEADERS
        if (name := _HASH_DIRECTORY.sub("", name)) not in assets:
            return build_problem_response(404, f"The inspector has no file named {name!r:.80}.")
        content, media_type = assets[name]
        return Response(content, headers=headers, media_type=media_type)

    @router.get("/", name="inspector")
    async def get_index_page() -> Response:
        return await get_asset("index.html")

    return router

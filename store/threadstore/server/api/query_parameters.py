"""Detection of the query parameters that a route does not use.

A parameter is known if FastAPI or a dependency looks it up. A list of declared parameters would miss those
that the including application's authentication reads from the request.
"""

from functools import cached_property
from typing import Any, override

from fastapi import Request
from starlette.datastructures import QueryParams

from threadstore import InvalidArgument


class _RecordingQueryParams(QueryParams):
    def __init__(self, query_string: bytes) -> None:
        super().__init__(query_string)
        self.known_names: set[str] = set()

    @override
    def __getitem__(self, key: str) -> str:
        self.known_names.add(key)
        return super().__getitem__(key)

    @override
    def __contains__(self, key: Any) -> bool:
        self.known_names.add(key)
        return super().__contains__(key)

    @override
    def getlist(self, key: Any) -> list[str]:
        self.known_names.add(key)
        return super().getlist(key)


class StrictQueryRequest(Request):
    """A request that records which query parameters are looked up."""

    @cached_property
    @override
    def query_params(self) -> _RecordingQueryParams:
        return _RecordingQueryParams(self.scope["query_string"])

    def reject_unknown_parameters(self) -> None:
        """Raise `InvalidArgument` for a parameter that nothing has looked up. Call after the dependencies."""
        known_names = self.query_params.known_names
        if unknown_names := [name for name in self.query_params if name not in known_names]:
            raise InvalidArgument(
                f"Unknown query parameter {', '.join(f'{name!r:.80}' for name in unknown_names[:10])}. "
                f"This route accepts {', '.join(sorted(known_names)) or 'none'}."
            )

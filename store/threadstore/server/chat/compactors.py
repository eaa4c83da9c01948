"""Selection of a request's compactor, and the upstream calls that it makes for summaries."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from threadstore import Compactor, InvalidArgument, SummaryRequest, named_strategy, strategy_names
from threadstore.server.chat.upstream import UpstreamClient

_COMPACTOR_CACHE_SIZE = 8
"""Each compactor has its own view cache. Checkpoints are in the database, so eviction loses no data."""

current_summarizer: ContextVar[Callable[[SummaryRequest], Awaitable[Any]]] = ContextVar("current_summarizer")
"""The summarizer of the current request, because one compactor serves every model and protocol."""


async def _request_summary(request: SummaryRequest) -> Any:
    return await current_summarizer.get()(request)


class CompactorSelector:
    """Selects a compactor by the X-Max-Tokens and X-Strategy headers. Summaries come from the upstream."""

    def __init__(self, upstream: UpstreamClient | None, max_tokens: int, strategy: str) -> None:
        self._upstream = upstream
        self.available_strategies = [name for name in strategy_names() if upstream or name != "summarize"]
        self.default_max_tokens = max_tokens
        self.default_strategy = self._normalize_strategy(strategy)
        self._default_compactor = self._create_compactor(max_tokens, self.default_strategy)
        self._get_cached_compactor = lru_cache(_COMPACTOR_CACHE_SIZE)(self._create_compactor)

    def select(self, headers: Mapping[str, str]) -> Compactor:
        budget, strategy = headers.get("x-max-tokens"), headers.get("x-strategy")
        if budget is not None and not (budget.isdecimal() and len(budget) < 10 and int(budget)):
            raise InvalidArgument(f"X-Max-Tokens must be from 1 to 999999999, not {budget!r:.80}.")
        settings = (
            self.default_max_tokens if budget is None else int(budget),
            self.default_strategy if strategy is None else self._normalize_strategy(strategy),
        )
        if settings == (self.default_max_tokens, self.default_strategy):
            return self._default_compactor
        return self._get_cached_compactor(*settings)

    def _normalize_strategy(self, strategy: str) -> str:
        names = strategy_names(strategy)
        if "summarize" in names and self._upstream is None:
            raise InvalidArgument(
                f"strategy is {strategy!r:.80}, but summaries need an upstream. Start the server with "
                f"--upstream URL, or choose from {', '.join(self.available_strategies)}."
            )
        return ",".join(names)

    def _create_compactor(self, max_tokens: int, strategy: str) -> Compactor:
        return Compactor(max_tokens, named_strategy(strategy, _request_summary))

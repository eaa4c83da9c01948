"""Spans and log lines. They hold names and numbers, and never a message, a query or an error's text."""

import functools
import logging
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from opentelemetry import trace

logger = logging.getLogger("threadstore")

type SpanAttributes = dict[str, str | int | bool | None]

_tracer = trace.get_tracer("threadstore")
_NO_OP_PROVIDERS = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)


@contextmanager
def start_span(
    name: str, initial_attributes: Mapping[str, str | int | bool | None]
) -> Iterator[SpanAttributes]:
    """Record a span and a debug log line. Attributes added to the yielded dict appear in both."""
    attributes, start_time = dict(initial_attributes), time.perf_counter()
    # OpenTelemetry would record an error's text, and provider and driver errors quote messages.
    with _tracer.start_as_current_span(
        f"threadstore.{name}", record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield attributes
        except Exception as error:
            error_type = attributes["error"] = type(error).__name__
            span.set_attribute("error.type", error_type)
            span.add_event(
                "exception", {"exception.type": error_type, "exception.stacktrace": _format_traceback(error)}
            )
            span.set_status(trace.StatusCode.ERROR, error_type)
            raise
        finally:
            non_null = {key: value for key, value in attributes.items() if value is not None}
            span.set_attributes({f"threadstore.{key}": value for key, value in non_null.items()})
            logger.debug("%s took %.1f ms: %r", name, (time.perf_counter() - start_time) * 1000, non_null)


def trace_method[Method: Callable[..., Coroutine[Any, Any, Any]]](
    describe_instance: Callable[[Any], SpanAttributes],
    describe_result: Callable[[Any], SpanAttributes] = lambda _: {},
) -> Callable[[Method], Method]:
    """Wrap a method in a span of its name, with attributes computed from its `self` and its result."""

    def decorate_method(method: Method) -> Method:
        @functools.wraps(method)
        async def call_in_span(self: Any, /, *arguments: Any, **options: Any) -> Any:
            # Even a span that records nothing switches contexts, which measurably slows a turn.
            if type(trace.get_tracer_provider()) in _NO_OP_PROVIDERS and not logger.isEnabledFor(
                logging.DEBUG
            ):
                return await method(self, *arguments, **options)
            with start_span(method.__name__, describe_instance(self)) as attributes:
                result = await method(self, *arguments, **options)
                attributes.update(describe_result(result))
                return result

        return cast(Method, call_in_span)

    return decorate_method


def log_failure(operation: str, error: BaseException) -> None:
    """Log the type and traceback of `error`, without its text, which may quote a conversation."""
    logger.error("%s failed with %s.\n%s", operation, type(error).__name__, _format_traceback(error))


def _format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_tb(error.__traceback__))

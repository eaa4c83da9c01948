"""A background task that repeats a step for as long as there is work."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable

from threadstore.errors import Unavailable
from threadstore.telemetry import logger


class PeriodicTask:
    """Calls `run_step` every `interval` seconds, from `start` until `has_work` returns a false value."""

    def __init__(
        self,
        name: str,
        interval: float,
        has_work: Callable[[], object],
        run_step: Callable[[], Awaitable[None]],
    ) -> None:
        self._name = name
        self._interval = interval
        self._has_work = has_work
        self._run_step = run_step
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self) -> None:
        """Start the task unless it is running. Its first step is after one interval."""
        if not self.is_running:
            # The task serves every caller, so it must not inherit the first one's span or other context.
            self._task = asyncio.create_task(
                self._repeat_step(), name=f"threadstore {self._name}", context=contextvars.Context()
            )

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _repeat_step(self) -> None:
        is_failing, step_duration = False, 0.0
        while self._has_work():
            await asyncio.sleep(max(self._interval - step_duration, self._interval / 10))
            start_time = time.monotonic()
            try:
                if self._has_work():
                    await self._run_step()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    is_unexpected = not isinstance(error, Unavailable)
                    logger.warning(
                        "The %s failed, and will retry: %s", self._name, error, exc_info=is_unexpected
                    )
                is_failing = True
            step_duration = time.monotonic() - start_time

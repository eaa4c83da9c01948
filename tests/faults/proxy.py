"""A loopback TCP proxy for the tests' PostgreSQL server, which injects network faults."""

import asyncio
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

PASSWORD = "hunter2"


class ScheduledFault(NamedTuple):
    name: str
    trigger: bytes
    skip_count: int


class FaultProxy:
    def __init__(self, url):
        self.target = urlsplit(url)
        self.is_blackholed = False
        """If True, data is discarded in both directions, as in a network partition."""
        self.fault_count = 0
        self.on_response_dropped = None
        """Awaited after a response is dropped, and before the client's connection is closed."""
        self._scheduled_fault = None
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        _, port = self._server.sockets[0].getsockname()
        self.url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}{self.target.path}?sslmode=disable"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await asyncio.sleep(0.01)  # Lets a connection that was just accepted reach `_handle_connection`.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)

    def schedule_fault(self, name, trigger=b"", skip_count=0):
        """Inject a fault at the next request that contains `trigger`, after `skip_count` such requests.

        "drop_request": Close the connection without forwarding the request.
        "drop_response": Forward the request, and close the connection instead of returning the response.
        "delay_request": Close the client's connection, and then forward the request.
        "blackhole": Set `is_blackholed`.
        """
        self._scheduled_fault = ScheduledFault(name, trigger, skip_count)

    def cancel_fault(self):
        self._scheduled_fault = None

    def _take_fault(self, request):
        """Return the name of the fault to inject at `request`, or None."""
        fault = self._scheduled_fault
        if fault is None or fault.trigger not in request:
            return None
        if fault.skip_count:
            self._scheduled_fault = fault._replace(skip_count=fault.skip_count - 1)
            return None
        self._scheduled_fault = None
        self.fault_count += 1
        return fault.name

    async def _handle_connection(self, client_reader, client_writer):
        self._tasks.add(asyncio.current_task())
        fault, writers, response_task = None, [client_writer], None

        async def forward_responses():
            with suppress(OSError):
                while (response := await server_reader.read(2**16)) and not fault:
                    client_writer.write(b"" if self.is_blackholed else response)
            if fault == "drop_response" and self.on_response_dropped:
                await self.on_response_dropped()
            client_writer.close()

        with suppress(OSError, asyncio.CancelledError):
            server_reader, server_writer = await asyncio.open_connection(
                self.target.hostname, self.target.port
            )
            writers.append(server_writer)
            response_task = asyncio.create_task(forward_responses())
            while not fault and (request := await client_reader.read(2**16)):
                fault = self._take_fault(request)
                if fault == "blackhole":
                    self.is_blackholed, fault = True, None
                if fault == "delay_request":
                    client_writer.close()
                    await asyncio.sleep(0.1)
                if fault != "drop_request" and not self.is_blackholed:
                    server_writer.write(request)
            if fault in ("drop_response", "delay_request"):
                await response_task
        if response_task:
            response_task.cancel()
        for writer in writers:
            writer.close()

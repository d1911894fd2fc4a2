"""Measure the share of a server's capacity that an untuned run uses: `python -m benchmarks.endpoint`.

The server has a latency of 200 ms and a concurrency of 128. It queues further requests, or rejects them with a 429.
Throughput is measured from the first request to the last response, so it includes the preflight request and the
ramp-up, but not the run's startup.
"""

import asyncio
import json
import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_LATENCY_SECONDS, _CONCURRENCY = 0.2, 128
_PAIR_COUNT = 3000
_RESPONSE = json.dumps({"choices": [{"finish_reason": "stop", "message": {"content": "yes"}}]})
_REJECTION_HEADERS = {"queue": None, "429": "", "429 with Retry-After: 1": "Retry-After: 1\r\n"}


class Server:
    def __init__(self, rejection_headers: str | None) -> None:
        self.response_count = self.rejection_count = 0
        self.first_request_time = self.last_response_time = 0.0
        self._rejection_headers, self._slots = rejection_headers, asyncio.Semaphore(_CONCURRENCY)

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while length := re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")):
                await reader.readexactly(int(length[1]))
                self.first_request_time = self.first_request_time or time.monotonic()
                if self._rejection_headers is not None and self._slots.locked():
                    self.rejection_count += 1
                    writer.write(f"HTTP/1.1 429 Busy\r\n{self._rejection_headers}Content-Length: 0\r\n\r\n".encode())
                    continue
                async with self._slots:
                    await asyncio.sleep(_LATENCY_SECONDS)
                self.response_count, self.last_response_time = self.response_count + 1, time.monotonic()
                writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(_RESPONSE)}\r\n\r\n{_RESPONSE}".encode())


async def measure_utilization(overflow_mode: str, directory: Path) -> None:
    rows = (
        f"Day {index} was a rock.,Day {index} was hard.,{'not_' * (index % 2)}entailment\n"
        for index in range(_PAIR_COUNT)
    )
    (directory / "pairs.csv").write_text("premise,hypothesis,label\n" + "".join(rows))
    server = Server(_REJECTION_HEADERS[overflow_mode])
    async with await asyncio.start_server(server.handle_connection, "127.0.0.1", 0, backlog=1024) as listener:
        base_url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "metaphor", "run", "--model", "m", "--base-url", base_url),
            *("--dataset", directory / "pairs.csv", "--out", directory / "run"),
            env=os.environ | {"METAPHOR_CACHE": str(directory / "cache")},
            stdout=asyncio.subprocess.DEVNULL,
        )
        if await process.wait():
            raise SystemExit("The run failed.")
    rate = server.response_count / (server.last_response_time - server.first_request_time)
    utilization = rate * _LATENCY_SECONDS / _CONCURRENCY
    print(
        f"{overflow_mode}: {server.response_count:,} requests at {rate:.0f} per second, "
        f"{utilization:.0%} of capacity; {server.rejection_count} rejected"
    )


if __name__ == "__main__":
    for mode in sys.argv[1:] or _REJECTION_HEADERS:
        with tempfile.TemporaryDirectory() as temp_directory:
            asyncio.run(measure_utilization(mode, Path(temp_directory)))

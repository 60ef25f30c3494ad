"""Streaming clients for the server's benchmark, in a process of their own.

They use only the standard library and parse late, so that they take little of the server's cores.
Each line of the input is a task, and gets a line with its result.
"""

from __future__ import annotations

import asyncio
import json
import re
import sys
import time
from typing import Any
from urllib.parse import urlsplit


async def stream(url: str, key: str, body: dict[str, Any]) -> tuple[float, bytes]:
    """Return the seconds from connecting to the first chunk, which comes with a token, and all bytes."""
    started, address, content = time.perf_counter(), urlsplit(url), json.dumps(body)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    head += f"Authorization: Bearer {key}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    start = await reader.readuntil(b"data: ")
    seconds, rest = time.perf_counter() - started, await reader.read()
    writer.close()
    return seconds, start + rest


async def run(url: str, key: str, bodies: list[dict[str, Any]]) -> dict[str, Any]:
    started = time.perf_counter()
    streams = await asyncio.gather(*(stream(url, key, body) for body in bodies))
    seconds, tokens = time.perf_counter() - started, []
    for _, content in streams:
        chunks = map(json.loads, re.findall(rb"data: (\{.*)\n\n", content))
        tokens.append([id for one in chunks for id in one["choices"][0].get("token_ids", ())])
    return {"seconds": seconds, "first": [first for first, _ in streams], "tokens": tokens}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(asyncio.run(run(**json.loads(line)))), flush=True)

"""`hf-cb serve`, which answers OpenAI's requests over HTTP."""

from __future__ import annotations

import argparse
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ..data.arguments import DTYPES, positive
from ..data.processes import JobProcesses
from . import add_model_arguments, model_of

if TYPE_CHECKING:
    from ..server.running import Server

HELP = "Answer OpenAI's requests over HTTP, until Ctrl-C."
REPORT_EVERY = 10  # seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, keys = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--model", required=True, help="a Hub id or a folder")
    add("--name", help="what requests call the model; by default, as --model does")
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=int, default=8000, help="0 picks a free one")
    keys.add_argument("--api-key", help="by default HF_CB_API_KEY, or else a random one")
    keys.add_argument(
        "--no-api-key", dest="api_key", action="store_false", default=None, help="only on loopback"
    )
    add("--dtype", choices=DTYPES, help="by default float32 on a CPU, and else the checkpoint's")
    add("--max-new-tokens", type=positive, help="for requests that name no limit")
    add("--max-batch-size", type=positive, help="by default, chosen from free memory")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..server.listener import Listener  # here, so that --help does not wait for pydantic

    source = model_of(arguments)
    with Listener(arguments.host, arguments.port, arguments.api_key) as listener:
        from ..server.running import Server

        source.device, source.has_images = JobProcesses().device(source.device), True
        source.dtype = source.dtype or ("float32" if source.device.type == "cpu" else "auto")
        limits = {name: getattr(arguments, name) for name in ("max_new_tokens", "max_batch_size")}
        processor, name = source.processor, arguments.name or arguments.model
        server = Server(listener, source.weights(), processor, name, **limits)
    with server, suppress(KeyboardInterrupt):
        given = "none" if arguments.api_key is False else "the one that you gave"  # not for a log
        print(f"serving {name} at {server.url}")
        print(f"API key: {server.api_key if listener.has_new_key else given}", flush=True)
        _report_load(server)


def _report_load(server: Server) -> None:
    """Print a line now and then, unless it is idle."""
    before = 0
    while True:
        time.sleep(REPORT_EVERY)
        made = server.stats.generated_tokens
        rate, before = max(made - before, 0) / REPORT_EVERY, made
        if rate or server.open_choices:
            print(f"{server.open_choices} choices open, {rate:,.0f} tokens/s", flush=True)

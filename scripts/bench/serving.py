"""What HTTP costs: the chat workload from streaming clients beside `generate`, and one client's first token."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import hf_cb

from .contenders import ours
from .judge import useful_tokens
from .models import load_model
from .report import markdown
from .workloads import Source, Workload

LONE_REQUESTS = 8  # in a round


def serving(
    work: Workload, arguments: argparse.Namespace, vocabulary: int, eos: set[int], tokenizer: Any
) -> dict[str, Any]:
    """Take turns on one model. The first round only warms up, and each pause drops the kept turns."""
    model = load_model(arguments.model, arguments.dtype, arguments.device)
    size = arguments.batch_size
    texts = Source(arguments, tokenizer, vocabulary).instructions(len(work.prompts))
    chats = [[{"role": "user", "content": text}] for text in texts]
    common = {"temperature": 0, "stream": True, "return_token_ids": True}
    bodies = [
        {"messages": chat, "max_tokens": budget, **common}
        for chat, budget in zip(chats, work.budgets, strict=True)
    ]
    generator = hf_cb.ContinuousBatchGenerator(model, tokenizer, do_sample=False)
    rates: dict[str, list[float]] = defaultdict(list)
    firsts: dict[str, list[float]] = defaultdict(list)
    program = sys.executable, Path(__file__).with_name("clients.py")
    with (
        hf_cb.serve(model, tokenizer, port=0, max_batch_size=size) as server,
        subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as clients,
    ):

        def ask(bodies: list[dict[str, Any]]) -> dict[str, Any]:
            assert clients.stdin and clients.stdout
            task = {
                "url": f"{server.url}/chat/completions",
                "key": server.api_key,
                "bodies": bodies,
            }
            clients.stdin.write(f"{json.dumps(task)}\n".encode())
            clients.stdin.flush()
            return dict(json.loads(clients.stdout.readline()))

        for turn in range(1 + arguments.rounds):
            print(f"round {turn} of {arguments.rounds}", file=sys.stderr, flush=True)
            if turn == 1:
                rates.clear()
                firsts.clear()
            with server.paused():
                started = time.perf_counter()
                raw, _ = ours(model, tokenizer, work, size)
                seconds = time.perf_counter() - started
            rows = useful_tokens(raw, work, eos, tokenizer)
            rates["generate"].append(sum(map(len, rows)) / seconds)
            served = ask(bodies)
            rates["server"].append(sum(map(len, served["tokens"])) / served["seconds"])
            for chat, body in zip(chats[:LONE_REQUESTS], bodies, strict=False):
                # Under one salt they share the template's start, but not the keys of the batch above.
                salts = {"server": "alone", "server, with nothing to reuse": str(chat)[:99]}
                for name, salt in salts.items():
                    firsts[name] += ask([body | {"max_tokens": 8, "cache_salt": salt}])["first"]
                request = hf_cb.Request(chat, max_new_tokens=8)
                firsts["generator"].append(_first_token(generator, request))
    equal = sum(one == other for one, other in zip(rows, served["tokens"], strict=True))
    return {"tokens_per_second": rates, "first_token_seconds": firsts, "rows": [equal, len(rows)]}


def _first_token(generator: hf_cb.ContinuousBatchGenerator, request: hf_cb.Request) -> float:
    started = time.perf_counter()
    generator.submit(request)
    generator.step()
    seconds = time.perf_counter() - started
    while generator.step():
        pass
    return seconds


def serving_table(result: dict[str, Any]) -> str:
    rates = {name: max(rounds) for name, rounds in result["tokens_per_second"].items()}
    firsts = {name: 1000 * median(all) for name, all in result["first_token_seconds"].items()}
    speed = [[name, f"{r:,.0f}", f"{r / rates['generate']:.2f}"] for name, r in rates.items()]
    delay = [[name, f"{ms:.1f}", f"{ms - firsts['generator']:.1f}"] for name, ms in firsts.items()]
    return "\n\n".join(
        [
            markdown([["all at once", "tokens/s, best round", "of generate's"], *speed]),
            markdown([["one at a time", "first token, median ms", "later by"], *delay]),
            "{} of {} rows have generate's tokens".format(*result["rows"]),
        ]
    )

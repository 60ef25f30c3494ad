"""Times whole fresh processes of a default `pipeline`, with and without the flag.

python scripts/cold_start.py --json docs/results/cold-start.json
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from bench import report

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "Explain in two sentences why the sky is blue.",
    "Name three rivers in Asia, and say which of them is the longest.",
    "How do I reverse a list in Python?",
    "Translate 'good morning' into Spanish.",
    "I have eggs, flour and a little milk. What can I make for breakfast in ten minutes?",
    "Tell me a joke.",
]
# What a newcomer writes first. Its last line of output is for us.
PROGRAM = """
import json, sys, time
model, questions, tokens, flag = json.loads(sys.argv[1])
if flag:
    import hf_cb
from transformers import pipeline
generate = pipeline("text-generation", model)
chats = [[{"role": "user", "content": question}] for question in questions]
started = time.perf_counter()
results = generate(chats, max_new_tokens=tokens, do_sample=False, **flag)
answers = [result[0]["generated_text"][-1]["content"] for result in results]
print(json.dumps({"call_seconds": time.perf_counter() - started, "answers": answers}))
"""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--chats", type=int, nargs="+", default=[1, 8], choices=range(1, len(QUESTIONS) + 1))
    add("--new-tokens", type=int, default=16)
    add("--iterations", type=int, default=5, help="processes of each kind, which take turns")
    add("--json", type=Path, help="where to write the result")
    return parser.parse_args()


def one_process(arguments: argparse.Namespace, chats: int, cache: str | None) -> dict[str, Any]:
    """With the flag if there is a folder for its `cache`."""
    flag = {"strategy": "continuous"} if cache else {}
    task = json.dumps([arguments.model, QUESTIONS[:chats], arguments.new_tokens, flag])
    variables = os.environ | ({"HF_CB_CACHE_DIR": cache} if cache else {})
    started = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, task], env=variables, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if process.returncode:
        raise SystemExit(f"a process failed:\n{process.stderr[-2000:]}")
    return {"seconds": seconds, **json.loads(process.stdout.splitlines()[-1])}


def measure(arguments: argparse.Namespace, chats: int) -> dict[str, Any]:
    """Stock goes first, so that the model is downloaded and read before the first run ever."""
    stock, ours = [], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(arguments.iterations + 1):
            stock.append(one_process(arguments, chats, None))
            ours.append(one_process(arguments, chats, cache))
    (_, *stock), (first, *ours) = stock, ours
    result: dict[str, Any] = {"chats": chats, "first_ever_seconds": first["seconds"]}
    for name, runs in (("stock", stock), ("hf-cb", ours)):
        result[name] = {key: [run[key] for run in runs] for key in ("seconds", "call_seconds")}
    pairs = zip(stock[-1]["answers"], ours[-1]["answers"], strict=True)
    result["equal_answers"] = sum(a == b for a, b in pairs)
    result["is_repeatable"] = all(run["answers"] == first["answers"] for run in ours)
    return result


def table(results: list[dict[str, Any]]) -> str:
    rows = [
        ["chats", "stock, s", "hf-cb, s", "ratio", "calls alone, s", "first run ever, s over stock"]
    ]
    for result in results:
        stock, ours = (median(result[name]["seconds"]) for name in ("stock", "hf-cb"))
        calls = (f"{median(result[name]['call_seconds']):.2f}" for name in ("stock", "hf-cb"))
        extra = result["first_ever_seconds"] - stock
        figures = f"{stock:.2f}", f"{ours:.2f}", f"{ours / stock:.2f}"
        rows.append([str(result["chats"]), *figures, " and ".join(calls), f"{extra:+.1f}"])
    return report.markdown(rows)


def main() -> str | None:
    arguments = parse()
    if arguments.iterations < 1:
        return "--iterations must be at least 1"
    results = [measure(arguments, chats) for chats in arguments.chats]
    print(table(results))
    if arguments.json:
        settings = {"model": arguments.model, "new_tokens": arguments.new_tokens}
        whole = report.header("cpu") | {"settings": settings, "timings": results}
        arguments.json.write_text(json.dumps(whole, indent=1) + "\n")
    return None


if __name__ == "__main__":
    sys.exit(main())

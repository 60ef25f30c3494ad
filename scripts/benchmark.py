"""Compares ways to generate from many prompts, in one run, each in a process of its own. See docs/performance.md."""

from __future__ import annotations

import argparse
import json
import sys
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from bench import report, workloads
from bench.contenders import CONTENDERS
from bench.floor import floor
from bench.judge import agreement, useful_tokens
from bench.models import SHAPES, load_config, load_model, load_tokenizer
from bench.processes import measure
from bench.scaling import scaling, scaling_table
from transformers import GenerationConfig

PEERS = ("baseline", "openvino")  # contenders that have an option of their own


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a Hub id, a folder, or {' or '.join(SHAPES)}",
    )
    add("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    add("--device", default="cpu")
    add(
        "--batch-size",
        type=int,
        help="rows at once; by default 16 for stock's bounded batches, automatic for hf-cb",
    )
    add("--seed", type=int, default=0, help="for sampling")
    add(
        "--warmup",
        type=int,
        default=2,
        help="calls on other prompts; the first minus the last is the first call's cost",
    )
    add("--iterations", type=int, default=1, help="timed calls; the median counts")
    add(
        "--workload",
        choices=workloads.NAMES,
        help="by default chat, or uniform if there is a --prompt-length",
    )
    add(
        "--prompts",
        help="a JSONL, CSV or Parquet file; by default our own prompts for chat and single, else the Hub's GSM8K",
    )
    add(
        "--column",
        default="instruction",
        help="of the prompts, for chat; a column `input` is appended",
    )
    add(
        "--start",
        type=int,
        default=0,
        help="the first row to read, or the seed of synthetic prompts",
    )
    add("--count", type=int, help="distinct prompts")
    add("--prompt-length", type=int, help="of synthetic prompts")
    add("--budgets", type=int, nargs="+", help="new tokens for each prompt, repeated as needed")
    add(
        "--callback",
        action="store_true",
        help="pass an idle logits processor, to time the lockstep fallback",
    )
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add(
        "--openvino",
        metavar="PYTHON",
        help="also run OpenVINO GenAI, with this interpreter (see `make openvino`)",
    )
    add("--baseline", type=Path, metavar="FOLDER", help="also run the hf-cb of this other checkout")
    add(
        "--rounds",
        type=int,
        default=1,
        help="turns that hf-cb and those two take, so that a busy spell hits all",
    )
    add("--floor", action="store_true", help="also measure the least time that the hardware allows")
    add(
        "--scaling",
        action="store_true",
        help="instead: 10x the prompts (uniform), or a loose budget (other workloads)",
    )
    add("--json", type=Path, help="write the result here")
    add("--show", type=Path, metavar="JSON", help="print a stored result, and run nothing")
    add(
        "--require-exact-token-match",
        action="store_true",
        help="fail unless hf-cb's tokens are those of `alone`",
    )
    arguments = parser.parse_args(argv)
    arguments.workload = arguments.workload or ("uniform" if arguments.prompt_length else "chat")

    sizes = {
        name: [getattr(arguments, name)]
        for name in ("batch_size", "iterations", "rounds", "count", "prompt_length")
    }
    for name, values in (sizes | {"budgets": arguments.budgets or []}).items():
        if any(value is not None and value < 1 for value in values):
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    synthetic, peers = arguments.workload == "uniform", arguments.openvino or arguments.baseline
    conflicts = {
        "--warmup and --start cannot be negative": min(arguments.warmup, arguments.start) < 0,
        "--prompt-length makes synthetic prompts, so the workload must be uniform": arguments.prompt_length
        and not synthetic,
        "the uniform workload is synthetic, and reads no --prompts": arguments.prompts
        and synthetic,
        "a model with random weights has no tokenizer; pass --prompt-length": arguments.model
        in SHAPES
        and not synthetic,
        "--openvino runs on the CPU, in float32 or bfloat16": arguments.openvino
        and (arguments.dtype == "float16" or arguments.device != "cpu"),
        "--rounds needs the contender hf-cb, and --openvino or --baseline": arguments.rounds > 1
        and not (peers and "hf-cb" in arguments.contenders),
        "--scaling times hf-cb alone, and takes no --openvino or --baseline": arguments.scaling
        and peers,
        "--baseline must be a folder that holds hf_cb": arguments.baseline
        and not (arguments.baseline / "hf_cb").is_dir(),
        "--openvino takes no --callback": arguments.openvino and arguments.callback,
        "--require-exact-token-match needs the contenders alone and hf-cb, and greedy decoding": (
            arguments.require_exact_token_match
            and (
                arguments.workload == "rollout"
                or arguments.scaling
                or not {"alone", "hf-cb"} <= {*arguments.contenders}
            )
        ),
    }
    for message, is_conflict in conflicts.items():
        if is_conflict:
            parser.error(message)
    return arguments


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    config, tokenizer = load_config(arguments.model), load_tokenizer(arguments.model)
    vocabulary, eos = config.get_text_config().vocab_size, _eos_tokens(arguments.model, config)
    if config.is_encoder_decoder and (arguments.floor or arguments.openvino):
        raise ValueError("--floor and --openvino need a decoder-only model")
    work = workloads.load(arguments, tokenizer, vocabulary)
    settings = {
        key: value for key, value in vars(arguments).items() if key not in ("json", "show", *PEERS)
    }
    settings["prompts"] = arguments.prompts and Path(arguments.prompts).name
    result = report.header(arguments.device) | {"settings": settings, "contenders": {}}
    if arguments.scaling:
        return result | {"scaling": scaling(work, arguments, vocabulary, eos, tokenizer)}

    rows = {}
    peer = [name for name in PEERS if getattr(arguments, name)]
    for name in [*arguments.contenders, *peer, *["hf-cb", *peer] * (arguments.rounds - 1)]:
        earlier = result["contenders"].get(name, {"seconds": []})
        if "error" in earlier:
            continue
        print(f"running {name} on {len(work.prompts)} prompts", file=sys.stderr, flush=True)
        measured = result["contenders"][name] = measure(name, work, arguments, vocabulary)
        if "error" not in measured:
            measured["seconds"] = earlier["seconds"] + measured["seconds"]
            measured["latency_seconds"] = median(measured["seconds"])
            rows[name] = useful_tokens(measured.pop("tokens"), work, eos, tokenizer)
            measured["useful_tokens"] = sum(map(len, rows[name]))
            measured["useful_tokens_per_second"] = (
                measured["useful_tokens"] / measured["latency_seconds"]
            )

    model = cache(lambda: load_model(arguments.model, arguments.dtype, arguments.device))
    comparable = "alone" in rows and not work.options["do_sample"]
    for name, tokens in rows.items():
        result["contenders"][name]["agreement"] = (
            agreement(tokens, rows["alone"], work, model) if comparable else None
        )
    if {"hf-cb", "baseline"} <= rows.keys():
        pairs = zip(rows["hf-cb"], rows["baseline"], strict=True)
        result["contenders"]["hf-cb"]["rows_as_baseline"] = sum(a == b for a, b in pairs)
    if arguments.floor and rows:
        result["floor"] = floor(
            model(), work.prompts, rows.get("hf-cb") or next(iter(rows.values())), work.apart
        )
    return result


def _eos_tokens(model: str, config: Any) -> set[int]:
    try:
        eos = (config if model in SHAPES else GenerationConfig.from_pretrained(model)).eos_token_id
    except OSError:  # it has no generation config
        eos = config.eos_token_id
    return set(eos if isinstance(eos, list) else [eos]) - {None}


def verdict(result: dict[str, Any], require_match: bool) -> str | None:
    """Why the run counts as failed."""
    ours = result["contenders"].get("hf-cb", {})
    if "error" in ours:
        return f"hf-cb failed: {ours['error']}"
    same = ours.get("agreement")
    if require_match and (not same or same["equal_rows"] < same["rows"]):
        return f"hf-cb's tokens are not those of each prompt alone: {same}"
    return None


def main() -> str | None:
    arguments = parse()
    try:
        result = report.read(arguments.show) if arguments.show else run(arguments)
    except (ValueError, OSError) as error:
        return f"error: {error}"
    print(scaling_table(result["scaling"]) if "scaling" in result else report.table(result))
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    return verdict(result, arguments.require_exact_token_match)


if __name__ == "__main__":
    sys.exit(main())

"""Compares ways to generate from many prompts, in one run, each in a process of its own. See docs/performance.md."""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from bench import report, workloads
from bench.arguments import parse
from bench.contenders import caller
from bench.floor import floor
from bench.judge import agreement, useful_tokens
from bench.models import eos_tokens, load_config, load_model, load_tokenizer
from bench.processes import PEERS, measure
from bench.scaling import scaling, scaling_table
from bench.serving import serving, serving_table
from bench.setups import QUANTISED
from bench.timing import in_calls

Rows = list[list[Any]]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    config, tokenizer = load_config(arguments.model), load_tokenizer(arguments.model)
    vocabulary, eos = config.get_text_config().vocab_size, eos_tokens(arguments.model)
    if config.is_encoder_decoder and (arguments.floor or arguments.openvino):
        raise ValueError("--floor and --openvino need a decoder-only model")
    if config.is_encoder_decoder and arguments.workload in ("agent", "choices"):
        raise ValueError(f"the {arguments.workload} workload needs a decoder-only model")
    if not config.is_encoder_decoder and arguments.workload == "seq2seq":
        raise ValueError("the seq2seq workload needs an encoder-decoder model")
    work = workloads.load(arguments, tokenizer, vocabulary)
    if arguments.qlora:  # the trainer's process reads no other option
        work = replace(work, options={"do_sample": True, "qlora": True})
    local = ("json", "show", "references", *PEERS)
    settings = {key: value for key, value in vars(arguments).items() if key not in local}
    settings["prompts"] = arguments.prompts and Path(arguments.prompts).name
    result = report.header(arguments.device) | {"settings": settings, "contenders": {}}
    if arguments.scaling:
        return result | {"scaling": scaling(work, arguments, vocabulary, eos, tokenizer)}
    if arguments.server:
        return result | {"server": serving(work, arguments, vocabulary, eos, tokenizer)}

    rows: dict[str, Rows] = {}
    replied = sum(len(reply) for replies in work.replies for reply in replies)
    for name in _turns(arguments):
        earlier, own = result["contenders"].get(name, {"seconds": []}), copy(arguments)
        if "error" in earlier:
            continue
        own.batch_size = earlier.get("batch_size", own.batch_size)  # it searches only once
        print(f"running {name} on {len(work.prompts)} prompts", file=sys.stderr, flush=True)
        measured = result["contenders"][name] = earlier | measure(name, work, own, vocabulary, eos)
        if "error" not in measured:
            measured["seconds"] = earlier["seconds"] + measured["seconds"]
            seconds = measured["latency_seconds"] = median(measured["seconds"])
            rows[name] = useful_tokens(measured.pop("tokens"), work, eos, tokenizer)
            measured["useful_tokens"] = sum(map(len, rows[name])) - replied
            measured["useful_tokens_per_second"] = measured["useful_tokens"] / seconds

    model = cache(lambda: load_model(arguments.model, arguments.dtype, arguments.device))
    reference = None if work.options["do_sample"] else rows.get("alone")
    if arguments.references:

        def alone() -> Rows:
            call = caller("alone", model(), tokenizer, None)
            return useful_tokens(in_calls(call, vars(work), eos)[0], work, eos, tokenizer)

        reference = _kept(arguments, work, lambda: reference or alone())
    for name, tokens in rows.items():
        is_same_model = "+" not in name
        same = agreement(tokens, reference, work, model) if reference and is_same_model else None
        result["contenders"][name]["agreement"] = same
    if {"hf-cb", "baseline"} <= rows.keys():
        pairs = zip(rows["hf-cb"], rows["baseline"], strict=True)
        result["contenders"]["hf-cb"]["rows_as_baseline"] = sum(a == b for a, b in pairs)
    if arguments.floor and rows:
        result["floor"] = floor(
            model(), work.prompts, rows.get("hf-cb") or next(iter(rows.values())), work.apart
        )
    return result


def _turns(arguments: argparse.Namespace) -> list[str]:
    """Order the runs so that a busy spell hits all contenders. Beside a peer, slow stock runs once."""
    peers = [name for name in PEERS if getattr(arguments, name)]
    peers += [f"hf-cb+{setup}" for setup in arguments.setups]
    peers += [f"openvino+{s}" for s in arguments.setups if s in QUANTISED and arguments.openvino]
    again = ["hf-cb", *peers] if peers else arguments.contenders
    return [*arguments.contenders, *peers, *again * (arguments.rounds - 1)]


def _kept(
    arguments: argparse.Namespace, work: workloads.Workload, make: Callable[[], Rows]
) -> Rows:
    """Keep the reference on disk. It takes longer than any other contender, and never changes."""
    key = repr((arguments.model, arguments.dtype, arguments.device, arguments.start, work))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    path = arguments.references / f"{arguments.workload}-{digest}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def verdict(result: dict[str, Any], require_match: bool) -> str | None:
    """Say why the run counts as failed, if it does."""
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
    if "server" in result:
        print(serving_table(result["server"]))
    else:
        print(scaling_table(result["scaling"]) if "scaling" in result else report.table(result))
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    return verdict(result, arguments.require_exact_token_match)


if __name__ == "__main__":
    sys.exit(main())

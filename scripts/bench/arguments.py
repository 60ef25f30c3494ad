"""The benchmark's command line."""

from __future__ import annotations

import argparse
from pathlib import Path

from .contenders import CONTENDERS
from .models import SHAPES
from .processes import PEERS
from .setups import SETUPS
from .workloads import BY_NAME

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODELS = {
    "pictures": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "seq2seq": "google/flan-t5-small",
    "beams": "google/flan-t5-small",
}
# The workloads that are more than plain text to a decoder, and their contenders by default.
SCENARIOS = {
    "grpo": ("padded", "hf-cb"),
    "agent": ("alone", "padded", "hf-cb"),
    "choices": ("alone", "hf-cb"),
    "pictures": ("alone", "padded", "hf-cb"),
    "seq2seq": ("alone", "padded", "hf-cb"),
    "beams": ("alone", "padded", "hf-cb"),
}


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = _parser()
    given = parser.parse_args(argv)
    given.workload = given.workload or ("uniform" if given.prompt_length else "chat")
    given.model = given.model or OTHER_MODELS.get(given.workload, MODEL)
    given.contenders = given.contenders or list(SCENARIOS.get(given.workload, CONTENDERS))
    for name in ("batch_size", "iterations", "rounds", "count", "prompt_length", "budgets"):
        value = getattr(given, name)
        if value is not None and min(value if name == "budgets" else [value]) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    for message, is_conflict in _conflicts(given).items():
        if is_conflict:
            parser.error(message)
    return given


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Compares ways to run many prompts, each in a process of its own. "
        "See docs/performance.md."
    )
    add = parser.add_argument
    add("--model", help=f"a Hub id, a folder, {' or '.join(SHAPES)}; by default the workload's")
    add("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    add("--device", default="cpu")
    add("--batch-size", type=int, help="rows at once; by default 16 for stock, else automatic")
    add("--seed", type=int, default=0, help="for sampling")
    add("--warmup", type=int, default=2, help="calls on other prompts; two show the first's cost")
    add("--iterations", type=int, default=1, help="timed calls; the median counts")
    add("--workload", choices=BY_NAME, help="by default chat, or uniform with --prompt-length")
    add("--prompts", help="a JSONL, CSV or Parquet file; by default ours, or the Hub's GSM8K")
    add("--column", default="instruction", help="of instructions; a column `input` is appended")
    add("--start", type=int, default=0, help="the first row to read, or the seed of synthetic ones")
    add("--count", type=int, help="distinct prompts, or pictures")
    add("--prompt-length", type=int, help="of synthetic prompts")
    add("--budgets", type=int, nargs="+", help="new tokens for each prompt, repeated as needed")
    add("--callback", action="store_true", help="pass an idle logits processor, to time lockstep")
    add("--early-stopping", action="store_true", help="end beam searches as CTranslate2 does")
    add(
        "--qlora", action="store_true", help="in grpo, load the model in nf4, computing in bfloat16"
    )
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--setups", nargs="+", choices=SETUPS, default=[], help="also run hf-cb on these models")
    add("--openvino", metavar="PYTHON", help="also run OpenVINO GenAI; see `make openvino`")
    add("--ctranslate2", action="store_true", help="also run CTranslate2, which must be installed")
    add("--baseline", type=Path, metavar="FOLDER", help="also run the hf-cb of this other checkout")
    add("--rounds", type=int, default=1, help="turns of hf-cb and those three, or else of all")
    add(
        "--references",
        type=Path,
        metavar="FOLDER",
        help="keep the results of `alone` here, and check against them when it is no contender",
    )
    add("--floor", action="store_true", help="also measure the least time that the hardware allows")
    add("--scaling", action="store_true", help="instead: 10x the prompts (uniform), or budget 4096")
    add(
        "--server",
        action="store_true",
        help="instead: the chat workload over HTTP, beside generate",
    )
    add("--json", type=Path, help="write the result here")
    add("--show", type=Path, metavar="JSON", help="print a stored result, and run nothing")
    add("--require-exact-token-match", action="store_true", help="fail unless hf-cb equals `alone`")
    return parser


def _conflicts(given: argparse.Namespace) -> dict[str, object]:
    name, contenders = given.workload, set(given.contenders)
    is_synthetic, is_on_cpu = name == "uniform", given.device == "cpu"
    is_sampled = name in ("rollout", "grpo")
    has_peers = any(getattr(given, peer) for peer in PEERS)
    has_reference = (given.references or "alone" in contenders) and not given.scaling
    return {
        "--warmup and --start cannot be negative": min(given.warmup, given.start) < 0,
        "--prompt-length makes synthetic prompts, so the workload must be uniform": (
            given.prompt_length and not is_synthetic
        ),
        f"--prompts: the {name} workload is synthetic, and reads none": (
            given.prompts and name in ("uniform", "pictures")
        ),
        "a model with random weights has no tokenizer; pass --prompt-length": (
            given.model in SHAPES and not is_synthetic
        ),
        "--openvino runs on the CPU, in float32 or bfloat16": (
            given.openvino and (given.dtype == "float16" or not is_on_cpu)
        ),
        "--openvino takes no --callback, and runs neither choices nor pictures nor beams": (
            given.openvino and (given.callback or name in ("choices", "pictures", "beams"))
        ),
        "--ctranslate2 runs seq2seq and beams on the CPU in float32, with no --callback": (
            given.ctranslate2
            and (
                name not in ("seq2seq", "beams")
                or given.dtype != "float32"
                or given.callback
                or not is_on_cpu
            )
        ),
        "--baseline must be a folder that holds hf_cb": (
            given.baseline and not (given.baseline / "hf_cb").is_dir()
        ),
        "--setups need the contender hf-cb, and a workload of one call on text": (
            given.setups and (name in SCENARIOS or "hf-cb" not in contenders or given.scaling)
        ),
        "--workload grpo has the contenders padded and hf-cb, and no other engine or option": (
            name == "grpo"
            and (
                has_peers or given.callback or given.batch_size or contenders - set(SCENARIOS[name])
            )
        ),
        "--qlora is for the grpo workload, on a model that can be loaded": (
            given.qlora and (name != "grpo" or given.model in SHAPES)
        ),
        "--early-stopping is for the beams workload": given.early_stopping and name != "beams",
        "--rounds needs the contender hf-cb": given.rounds > 1 and "hf-cb" not in contenders,
        "--server runs the chat workload, with no other engine or check": (
            given.server
            and (name != "chat" or has_peers or given.setups or given.scaling or given.callback)
        ),
        "--scaling times hf-cb alone, and takes no other engine": given.scaling and has_peers,
        f"--scaling and --floor are not defined for {name}": (
            (given.scaling or given.floor) and name in SCENARIOS
        ),
        "--workload choices has no --budgets, no --callback, and the contenders alone and hf-cb": (
            name == "choices"
            and (given.budgets or given.callback or contenders - set(SCENARIOS[name]))
        ),
        "--references needs greedy decoding, and no --scaling": (
            given.references and (is_sampled or given.scaling)
        ),
        "--require-exact-token-match needs hf-cb, alone or --references, and greedy decoding": (
            given.require_exact_token_match
            and (is_sampled or not has_reference or "hf-cb" not in contenders)
        ),
    }

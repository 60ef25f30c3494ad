"""`hf-cb generate`, which answers every row of a file or a dataset."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..core.checks import require, utf8_size
from ..data import driver
from ..data.arguments import IMAGE_ROOT_HELP, NUM_BEAMS_HELP, add_job_arguments, positive
from ..data.file_job import MAX_SAMPLES, MAX_TOP
from ..data.generate_job import NUMBERS, GenerateFlags, GenerateJob
from ..data.prompts import PromptBuilder
from ..data.tables import stream_rows
from ..inputs.image_files import image_folder
from . import add_model_arguments, json_flag, model_of, report

HELP = "Generate for every row of a file or a dataset. Run the same command again to resume."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.set_defaults(split="train", output=Path("generated.jsonl"), temperature=None)
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt(
        "--column", help="the one that holds the prompts, as text or chats (default: instruction)"
    )
    prompt("--template", help="makes the prompt of several columns: 'Q: {question} A:'")
    add = parser.add_argument
    add("--system", help="a system prompt for every row")
    add("--image-column", help="paths or data URLs, for a vision-language model")
    add("--image-root", type=Path, metavar="DIR", help=IMAGE_ROOT_HELP)
    add(
        "--keep",
        action="extend",
        nargs="+",
        metavar="COLUMN",
        help="copy these to the output; COLUMN=NAME renames one",
    )
    add("--n", type=positive, help="samples of each row; above 1, --temperature is 1 by default")
    add("--num-beams", type=positive, help=NUM_BEAMS_HELP)
    add("--top-k", type=positive, help="when sampling")
    add("--min-p", type=float, help="when sampling")
    add("--repetition-penalty", type=float, help="as in transformers; 1 is none")
    add("--presence-penalty", type=float, help="as at OpenAI; 0 is none")
    add("--json-schema", metavar="FILE", help="every answer follows it; a file, or the JSON itself")
    add("--choices", nargs="+", metavar="LABEL", help="every answer is one of these")
    add("--regex", help="every answer matches it")
    add("--tools", metavar="FILE", help="a list of tools in OpenAI's format; a file, or the JSON")
    add("--tool-choice", help="auto (the default), none, required, or a tool's name")
    add("--chat-template-kwargs", metavar="JSON", help="such as '{\"enable_thinking\": false}'")
    add("--continue-final-message", action="store_true", help="go on with each chat's last message")
    add("--reasoning-effort", help="none turns thinking off; other levels go to the chat template")
    add("--thinking-token-budget", type=int, metavar="N", help="ends a thought after N tokens")
    add("--logprobs", action="store_true", help="write each token's, and each label's probability")
    add("--top-logprobs", type=positive, metavar="K", help="and the K likeliest in its place")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    if arguments.temperature is None:
        arguments.temperature = 1.0 if (arguments.n or 1) > 1 else 0.0
    data = Path(arguments.data)
    prompt_rows = PromptBuilder(
        None if arguments.template is not None else arguments.column or "instruction",
        arguments.template,
        arguments.system,
        arguments.image_column,
        arguments.keep or [],
        image_folder(data.parent if data.is_file() else data, arguments.image_root),
    )
    flags = GenerateFlags(
        system=arguments.system,
        template=arguments.template,
        keep=list(prompt_rows.kept),
        n=arguments.n,
        num_beams=arguments.num_beams,
        json_schema=json_flag("--json-schema", arguments.json_schema, dict),
        choices=arguments.choices and list(dict.fromkeys(arguments.choices)),
        regex=arguments.regex,
        tools=json_flag("--tools", arguments.tools, list),
        tool_choice=arguments.tool_choice,
        chat_template_kwargs=json_flag(
            "--chat-template-kwargs", arguments.chat_template_kwargs, dict
        ),
        continue_final_message=arguments.continue_final_message,
        reasoning_effort=arguments.reasoning_effort,
        logprobs=arguments.logprobs or bool(arguments.top_logprobs),
        top_logprobs=arguments.top_logprobs,
        **{name: getattr(arguments, name) for name in NUMBERS},
    )
    rows = stream_rows(
        arguments.data, prompt_rows.columns, arguments.config, arguments.split, arguments.limit
    )
    job = GenerateJob(arguments, prompt_rows.of(rows, arguments.data), flags)
    if summary := driver.run(job, model_of(arguments), arguments.output, data):
        report(summary, job.unit, arguments.output)


def _check(arguments: argparse.Namespace) -> None:
    if not arguments.data:
        raise ValueError("pass --data, a file of prompts or a Hub dataset")
    for flag, limit in (("n", MAX_SAMPLES), ("top_logprobs", MAX_TOP)):
        if (getattr(arguments, flag) or 0) > limit:
            raise ValueError(f"--{flag.replace('_', '-')} may be at most {limit:,}")
    for flag in ("system", "template", "regex", "choices"):
        utf8_size("".join(getattr(arguments, flag) or ""), f"--{flag}")
    for flag in ("json_schema", "choices", "regex"):
        if getattr(arguments, flag) is not None:
            require("llguidance", "json", f"--{flag.replace('_', '-')}")
    if Path(arguments.data).is_file() and (arguments.config or arguments.split != "train"):
        print("--config and --split are for Hub datasets; a file is read whole", file=sys.stderr)

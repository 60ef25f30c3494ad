"""`hf-cb generate`, which answers every row of a file or a dataset."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from ..core.checks import require, utf8_size
from ..data import driver
from ..data.arguments import IMAGE_ROOT_HELP, NUM_BEAMS_HELP, add_job_arguments, positive
from ..data.file_job import MAX_SAMPLES, MAX_TOP
from ..data.generate_job import GenerateFlags, GenerateJob
from ..data.json_text import loads, with_floats
from ..data.model import JobModel
from ..data.prompts import PromptBuilder
from ..data.tables import stream_rows
from ..data.text import lines, located
from ..inputs.image_files import image_folder
from . import report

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
    add("--json-schema", metavar="FILE", help="every answer follows it; a file, or the JSON itself")
    add("--choices", nargs="+", metavar="LABEL", help="every answer is one of these")
    add("--regex", help="every answer matches it")
    add("--tools", metavar="FILE", help="a list of tools in OpenAI's format; a file, or the JSON")
    add("--tool-choice", help="auto (the default), none, required, or a tool's name")
    add("--chat-template-kwargs", metavar="JSON", help="such as '{\"enable_thinking\": false}'")
    add("--continue-final-message", action="store_true", help="go on with each chat's last message")
    add("--reasoning-effort", help="none turns thinking off; other levels go to the chat template")
    add("--logprobs", action="store_true", help="write each token's, and each label's probability")
    add("--top-logprobs", type=positive, metavar="K", help="and the K likeliest in its place")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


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
        json_schema=_json("--json-schema", arguments.json_schema, dict),
        choices=arguments.choices and list(dict.fromkeys(arguments.choices)),
        regex=arguments.regex,
        tools=_json("--tools", arguments.tools, list),
        tool_choice=arguments.tool_choice,
        chat_template_kwargs=_json("--chat-template-kwargs", arguments.chat_template_kwargs, dict),
        continue_final_message=arguments.continue_final_message,
        reasoning_effort=arguments.reasoning_effort,
        logprobs=arguments.logprobs or bool(arguments.top_logprobs),
        top_logprobs=arguments.top_logprobs,
    )
    rows = stream_rows(
        arguments.data, prompt_rows.columns, arguments.config, arguments.split, arguments.limit
    )
    job = GenerateJob(arguments, prompt_rows.of(rows, arguments.data), flags)
    model = JobModel(
        arguments.model,
        arguments.dtype,
        arguments.max_batch_size,
        arguments.trust_remote_code,
        arguments.num_beams,
    )
    if summary := driver.run(job, model, arguments.output, data):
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


def _json(flag: str, given: str | None, kind: type) -> Any:
    """Read the value of a flag that takes a file's name, or the JSON itself."""
    if given is None:
        return None
    is_inline = given.lstrip().startswith(("{", "["))
    with located(flag if is_inline else given):
        if not (is_inline or Path(given).exists()):
            raise ValueError(f"there is no such file for {flag}")
        value = loads(given if is_inline else "".join(lines(Path(given))))
        if not isinstance(value, kind):
            raise ValueError(
                f"{flag} must be a JSON {'list' if kind is list else 'object'}, not {value!r:.40}"
            )
    return with_floats({"value": value})["value"]

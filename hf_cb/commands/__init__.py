"""The subcommands of `hf-cb`, a module each.

Each has `HELP`, `add_arguments(parser)` and `run(arguments)`. None imports torch until it needs the
model, so `--help` and a bad row are answered at once.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..data.file_job import JobSummary
from ..data.json_text import loads, with_floats
from ..data.model import JobModel
from ..data.text import checked_lines, lines, located


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how `--model` is loaded."""
    add = parser.add_argument
    add("--revision", help="a branch, tag or commit of a model on the Hub")
    add("--device", help="by default, the accelerator if there is one")
    add("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the model's own")
    add("--response-template", metavar="FILE", help="JSON that says how answers are parsed")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def model_of(arguments: argparse.Namespace) -> JobModel:
    """Check those flags, and return the model that they describe. Nothing is loaded yet."""
    if arguments.revision and Path(arguments.model).is_dir():
        raise ValueError(f"--revision is for a model on the Hub, and {arguments.model} is a folder")
    size, beams = (getattr(arguments, name, None) for name in ("max_batch_size", "num_beams"))
    trust = arguments.trust_remote_code
    model = JobModel(arguments.model, arguments.dtype, size, trust, beams, arguments.revision)
    model.device = arguments.device
    if path := arguments.chat_template:
        from ..model.compat import template_variables

        model.templates["chat_template"] = template = "".join(checked_lines(path))
        try:
            if "messages" not in template_variables(template):
                raise ValueError("it never reads `messages`")
        except Exception as error:  # Jinja has errors of its own
            raise ValueError(f"{path} is no chat template: {error}") from None
    if (given := json_flag("--response-template", arguments.response_template, dict)) is not None:
        from transformers.utils.chat_parsing import ResponseParser

        with located("--response-template"):
            ResponseParser(given, prefix="")
        model.templates["response_template"] = given
    return model


def json_flag(flag: str, given: str | None, kind: type) -> Any:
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


def report(summary: JobSummary, unit: str, output: Path) -> None:
    """Print the summary with which a job ends."""
    reasons, (tokens, seconds) = summary.reasons, summary.throughput
    print(f"{reasons.total()} {unit}s in {output}; ended by {dict(reasons)}")
    counts = f"{reasons['length']} cut off at the token limit, {reasons['error']} failed"
    counts += f", {summary.kept} kept from an earlier run" if summary.kept else ""
    if tokens:
        counts += f"; {tokens:,} new tokens in {seconds:,.1f} s, {tokens / seconds:,.0f} tokens/s"
    print(counts)
    if summary.first_error:
        print(f"first failure: {summary.first_error}", file=sys.stderr)

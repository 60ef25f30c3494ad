"""The `hf-cb` command, which also runs as `python -m hf_cb`."""

from __future__ import annotations

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import __version__
from .commands import batch, generate, serve, warm_up

COMMANDS = {"generate": generate, "batch": batch, "serve": serve, "warm-up": warm_up}


def main(argv: list[str] | None = None) -> str | int | None:
    """Run a subcommand, and return None or what went wrong, for `sys.exit`.

    Under `python -X dev`, an error is raised instead, with its traceback.
    """
    arguments = _parser().parse_args(argv)
    name = f"hf-cb {arguments.command}"
    try:
        with _interrupted_by_sigterm():
            COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        print(f"{name}: stopped; run the same command again to go on", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        is_ours = isinstance(error, OSError | ValueError | ImportError)
        kind = "" if is_ours else f"{type(error).__name__}: "
        return f"{name}: {kind}{' '.join(str(error).split())}"
    return None


class _Help(argparse.HelpFormatter):
    """A formatter that adds a flag's default to its help, if it has one."""

    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, argparse.SUPPRESS) and action.nargs != 0
        return f"{action.help}" + " (default: %(default)s)" * has_default


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-cb", description="Continuous batching for Hugging Face models."
    )
    parser.add_argument("--version", action="version", version=f"hf-cb {__version__}")
    choices = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        about = command.HELP
        command.add_arguments(
            choices.add_parser(name, help=about, description=about, formatter_class=_Help)
        )
    return parser


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a job that a scheduler stops removes its lock."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


if __name__ == "__main__":
    sys.exit(main())

"""The `hf-cb` command, which is also `python -m hf_cb`."""

from __future__ import annotations

import argparse
import sys

from .commands import warm_up

COMMANDS = {"warm-up": warm_up}


def main(argv: list[str] | None = None) -> str | None:
    """Returns what went wrong, for `sys.exit`."""
    parser = argparse.ArgumentParser(prog="hf-cb")
    choices = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(
            choices.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
    except (OSError, ValueError) as error:
        return f"hf-cb {arguments.command}: {' '.join(str(error).split())}"
    return None


if __name__ == "__main__":
    sys.exit(main())

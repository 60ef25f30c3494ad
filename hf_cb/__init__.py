"""Continuous batching for Hugging Face models: `model.generate(..., strategy="continuous")`.

Only the names below, and the modules that docs/reference.md lists, are public.
"""

import os
import sys

__version__ = "0.1.0"
__all__ = [
    "AsyncBatchGenerator",
    "Completion",
    "ContinuousBatchGenerator",
    "Request",
    "Score",
    "Stats",
    "TrimmableStaticCache",
    "Update",
    "last_stats",
    "register",
    "release",
    "serve",
    "unregister",
]


def _is_starting_the_command() -> bool:
    """Tell whether Python imports us on its way to `__main__`, whose `--help` must not wait for torch."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m" and len(sys.argv) <= len(sys.orig_argv):  # while Python seeks that module
        return sys.orig_argv[-len(sys.argv)] in ("hf_cb", "-mhf_cb")
    return os.path.basename(program) in ("hf-cb", "hf-cb.exe")


if not _is_starting_the_command():
    from .api.asynchronous import AsyncBatchGenerator
    from .api.generator import ContinuousBatchGenerator
    from .api.kept import last_stats, release
    from .cache import TrimmableStaticCache
    from .core.request import Completion, Request, Score, Update
    from .core.stats import Stats
    from .integrations.registry import register, unregister
    from .server import serve

    register()

"""Continuous batching for Hugging Face models: `model.generate(..., strategy="continuous")`.

Only the names below, and the modules that docs/reference.md lists, are public.
"""

from .api.asynchronous import AsyncBatchGenerator
from .api.generator import ContinuousBatchGenerator
from .api.registry import register, unregister
from .api.release import release
from .cache import TrimmableStaticCache
from .core.request import Completion, Request, Score, Update
from .core.stats import Stats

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
    "register",
    "release",
    "unregister",
]

register()

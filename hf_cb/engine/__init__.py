"""The engine runs jobs to their end: it schedules, runs, samples and commits, step by step."""

from .loop import Engine, StockCall

__all__ = ["Engine", "StockCall"]

"""Calls that go to stock `generate`, with as many of our own options as can still be honoured."""

from .run import run_stock

__all__ = ["run_stock"]

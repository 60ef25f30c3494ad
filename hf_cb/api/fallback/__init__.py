"""This package decides when a call goes to stock `generate`, and runs it there with our options."""

from .run import run_stock

__all__ = ["run_stock"]

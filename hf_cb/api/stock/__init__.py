"""The route to stock `generate`, for what has raised a `Fallback`. It fills jobs, as the engine does."""

from .call import adapter_for_all, run_stock

__all__ = ["adapter_for_all", "run_stock"]

"""Replay records a model's pass once, and then runs it without the model's Python."""

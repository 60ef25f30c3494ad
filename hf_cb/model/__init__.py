"""Borrowing the user's model, and leaving it as it was."""

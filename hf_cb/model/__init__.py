"""The user's model: borrowing it, telling whether it has changed, and leaving it as it was."""

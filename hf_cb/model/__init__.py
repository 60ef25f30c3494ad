"""This layer borrows the user's model, tells whether it has changed, and leaves it as it was."""

"""These errors say that a runner, or a replay, cannot serve a model."""


class Unsupported(ValueError):
    """The model does something that this runner cannot reproduce."""


class WindowOnlyInCache(Unsupported):
    """No mask has the window: the cache forgets, so how a prompt is cut up changes the result."""


class CannotReplay(Exception):
    """A pass depends on something that a recording would miss. The message says what, to the user."""

"""These errors tell the probe that a runner cannot serve a model."""


class Unsupported(ValueError):
    """The model does something that this runner cannot reproduce."""


class WindowOnlyInCache(Unsupported):
    """No mask has the window: the cache forgets, so how a prompt is cut up changes the result."""
